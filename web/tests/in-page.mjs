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

export async function withEngine(source, options, use) {
  const engine = await load(source, { context: 256, ...options });
  try {
    return await use(engine);
  } finally {
    await engine.dispose();
  }
}

export function logitsOf(source, ids, options) {
  return withEngine(source, options, async (engine) => (await engine.logits(ids)).map((row) => Array.from(row)));
}

export async function fileOf(name) {
  return new File([await (await fetch(`/models/${name}`)).blob()], name);
}
