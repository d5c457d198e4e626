// Constraints, enforced tool calls and logprobs in Chromium. The model is random, so only a mask can make it conform.

import assert from "node:assert/strict";
import { test } from "node:test";
import { assemble, useChromium } from "./browsers.mjs";

const visit = useChromium();
const SCHEMA = {
  type: "object",
  properties: { city: { enum: ["Oslo", "東京"] }, days: { type: "integer", minimum: 3, maximum: 7 } },
  required: ["city", "days"],
  additionalProperties: false,
};

function assertConforms(text) {
  const { city, days, ...rest } = JSON.parse(text);
  assert(SCHEMA.properties.city.enum.includes(city) && days >= 3 && days <= 7, text);
  assert.deepEqual(rest, {});
}

test("constraints hold, and only a constrained request downloads their engine", async (t) => {
  const { run, host } = await visit(t);
  let downloads = 0;
  host.intercept = (request, response) =>
    request.url.endsWith("grammar.wasm") && downloads++ === 0 && response.writeHead(503).end();
  const found = await run(
    ({ withEngine, collect, textOf, failure }, schema) =>
      withEngine("/models/llama.gguf", { context: 2048, batch: 8, parallel: 2 }, async (engine) => {
        const [messages, complete] = [[{ role: "user", content: "a" }], (more) => textOf(engine.complete(more))];
        const [free, digits] = [
          { prompt: "a", max_tokens: 8, seed: 1 },
          { prompt: "a", regex: "[0-9]{4}é", seed: 2 },
        ];
        const [alone, unserved] = [await complete(free), await failure(complete(digits))];
        const controller = new AbortController();
        const aborted = failure(textOf(engine.complete(digits, { signal: controller.signal })));
        controller.abort();
        const [first, beside] = await Promise.all([complete(digits), complete(free)]);

        const format = (schema) => ({ type: "json_schema", json_schema: { name: "x", schema } });
        const ask = (schema) => textOf(engine.chat({ messages, response_format: format(schema), seed: 3 }));
        const link = (_, at) => [at, { type: "array", items: { $ref: `#/$defs/${at + 1}` } }];
        const $defs = { ...Object.fromEntries(Array.from({ length: 4000 }, link)), 4000: {} };
        const refused = [
          await failure(ask({ type: "array", uniqueItems: true })),
          await failure(ask({ $defs, $ref: "#/$defs/0" })),
        ];
        const tools = ["other", "weather"].map((name) => ({
          type: "function",
          function: { name, parameters: schema },
        }));
        return {
          texts: { alone, beside, first, again: await complete(digits), json: await ask(schema) },
          listed: await complete({ prompt: "a", grammar: 'start: "[" ("yes" | "no") "]"' }),
          called: await collect(
            engine.chat({ messages, tools, tool_choice: { type: "function", function: { name: "weather" } }, seed: 4 }),
          ),
          failures: [unserved, await aborted, ...refused],
        };
      }),
    SCHEMA,
  );
  const { texts, listed, called, failures } = found;
  assert.equal(downloads, 2);
  assert.match(texts.first, /^\d{4}é$/);
  assert.deepEqual([texts.again, texts.beside], [texts.first, texts.alone]);
  assert.match(listed, /^\[(yes|no)]$/);
  assertConforms(texts.json);
  const [{ message, finish_reason }] = (await assemble(called)).choices;
  assert.deepEqual([finish_reason, message.tool_calls[0].function.name], ["tool_calls", "weather"]);
  assertConforms(message.tool_calls[0].function.arguments);
  const expected = [/^download .*HTTP 503/, /^\d+ .*abort/, /^invalid .*uniqueItems/, /^invalid .*its compiler failed/];
  for (const [at, { code, message }] of failures.entries()) assert.match(`${code} ${message}`, expected[at]);
});

test("logprobs are the logits' own, in OpenAI's shapes", async (t) => {
  const { run } = await visit(t);
  const { logits, plain, chat } = await run(({ withEngine, collect }) =>
    withEngine("/models/llama.gguf", {}, async (engine) => {
      const request = { max_tokens: 6, temperature: 0 };
      const messages = [{ role: "user", content: "a" }];
      return {
        logits: Array.from((await engine.logits([300, 301])).at(-1)),
        plain: await collect(engine.complete({ ...request, prompt: [300, 301], logprobs: 2 })),
        chat: await collect(engine.chat({ ...request, messages, regex: "x{20}é", logprobs: true, top_logprobs: 3 })),
      };
    }),
  );
  const expected = Math.max(...logits) - Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit), 0));
  const scores = plain.flatMap(({ choices }) => choices[0].logprobs ?? []);
  const [{ tokens, token_logprobs, top_logprobs }] = scores;
  assert(Math.abs(token_logprobs[0] - expected) < 1e-3, `${token_logprobs[0]} and ${expected}`);
  assert.equal(top_logprobs[0][tokens[0]], token_logprobs[0]);
  assert.equal(scores.flatMap(({ tokens }) => tokens).length, 6);

  const content = chat.flatMap(({ choices }) => choices[0].logprobs?.content ?? []);
  const { message } = (await assemble(chat)).choices[0];
  assert.equal(Buffer.from(content.flatMap(({ bytes }) => bytes)).toString(), message.content);
  assert(content.length === 6 && content.every(({ logprob, top_logprobs }) => logprob === top_logprobs[0].logprob));
});
