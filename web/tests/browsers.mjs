// Starts real browsers, headless, with fresh profiles.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { json } from "node:stream/consumers";
import { after, before } from "node:test";
import { ChatCompletionStream } from "openai/lib/ChatCompletionStream";
import { chromium } from "playwright-core";
import { MODELS, startServer } from "./server.mjs";

function find(variable, names) {
  const paths = names.flatMap((name) => process.env.PATH.split(delimiter).map((folder) => join(folder, name)));
  const found = process.env[variable] ?? paths.find(existsSync);
  assert(found, `there is no ${names[0]}: install it, or give its path in ${variable}`);
  return found;
}

export function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "snugfit-"));
  process.on("exit", () => rmSync(folder, { recursive: true, force: true, maxRetries: 3 }));
  return folder;
}

/** The profile is on disk, since a private window keeps its files in memory. */
async function startChromium() {
  const browser = await chromium.launchPersistentContext(scratch(), {
    executablePath: find("CHROMIUM", ["google-chrome", "chromium", "chromium-browser"]),
    args: ["--enable-unsafe-webgpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  browser.setDefaultTimeout(600_000);
  return browser;
}

/** Gives a file's tests one Chromium. The function that it returns gives a test a server and a page of its own. */
export function useChromium() {
  let browser;
  before(async () => {
    browser = await startChromium();
  });
  after(() => browser.close());
  return async (test, folders) => {
    const [host, page, errors] = [await startServer(folders), await browser.newPage(), []];
    page.on("pageerror", (error) => errors.push(error));
    test.after(async () => {
      await page.close();
      host.close();
      assert.deepEqual(errors, []);
    });
    await page.goto(host.url);
    /** Runs a function in the page, on what `in-page.mjs` exports. */
    const run = (work, ...args) => page.evaluate(script(work, args));
    return { host, page, run };
  };
}

function script(work, args) {
  return `import("/tests/in-page.mjs").then((tools) => (${work})(tools, ...${JSON.stringify(args)}))`;
}

/** Like `run`, in a Chromium of its own. */
export async function inChromium(host, work, ...args) {
  const browser = await startChromium();
  const page = await browser.newPage();
  await page.goto(host.url);
  return page.evaluate(script(work, args)).finally(() => browser.close());
}

/** The same in Firefox. Playwright drives only patched builds, so the page posts its result. */
export async function inFirefox(host, work, ...args) {
  const [profile, port] = [scratch(), Number(new URL(host.url).port)];
  const preferences = {
    "dom.webgpu.enabled": true,
    "gfx.webgpu.ignore-blocklist": true,
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.http_port": port,
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.ssl_port": port,
    "network.proxy.failover_direct": false,
    "network.proxy.allow_bypass": false,
    "network.dns.disabled": true,
  };
  const lines = Object.entries(preferences).map((entry) => `user_pref(${JSON.stringify(entry).slice(1, -1)});\n`);
  writeFileSync(join(profile, "user.js"), lines.join(""));
  const page = `<script type="module">
    const outcome = await ${script(work, args)}.then((result) => ({ result }), (error) => ({ error: String(error) }));
    fetch("/outcome", { method: "POST", body: JSON.stringify(outcome) });
  </script>`;
  const outcome = new Promise((resolve) => {
    host.intercept = async (request, response) => {
      if (request.url === "/outcome") resolve(await json(request));
      return request.url === "/run" && response.setHeader("Content-Type", "text/html").end(page);
    };
  });
  const options = ["--headless", "--no-remote", "--profile", profile, `${host.url}/run`];
  const firefox = spawn(find("FIREFOX", ["firefox-esr", "firefox"]), options, { stdio: "ignore", timeout: 1_800_000 });
  const exited = once(firefox, "exit").then(() => ({ error: "Firefox ended before the page did" }));
  const { result, error } = await Promise.race([outcome, exited]);
  firefox.kill();
  await exited;
  assert.equal(error, undefined);
  return result;
}

/** What the native library computed for one of the models. */
export function reference(name) {
  return JSON.parse(readFileSync(join(MODELS, `${name}.json`), "utf8"));
}

/** The rows' relative errors, least first. */
export function rowErrors(found, expected) {
  assert.deepEqual([found.length, found[0].length], [expected.length, expected[0].length]);
  const error = (row, at) =>
    Math.hypot(...row.map((x, column) => x - expected[at][column])) / Math.hypot(...expected[at]);
  return found.map(error).sort((a, b) => a - b);
}

/** A whole completion, as OpenAI's client puts it together from a chat's chunks. */
export function assemble(chunks) {
  const lines = new Response(chunks.map((chunk) => `${JSON.stringify(chunk)}\n`).join("")).body;
  return ChatCompletionStream.fromReadableStream(lines).finalChatCompletion();
}
