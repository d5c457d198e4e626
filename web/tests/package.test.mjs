// The tarball that `npm pack` makes, installed outside the checkout: in a Vite app, and in a page with no bundler.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { before, test } from "node:test";
import { build, createServer } from "vite";
import { scratch, useChromium } from "./browsers.mjs";
import { MODELS, WEB } from "./server.mjs";

const [visit, app] = [useChromium(), scratch()];
const run = (cwd, program, ...args) => execFileSync(program, args, { cwd, encoding: "utf8" }).trim();
const MAIN = `import { load } from "snugfit";
const engine = await load("llama.gguf", { context: 256, batch: 1, portable: true });
for await (const { usage } of engine.chat({ messages: [{ role: "user", content: "Hi" }], max_tokens: 4, regex: "[0-9]{99}" })) {
  if (usage) document.title = usage.completion_tokens + " tokens";
}`;
/** What a user of OpenAI's client can do with the package's types. */
const TYPED = `import type OpenAI from "openai";
import type { Engine } from "snugfit";
export const chunks = (engine: Engine): AsyncIterable<OpenAI.ChatCompletionChunk> => engine.chat({ messages: [] });`;

before(() => {
  mkdirSync(join(app, "public"));
  const files = {
    "package.json": JSON.stringify({ name: "app", private: true, type: "module" }),
    "index.html": '<!doctype html><script type="module" src="./main.ts"></script>',
    "main.ts": MAIN,
    "typed.ts": TYPED,
    "plain.html": `<script type="importmap">{ "imports": { "snugfit": "./node_modules/snugfit/dist/index.js" } }</script>
      <script type="module">${MAIN.replace("llama", "public/llama")}</script>`,
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(app, name), text);
  copyFileSync(join(MODELS, "llama.gguf"), join(app, "public/llama.gguf"));
  const tarball = run(WEB, "npm", "pack", "--silent", "--pack-destination", app);
  run(
    app,
    "npm",
    "install",
    "--offline",
    "--no-audit",
    "--ignore-scripts",
    `./${tarball}`,
    join(WEB, "node_modules/openai"),
  );
});

async function answers(page, url) {
  const failed = new Promise((_, reject) => page.once("pageerror", reject));
  await page.goto(url);
  await Promise.race([failed, page.waitForFunction(() => document.title)]);
  assert.equal(await page.title(), "4 tokens");
}

test("the package runs a model with no bundler", async (t) => {
  const { page, host } = await visit(t, { app });
  await answers(page, `${host.url}/app/plain.html`);
});

test("the package runs a model in a Vite build", async (t) => {
  await build({ root: app, base: "./", logLevel: "warn" });
  const { page, host } = await visit(t, { app: join(app, "dist") });
  await answers(page, `${host.url}/app/`);
});

test("the package runs a model under Vite's development server", async (t) => {
  const server = await (
    await createServer({ root: app, logLevel: "warn", server: { host: "127.0.0.1", port: 0 } })
  ).listen();
  t.after(() => server.close());
  await answers((await visit(t)).page, server.resolvedUrls.local[0]);
});

test("the package's types serve an app, and its chunks are OpenAI's", () => {
  const options = ["--noEmit", "--strict", "--target", "es2022", "--module", "preserve", "--types", ""];
  run(app, join(WEB, "node_modules/.bin/tsc"), ...options, "main.ts", "typed.ts");
});
