// Firefox has no subgroups, another shader compiler, and readbacks that take 100 ms.

import assert from "node:assert/strict";
import { test } from "node:test";
import { inFirefox, reference, rowErrors } from "./browsers.mjs";
import { startServer } from "./server.mjs";

test("Firefox runs SmolLM2 from its cache, and matches the native CPU executor", async (t) => {
  const [host, names] = [await startServer(), ["hybrid", "experts"]];
  t.after(host.close);
  const { text, cached, logits, device } = await inFirefox(
    host,
    async ({ withEngine, textOf, listCached, logitsOf, gpu }, names, ids) => {
      const messages = [{ role: "user", content: "What is the capital of France?" }];
      const ask = (engine, regex) => textOf(engine.chat({ messages, regex, temperature: 0, max_tokens: 10 }));
      const answer = async (engine) => `${await ask(engine)} ${await ask(engine, "<(Rome|Paris|Oslo)>")}`;
      const [text, cached, logits] = [
        await withEngine("/models/smollm2.gguf", { batch: 512, portable: false }, answer),
        await listCached(),
        [],
      ];
      for (const name of names) logits.push(await logitsOf(`/models/${name}.gguf`, ids, { batch: 512 }));
      return { text, cached, logits, device: await gpu() };
    },
    names,
    reference("hybrid").ids,
  );
  t.diagnostic(`${JSON.stringify(device)}: ${text}`);
  assert.match(text, /Paris.* <(Rome|Paris|Oslo)>$/s);
  assert.equal(cached[0].complete, true);
  for (const [at, name] of names.entries()) assert(rowErrors(logits[at], reference(name).logits)[35] < 5e-2, name);
});
