/** The conversation, whoever answers it. */

import type { ChatChunk, Message, RequestOptions } from "snugfit";
import { find, make, problem } from "./dom.ts";
import { Reply } from "./reply.ts";

export type Answerer = (messages: Message[], options: RequestOptions) => AsyncIterable<ChatChunk>;

const [log, scroller, send, stop] = [find("#log"), find("#scroller"), find("#send"), find("#stop")];
const prompt = find<HTMLTextAreaElement>("#prompt");

let answerer: Answerer | undefined;
let history: Message[] = [];
let answering: AbortController | undefined;

/** Shows an empty chat with `model`. `where` says where it runs. */
export function openChat(model: string, where: string, answer: Answerer): void {
  answerer = answer;
  find("#status").textContent = model;
  find("#where").textContent = where;
  find("#chat").hidden = find("#reset").hidden = false;
  reset();
}

export function closeChat(): void {
  reset();
  answerer = undefined;
  find("#status").textContent = "";
  find("#chat").hidden = find("#reset").hidden = true;
}

function reset(): void {
  answering?.abort();
  history = [];
  log.replaceChildren();
  prompt.focus();
}

function type(text: string): void {
  prompt.value = text;
  grow();
}

function grow(): void {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change: () => void): void {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function ask(content: string): Promise<void> {
  if (!answerer || answering || !content.trim()) return;
  answering = new AbortController();
  const [{ signal }, reply, turns] = [answering, new Reply(), history];
  const question: Message = { role: "user", content };
  log.append(make("article", { className: "question plain" }, content), reply.element);
  scroller.scrollTop = scroller.scrollHeight;
  type("");
  prompt.focus();
  [send.hidden, stop.hidden] = [true, false];

  let frame = 0;
  const draw = () => {
    frame = 0;
    following(() => reply.draw());
  };
  try {
    const onPrompt = (done: number, total: number) => reply.reading(done, total);
    for await (const chunk of answerer([...turns, question], { signal, onPrompt })) {
      reply.add(chunk);
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    if (!signal.aborted) {
      following(() => reply.element.append(problem(error)));
      if (!reply.text && !prompt.value) type(content);
    }
  }
  cancelAnimationFrame(frame);
  following(() => reply.finish(signal.aborted));
  // Many templates insist that turns alternate, so a question without an answer is forgotten.
  if (reply.text) turns.push(question, { role: "assistant", content: reply.text });
  if (document.activeElement === stop) prompt.focus();
  [answering, send.hidden, stop.hidden] = [undefined, false, true];
}

find("#composer").onsubmit = (event) => {
  event.preventDefault();
  void ask(prompt.value);
};
prompt.oninput = grow;
prompt.onkeydown = (event) => {
  // Enter also picks a candidate in an input method; Safari says so only by the key's code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  void ask(prompt.value);
};
addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && answering?.abort());
stop.onclick = () => answering?.abort();
find("#reset").onclick = reset;
for (const starter of find("#starters").children) starter.addEventListener("click", () => ask(starter.textContent));
