// The chat page in Chromium: on a static host, and as the server has it. SNUGFIT_SCREENSHOTS=FOLDER keeps pictures.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import { useChromium } from "./browsers.mjs";
import { MODELS, WEB } from "./server.mjs";

const visit = useChromium();

/** Checks that nothing sticks out sideways, at a desk and on a phone. */
async function look(page, name) {
  for (const [colorScheme, width, height] of [
    ["dark", 1200, 860],
    ["dark", 320, 640],
    ["light", 390, 780],
    ["light", 1200, 860],
  ]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height });
    const overflows = (all) => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.tagName);
    assert.deepEqual(await page.$$eval("html, main, #scroller, header", overflows), [], `${name} at ${width}`);
    const folder = process.env.SNUGFIT_SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `${name}-${colorScheme}-${width}.png`) });
  }
}

async function say(page, text) {
  await page.keyboard.insertText(text);
  await page.keyboard.press("Enter");
}

const answered = (page, count = 1) =>
  page
    .locator(".reply:not([aria-busy])")
    .nth(count - 1)
    .waitFor();

test("SmolLM2 answers through the page, by the keyboard alone", async (t) => {
  const { page, host } = await visit(t);
  // The page samples as the model recommends, and this test needs the likeliest answer.
  await page.addInitScript(() => {
    const { postMessage } = Worker.prototype;
    Worker.prototype.postMessage = function (message) {
      if (message.method === "generate") Object.assign(message.args[2], { temperature: 0, max_tokens: 10 });
      this.addEventListener("message", ({ data }) => (globalThis.heap ??= data.result?.heap));
      postMessage.call(this, message);
    };
  });
  await page.goto(`${host.url}/site/`);
  await page.locator("#picker").waitFor();
  await look(page, "start");
  for (let presses = 0; presses < 4; presses++) await page.keyboard.press("Tab");
  await say(page, "/models/smollm2.gguf");
  await page.locator("#load:focus").waitFor();
  assert.match(await page.innerText("#plan"), /Fits.*Weights\s+25\d MiB.*KV cache, 8,192 tokens\s+180 MiB/s);
  assert(host.requests.every(({ end }) => end < 8 << 20));
  await look(page, "plan");

  await page.selectOption("#context", "8192");
  await page.selectOption("#memory", { label: "512 MiB" });
  await page.getByText("Does not fit").waitFor();
  assert(await page.isDisabled("#load"));
  await look(page, "too-large");
  await page.selectOption("#context", "1024");
  await page.selectOption("#memory", { label: "1 GiB" });
  await page.locator("#load:enabled").press("Enter");
  await page.getByText("Downloading").waitFor();
  await look(page, "loading");

  await page.locator("#prompt:focus").waitFor();
  const heap = await page.evaluate("heap");
  t.diagnostic(`the heap has ${heap} bytes`);
  assert(heap < 64 << 20, "the weights have passed through the heap, and are not in it");
  await look(page, "welcome");
  await say(page, "What is the capital of France?");
  await answered(page);
  t.diagnostic(await page.innerText(".reply"));
  assert.match(await page.innerText(".reply > .markdown"), /Paris/);
  assert.match(await page.innerText(".figures"), /[\d.]+ tokens\/s/);

  await say(page, "And of Spain?");
  await page.keyboard.press("Escape");
  await answered(page, 2);
  assert.match(await page.innerText(".reply:last-child"), /Stopped/);

  await page.click("#change");
  await page.locator("#stored").waitFor();
  await look(page, "stored");
  await page.getByRole("button", { name: "Remove smollm2" }).click();
  await page.locator("#stored").waitFor({ state: "hidden" });
});

test("dropped files load; a bad one is explained, and its name stays text", async (t) => {
  const { page, host } = await visit(t);
  await page.goto(`${host.url}/site/`);
  const drop = async (files) => {
    await page.locator("#picker").waitFor();
    await page.evaluate(async (files) => {
      const dataTransfer = new DataTransfer();
      for (const [name, url] of files) dataTransfer.items.add(new File([await (await fetch(url)).blob()], name));
      dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));
    }, files);
  };
  await drop([["<img src=x>.gguf", "index.html"]]);
  assert.match(await page.innerText(".problem"), /<img src=x>.gguf is not a GGUF file: it is a web page/);
  assert.equal(await page.locator("main img").count(), 0);
  await page.click("#back");

  await drop([1, 2, 3].map((number) => `split-0000${number}-of-00003.gguf`).map((name) => [name, `/models/${name}`]));
  await page.selectOption("#context", "1024");
  await page.click("#load");
  await page.locator("#prompt:focus").waitFor();
  assert.equal(await page.innerText("#status"), "split");
  const long = "z ".repeat(2000);
  await say(page, long);
  assert.match(await page.innerText(".reply .problem"), /leaves no room/);
  assert.equal(await page.inputValue("#prompt"), long);
});

test("without WebGPU the page says what to do", async (t) => {
  const { page, host } = await visit(t);
  await page.addInitScript(() => delete Navigator.prototype.gpu);
  await page.goto(`${host.url}/site/`);
  await page.locator("#unable").waitFor();
  assert.match(await page.innerText("#unable"), /has no WebGPU.*Use a recent Chrome/s);
  assert(await page.isHidden("#picker"));
  await look(page, "no-webgpu");
});

const SHOWCASE = `## Finding primes
A **sieve** crosses out the multiples of each prime, up to \`sqrt(n)\`:

\`\`\`python
def primes(n):
    sieve = [True] * (n + 1)  # a comment that is long enough to need scrolling on a telephone
    return [i for i in range(2, n + 1) if sieve[i]]
\`\`\`

1. Start with *every* number.
2. See [the article](https://example.invalid/sieve).

| n | Primes |
|---|--:|
| 10 | 4 |
| 100 | 25 |`;
const MARKUP = `<img src=x onerror=alert(1)> <script>alert(1)</script> [a](javascript:alert(1)) ![b](https://example.invalid/b.png)

<div onclick="alert(1)"><b>bold</b></div>

\`\`\`<i>x</i>
</code></pre><iframe>
\`\`\`

${"> ".repeat(20)}deep`;

test("the server's page asks for the key, streams Markdown, folds reasoning, and keeps markup as text", async (t) => {
  const { page, host } = await visit(t, { serve: join(WEB, "../src/bin/snugfit/serve") });
  const [replies, bodies] = [[SHOWCASE, MARKUP], []];
  let left;
  host.intercept = async (request, response) => {
    if (!request.url.startsWith("/serve/v1/")) return false;
    if (request.headers.authorization !== "Bearer sesame") return response.writeHead(401).end();
    if (request.url.endsWith("models")) return response.end(JSON.stringify({ data: [{ id: "<u>qwen</u>" }] }));
    bodies.push(await json(request));
    const send = (chunk) => response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    send({ choices: [{ delta: { reasoning_content: "Let me <b>think</b>." } }] });
    const reply = replies.shift();
    if (!reply) {
      left = new Promise((resolve) => response.on("close", resolve));
      return true;
    }
    for (const content of reply.match(/.{1,7}/gs)) {
      send({ choices: [{ delta: { content } }] });
      await new Promise((resolve) => setTimeout(resolve, 5));
    }
    send({ choices: [], usage: { completion_tokens: 77 } });
    return response.end("data: [DONE]\n\n");
  };
  await page.goto(`${host.url}/serve/page.html`);
  await page.locator("input:focus").waitFor();
  await say(page, "sesame");
  await page.locator("#prompt:focus").waitFor();
  await say(page, "Write a Python function that finds primes");
  await answered(page);
  const tags = (selector) =>
    page.$$eval(`${selector} *`, (all) => [...new Set(all.map((each) => each.localName))].sort());
  const shown = await tags(".reply > .markdown");
  for (const tag of ["h3", "strong", "em", "pre", "ol", "a", "table"]) assert(shown.includes(tag), tag);
  assert.equal(await page.locator("pre, tbody tr").count(), 3);
  assert.match(await page.innerText(".reply"), /^Thought for 1 s\s+Finding primes.*77 tokens/s);
  await page.click("summary");
  assert.match(await page.innerText("details"), /Let me <b>think<\/b>/);
  await look(page, "chat");

  await page.focus("#prompt");
  await say(page, MARKUP);
  await answered(page, 2);
  assert.deepEqual(bodies[1].messages.map(({ content }) => content).slice(1), [SHOWCASE, MARKUP]);
  assert.deepEqual([await tags(".question"), await tags("#status")], [[], []]);
  const last = ".reply:last-child > .markdown";
  assert.deepEqual(await tags(last), [
    "a",
    "blockquote",
    "button",
    "code",
    "div",
    "figcaption",
    "figure",
    "p",
    "pre",
    "span",
  ]);
  assert.deepEqual(await page.$$eval(`${last} a`, (all) => all.map(({ href }) => href)), [
    "https://example.invalid/b.png",
  ]);
  assert.match(await page.innerText(last), /<script>alert\(1\)<\/script>.*<b>bold<\/b>.*<iframe>/s);

  await say(page, "Go on for ever");
  await page.getByText("Thinking…").last().waitFor();
  await page.click("#stop");
  await left;
  await answered(page, 3);
});

test("SmolLM2 answers through the page of `snugfit serve`", async (t) => {
  const options = ["--device", "cpu", "--port", "0", "-c", "512"];
  const server = spawn(join(MODELS, "../debug/snugfit"), ["serve", join(MODELS, "smollm2.gguf"), ...options]);
  t.after(() => server.kill());
  const url = await new Promise((resolve, reject) => {
    let log = "";
    server.on("exit", () => reject(new Error(log)));
    server.stderr.on("data", (text) => {
      log += text;
      const found = log.match(/http:\/\/127[\d.]+:\d+/);
      if (found) resolve(found[0]);
    });
  });
  const { page } = await visit(t);
  await page.route("**/completions", (route) =>
    route.continue({ postData: { ...route.request().postDataJSON(), temperature: 0, max_tokens: 10 } }),
  );
  await page.goto(url);
  await page.locator("#prompt:focus").waitFor();
  await say(page, "What is the capital of France?");
  await answered(page);
  assert.match(await page.innerText(".reply"), /Paris.*\d+ tokens · first/s);
});
