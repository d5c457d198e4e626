/** The page for a static host: the model runs in this browser. */

import { type CachedModel, type Engine, type Gpu, gpu, listCached, removeCached, type Source } from "snugfit";
import { closeChat, openChat } from "./chat.ts";
import { find, make, partsOf, sentence } from "./dom.ts";
import { prepare } from "./loader.ts";
import { bytes } from "./memory.ts";

const SUGGESTED = [
  ["SmolLM2 135M", "Tiny and quick to try", "HuggingFaceTB/SmolLM2-135M-Instruct"],
  ["Qwen3 0.6B", "Reasons before it answers", "unsloth/Qwen3-0.6B-GGUF:Q4_K_M"],
  ["Gemma 3 1B", "A good writer for its size", "unsloth/gemma-3-1b-it-GGUF:Q4_K_M"],
] as const;

const [setup, picker, change] = [find("#setup"), find("#picker"), find("#change")];
let device: Gpu;
let engine: Engine | undefined;

async function showPicker(): Promise<void> {
  [setup.hidden, picker.hidden, change.hidden] = [false, false, true];
  const stored = await listCached();
  find("#stored").hidden = stored.length === 0;
  find("#stored ul").replaceChildren(...stored.map(storedItem));
}

function storedItem({ source, name, stored, size, complete }: CachedModel): HTMLElement {
  const amount = complete ? bytes(size) : `${bytes(stored)} of ${bytes(size)}, resumes`;
  const onclick = () =>
    removeCached(source)
      .then(showPicker)
      .then(() => find("#source").focus());
  const remove = make("button", { type: "button", className: "quiet", ariaLabel: `Remove ${name}`, onclick }, "Remove");
  return make("li", {}, modelButton(name, amount, source), remove);
}

function modelButton(name: string, remark: string, source: string): HTMLElement {
  const onclick = () => choose(source, name);
  return make("button", { type: "button", title: source, onclick }, make("b", {}, name), make("span", {}, remark));
}

async function choose(source: Source, title: string): Promise<void> {
  if (picker.hidden) return;
  picker.hidden = true;
  const loaded = await prepare(source, title, device);
  if (!loaded) {
    await showPicker();
    find("#source").focus();
    return;
  }
  [engine, setup.hidden, change.hidden] = [loaded, true, false];
  const {
    model,
    context,
    device: { total },
  } = loaded.plan;
  const slow = device.software ? " This browser imitates a GPU on the CPU, so answers will be slow." : "";
  const where = `${model} runs on ${device.name}, in ${bytes(total)}, with ${context.toLocaleString("en")} tokens of context.`;
  const notes = loaded.plan.notes.map(sentence);
  openChat(model, [where + slow, ...notes].join(" "), (messages, options) => loaded.chat({ messages }, options));
}

function chooseFiles(list: FileList | null | undefined): void {
  const files = Array.from(list ?? []);
  if (files[0]) void choose(files, files[0].name);
}

function listen(): void {
  const [input, files] = [find<HTMLInputElement>("#source"), find<HTMLInputElement>("#files")];
  find("#address").onsubmit = (event) => {
    event.preventDefault();
    void choose(input.value.trim(), input.value.trim());
  };
  files.onchange = () => {
    chooseFiles(files.files);
    files.value = "";
  };
  // Anywhere on the page: a file that missed would take the page's place.
  for (const type of ["dragover", "dragleave", "drop"] as const) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      find("#drop").classList.toggle("hovered", type === "dragover");
      if (type === "drop") chooseFiles(event.dataTransfer.files);
    });
  }
  change.onclick = async () => {
    closeChat();
    await Promise.all([engine?.dispose(), showPicker()]);
    input.focus();
  };
}

try {
  device = await gpu();
  find("#suggested").append(...SUGGESTED.map(([name, remark, id]) => make("li", {}, modelButton(name, remark, id))));
  listen();
  await showPicker();
  // A link can name a model. It is only planned: loading takes a click.
  const linked = new URLSearchParams(location.search).get("model");
  if (linked) void choose(linked, linked);
} catch (error) {
  const [what, remedy] = partsOf(error);
  [find("#unable h2").textContent, find("#unable p").textContent] = [sentence(what), sentence(remedy)];
  find("#unable").hidden = false;
}
