// What tests use inside a page: the package, with no bundler, and a few helpers.

import { load } from "/package/index.js";

export * from "/package/index.js";

export async function collect(chunks) {
  const all = [];
  for await (const chunk of chunks) all.push(chunk);
  return all;
}

export async function textOf(chunks) {
  return (await collect(chunks)).map(({ choices: [choice] }) => choice.text ?? choice.delta.content ?? "").join("");
}

/** How a promise fails, as plain data. */
export function failure(promise) {
  const describe = ({ name, code, message, details }) => ({ name, code, message, details });
  return promise.then(() => Promise.reject(new Error("it did not fail")), describe);
}

/** These options compile the fewest kernels, and SwiftShader takes long over each. */
export async function withEngine(source, options, use) {
  const engine = await load(source, { context: 256, batch: 1, portable: true, ...options });
  try {
    return await use(engine);
  } finally {
    await engine.dispose();
  }
}

/** Loads as far as the GPU's part, which takes the longest. */
export async function download(source, options) {
  const controller = new AbortController();
  const onProgress = ({ phase }) => phase === "load" && controller.abort("downloaded");
  await load(source, { ...options, signal: controller.signal, onProgress }).catch((error) => {
    if (error !== "downloaded") throw error;
  });
}

export function logitsOf(source, ids, options) {
  return withEngine(source, options, async (engine) => (await engine.logits(ids)).map((row) => Array.from(row)));
}

export async function fileOf(name) {
  return new File([await (await fetch(`/models/${name}`)).blob()], name);
}
