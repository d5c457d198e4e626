// Where models come from in Chromium: files, servers that misbehave, the hub and the cache.

import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { reference, rowErrors, useChromium } from "./browsers.mjs";
import { MODELS, startServer } from "./server.mjs";

const visit = useChromium();
const PIECE = 8 << 20;
const [IDS, LOGITS] = Object.values(reference("llama")).map((all) => all.slice(0, 4));
/** The tiny llama, with a tail of noise that makes it several of the cache's pieces long. */
const LONG = "/models/long.gguf";
const SIZE = statSync(join(MODELS, "long.gguf")).size;

const assertLlama = (found) => assert(rowErrors(found, LOGITS).at(-1) < 4e-3);
const logitsOf = (run, source, options) =>
  run(({ logitsOf }, ...args) => logitsOf(...args), source, IDS, options ?? {});
const failureOf = (run, ...args) => run(({ load, failure }, ...args) => failure(load(...args)), ...args);
const download = (run, ...args) => run(({ download }, ...args) => download(...args), ...args);
const cached = (run) => run(({ listCached }) => listCached());
/** Requests for more than a header's window or a tensor. */
const downloads = (host) => host.requests.filter(({ start, end }) => end - start > 1 << 20);

test("a download is cached, listed, used offline, replaced when it changes, and removed", async (t) => {
  const { run, host } = await visit(t);
  const progress = await run(async ({ withEngine }, source) => {
    const all = [];
    return withEngine(source, { onProgress: (progress) => all.push(progress) }, () => all);
  }, LONG);
  assert.deepEqual(
    progress.findLast(({ phase }) => phase === "download"),
    { phase: "download", done: SIZE, total: SIZE },
  );
  assert(progress.at(-1).phase === "load" && progress.at(-1).done === progress.at(-1).total);
  const whole = [{ source: host.url + LONG, name: "long", stored: SIZE, size: SIZE, complete: true }];
  assert.deepEqual(await cached(run), whole);

  host.intercept = (request, response) => request.url === LONG && response.destroy();
  assertLlama(await logitsOf(run, LONG));
  assert.equal(downloads(host).length, 1);

  Object.assign(host, { intercept: () => false, tag: "2" });
  await download(run, LONG);
  assert.equal(downloads(host).length, 2);
  assert.deepEqual(await cached(run), whole);
  assert(await run(async (_, size) => (await navigator.storage.estimate()).usage < 1.1 * size, SIZE));

  const remove = () => run(({ removeCached }, source) => removeCached(source), host.url + LONG);
  assert.deepEqual([await remove(), await remove(), await cached(run)], [true, false, []]);
});

test("a download that is cut never counts as whole, and resumes", async (t) => {
  const { run, host } = await visit(t);
  host.cut = () => 2.5 * PIECE;
  assert.equal((await failureOf(run, LONG)).code, "download");
  assert.deepEqual(
    (await cached(run)).map(({ stored, complete }) => [stored, complete]),
    [[2 * PIECE, false]],
  );
  host.intercept = (request, response) => request.url === LONG && response.destroy();
  assert.equal((await failureOf(run, LONG)).code, "download");

  // From here on each connection is cut after a seeded number of bytes.
  let seed = 1;
  const cut = (start) => {
    seed = (seed * 48271) % 2147483647;
    return start + 1 + (seed % PIECE);
  };
  Object.assign(host, { intercept: () => false, cut, requests: [] });
  await download(run, LONG);
  assert.equal(downloads(host)[0].start, 2 * PIECE);
  assert.equal((await cached(run))[0].complete, true);
  host.cut = () => Infinity;
  const digests = await run(async ({ fileOf }) => {
    const { Shelf } = await import("/package/cache.js");
    const [shelf] = await Shelf.all();
    const blobs = [await shelf.stored((await shelf.manifest()).files[0]), await fileOf("long.gguf")];
    return Promise.all(
      blobs.map(async (blob) => new Uint8Array(await crypto.subtle.digest("SHA-1", await blob.arrayBuffer())).join()),
    );
  });
  assert.equal(digests[0], digests[1]);
});

test("a file that changes during its download is refused", async (t) => {
  const { run, host } = await visit(t);
  host.cut = (start, end) => {
    if (end === SIZE) host.tag = "2";
    return start + PIECE;
  };
  assert.match((await failureOf(run, LONG)).message, /changed while it was being read/);
});

test("an aborted load stops, and the next one works", async (t) => {
  const { run } = await visit(t);
  for (const phase of ["download", "load"]) {
    const error = await run(
      ({ load, failure }, source, phase) => {
        const controller = new AbortController();
        const onProgress = (progress) => progress.phase === phase && controller.abort();
        return failure(load(source, { signal: controller.signal, onProgress }));
      },
      LONG,
      phase,
    );
    assert.equal(error.name, "AbortError");
  }
  await download(run, LONG);
  assert.equal((await cached(run))[0].complete, true);
});

test("over the storage quota a model runs uncached, whether or not the browser had warned", async (t) => {
  const { run, host, page } = await visit(t);
  const session = await page.context().newCDPSession(page);
  await session.send("Storage.overrideQuotaForOrigin", { origin: host.url, quotaSize: 1.5 * PIECE });
  for (const quota of [1, 1e12]) {
    await run((_, quota) => {
      navigator.storage.estimate = async () => ({ quota, usage: 0 });
    }, quota);
    if (quota === 1) await download(run, LONG, { worker: false });
    else assertLlama(await logitsOf(run, LONG, { worker: false }));
    assert.deepEqual([await cached(run), downloads(host).length], [[], quota === 1 ? 0 : 1]);
  }
});

test("two loads at once share one download", async (t) => {
  const { run, host } = await visit(t);
  await Promise.all([download(run, LONG), download(run, LONG)]);
  assert.equal(downloads(host).length, 1);
});

test("a host without ranges, on another origin, serves too", async (t) => {
  const [{ run }, other] = [await visit(t), await startServer()];
  t.after(other.close);
  const source = `${other.url}/models/llama.gguf`;
  assert.match((await failureOf(run, source)).message, /CORS/);
  other.headers = { "Access-Control-Allow-Origin": "*" };
  for (const [ranges, cache] of [
    [true, false],
    [false, false],
    [false, true],
  ]) {
    Object.assign(other, { ranges, requests: [] });
    if (ranges || cache) await download(run, source, { cache });
    else assertLlama(await logitsOf(run, source, { cache }));
    assert(ranges || other.requests.length <= 4);
    assert.equal((await cached(run)).length, Number(cache));
  }
  // The package itself, as from a CDN.
  const name = await run(
    async (_, url, source) => (await (await import(url)).plan(source)).model,
    `${other.url}/package/index.js`,
    source,
  );
  assert.equal(name, "llama");
});

test("a split file opens by any shard's URL; a missing shard is named", async (t) => {
  const { run, host } = await visit(t);
  const shard = (number) => `split-0000${number}-of-00003.gguf`;
  assertLlama(await logitsOf(run, `/models/${shard(2)}`));
  const fromFiles = async ({ fileOf, logitsOf }, names, ids) => logitsOf(await Promise.all(names.map(fileOf)), ids);
  await assert.rejects(run(fromFiles, [3, 2].map(shard), IDS), new RegExp(`${shard(1)} is missing`));
  host.intercept = (request, response) => request.url.endsWith(shard(3)) && response.writeHead(404).end();
  assert.match((await failureOf(run, `/models/${shard(1)}`)).message, new RegExp(`${shard(3)} is missing`));
});

test("a hub id fetches only the chosen file, with the given headers", async (t) => {
  const { run, host } = await visit(t);
  const options = { endpoint: "/hub", headers: { Authorization: "Bearer secret" } };
  await download(run, "test/gguf:f16", options);
  assert(
    host.requests.every(({ path, headers }) => path === "llama.gguf" && headers.authorization === "Bearer secret"),
  );
  assert.equal((await cached(run))[0].source, "test/gguf:f16");
  await run(({ plan }, options) => plan("hf.co/test/gguf", options), options);
  assert.equal(host.requests.at(-1).path, "hybrid.gguf");
  assert.match((await failureOf(run, "test/gguf:Q2_K", options)).message, /has no Q2_K file.*m-Q8_0/s);
  assert.match((await failureOf(run, "test/private", options)).message, /401.*Authorization/s);
  host.intercept = (request, response) => request.url.startsWith("/hub") && response.destroy();
  await download(run, "test/gguf:f16", options);
});

test("what is not a whole model is refused by name", async (t) => {
  const { run } = await visit(t);
  const errors = await run(async ({ load, failure, fileOf }) => {
    const whole = await fileOf("llama.gguf");
    const half = whole.slice(0, whole.size / 2);
    const sources = ["/site/index.html", "/models/none.gguf", new Blob([]), half];
    sources.push(new Blob([half, new Uint8Array(whole.size - half.size)]), 42, []);
    const errors = await Promise.all(sources.map((source) => failure(load(source))));
    return [...errors, await failure(load(whole, { contxt: 5 })), await failure(load(whole, { wasm: "/none.wasm" }))];
  });
  const expected = [
    /^bad_model: .* a web page/,
    /^download: .*404/,
    /^bad_model: .* empty/,
    /^bad_model: .* incomplete/,
    /^bad_model: .* unfinished download/,
    /^invalid: /,
    /^invalid: /,
    /^invalid: .*contxt/,
    /^internal: .*wasm/,
  ];
  for (const [at, { code, message }] of errors.entries()) assert.match(`${code}: ${message}`, expected[at]);
});

test("tensors beyond 4 GiB load, from a file and from a server, with a small wasm heap", async (t) => {
  const { run, page } = await visit(t);
  assert(statSync(join(MODELS, "sparse.gguf")).size > 2 ** 32);
  await page.setContent('<input type="file">');
  await page.setInputFiles("input", join(MODELS, "sparse.gguf"));
  for (const url of [null, "/models/sparse.gguf"]) {
    const { heap, logits } = await run(
      ({ withEngine }, url, ids) =>
        withEngine(url ?? document.querySelector("input").files, { cache: false }, async (engine) => ({
          heap: engine.heap,
          logits: (await engine.logits(ids)).map((row) => Array.from(row)),
        })),
      url,
      IDS,
    );
    t.diagnostic(`the heap has ${heap} bytes`);
    assertLlama(logits);
    assert(heap < 256 << 20);
  }
});
