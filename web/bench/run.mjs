// Times snugfit and wllama on one GGUF file, in alternating rounds, each in a fresh browser. `web/bench/run` starts it.

import { basename, dirname, join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { inChromium, inFirefox } from "../tests/browsers.mjs";
import { startServer, WEB } from "../tests/server.mjs";

const number = (short, value) => ({ type: "string", short, default: String(value) });
const options = { prompt: number("p", 64), generate: number("n", 32), rounds: number("r", 3) };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const [browser, model] = [positionals[0], resolve(positionals[1])];

/** Runs in the page, whose clock times both engines. */
async function measure({ download, load }, engine, url, words, tokens) {
  const engines = {
    async snugfit() {
      await download(url);
      return async () => {
        const loaded = await load(url, { context: 1024 });
        return { device: "WebGPU", complete: (request) => loaded.complete(request) };
      };
    },
    async wllama() {
      const { Wllama } = await import("/wllama/index.js");
      const lines = [];
      const note = (...parts) => lines.push(parts.join(" "));
      const logger = { debug: note, log: note, warn: note, error: note };
      const wllama = new Wllama({ default: "/wllama/wasm/wllama.wasm" }, { logger });
      // Otherwise it may fetch another build from a CDN.
      wllama.setCompat(null);
      await wllama.modelManager.downloadModel(url);
      return async () => {
        await wllama.loadModelFromUrl(url, {
          n_ctx: 1024,
          n_parallel: 1,
          n_threads: navigator.hardwareConcurrency,
          warmup: false,
        });
        // Without f16 it turns to the CPU, and says so only here.
        const device = lines.some((line) => /WebGPU\S* model buffer size/.test(line)) ? "WebGPU" : "CPU";
        return { device, complete: (request) => wllama.createCompletion({ ...request, stream: true }) };
      };
    },
  };
  const fromCache = await engines[engine]();
  const opened = performance.now();
  const { device, complete } = await fromCache();
  const time = async (prompt, max_tokens) => {
    const [asked, arrivals] = [performance.now(), []];
    let counts;
    for await (const { choices, usage } of await complete({ prompt, max_tokens, temperature: 0 })) {
      if (choices[0]?.text) arrivals.push(performance.now());
      counts = usage ?? counts;
    }
    return { asked, arrivals, counts };
  };
  const first = (await time("Once upon a time", 2)).arrivals[0] - opened;
  // The two prompts differ from their first token, so nothing is cached; each word is a token.
  const counting = Array.from({ length: words }, (_, at) => ["one", "two", "three", "four", "five"][at % 5]).join(" ");
  const { asked, arrivals, counts } = await time(counting, tokens + 1);
  if (counts.completion_tokens !== tokens + 1)
    throw new Error(`${engine} stopped after ${counts.completion_tokens} tokens`);
  const [prefill, decode] = [counts.prompt_tokens / (arrivals[0] - asked), tokens / (arrivals.at(-1) - arrivals[0])];
  return { device, prefill: 1000 * prefill, decode: 1000 * decode, first: first / 1000 };
}

const samples = { snugfit: [], wllama: [] };
for (let round = 1; round <= Number(values.rounds); round++) {
  for (const [engine, own] of Object.entries(samples)) {
    const host = await startServer({
      gguf: dirname(model),
      wllama: join(WEB, "bench/node_modules/@wllama/wllama/esm"),
    });
    // wllama has threads only on an isolated page.
    host.headers = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };
    const args = [engine, `${host.url}/gguf/${basename(model)}`, Number(values.prompt), Number(values.generate)];
    own.push(await { firefox: inFirefox, chromium: inChromium }[browser](host, measure, ...args).finally(host.close));
    console.error(`round ${round}, ${engine}:`, JSON.stringify(own.at(-1)));
  }
}

const median = (engine, key) => {
  const sorted = samples[engine].map((sample) => sample[key]).sort((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};
const headings = Object.entries(samples).map(([engine, [{ device }]]) => `${engine}, ${device}`);
console.log(`| ${basename(model)} in ${browser} | ${headings.join(" | ")} | Ratio |\n|---|--:|--:|--:|`);
for (const [key, label] of [
  ["prefill", `Prefill of ${values.prompt}, tokens/s`],
  ["decode", `Decode of ${values.generate}, tokens/s`],
  ["first", "Cached model to first token, s"],
]) {
  const [ours, theirs] = [median("snugfit", key), median("wllama", key)];
  const figures = [ours, theirs, key === "first" ? theirs / ours : ours / theirs];
  console.log(`| ${label} | ${figures.map((figure) => figure.toPrecision(3)).join(" | ")} |`);
}
