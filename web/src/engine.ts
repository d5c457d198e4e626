import type { Connection } from "./connection.js";
import { disposed } from "./error.js";
import { chatLogprobs, completionLogprobs, type Scored } from "./logprobs.js";
import { type CoreRequest, chatRequest, completionRequest } from "./request.js";
import type { Event } from "./runner.js";
import type * as Api from "./types.js";

type Done = Extract<Event, { type: "done" }>;
/** What makes a chunk, with the logprobs that came since the last one. */
type Piece = Exclude<Event, { type: "prompt" | "logprobs" }> & { scores: Scored[] };

/** A model on the GPU. It holds all the memory that it will ever need, until `dispose()`. */
export class Engine {
  #connection: Connection | undefined;
  readonly #number: number;

  /** @internal */
  constructor(
    connection: Connection,
    number: number,
    /** The plan that was loaded. */
    readonly plan: Api.Plan,
    /** Bytes that the wasm heap had grown to after loading. Weights only pass through it. */
    readonly heap: number,
  ) {
    [this.#connection, this.#number] = [connection, number];
  }

  /** Answers a conversation, through the model's chat template, in the chunks of OpenAI's chat completions. */
  async *chat(request: Api.ChatRequest, options?: Api.RequestOptions): AsyncGenerator<Api.ChatChunk> {
    const chunk = this.#chunks("chat.completion.chunk", "chatcmpl", chatLogprobs);
    let [delta, calls]: [Api.Delta, number] = [{ role: "assistant" }, 0];
    for await (const piece of this.#generate(chatRequest(request), options)) {
      if (piece.type === "text") delta.content = piece.text;
      if (piece.type === "reasoning") delta.reasoning_content = piece.text;
      if (piece.type === "call") {
        const { id, ...called } = piece.call;
        delta.tool_calls = [{ index: calls++, id, type: "function", function: called }];
      }
      yield chunk({ delta }, piece);
      delta = {};
    }
  }

  /** Continues plain text, in the chunks of OpenAI's completions. */
  async *complete(request: Api.CompletionRequest, options?: Api.RequestOptions): AsyncGenerator<Api.CompletionChunk> {
    const chunk = this.#chunks("text_completion", "cmpl", completionLogprobs);
    for await (const piece of this.#generate(completionRequest(request), options)) {
      yield chunk({ text: piece.type === "text" ? piece.text : "" }, piece);
    }
  }

  /** A vector for each text. It waits for the requests under way, and discards the prompts that they left cached. */
  async embed(texts: string | string[], options: Api.EmbedOptions = {}): Promise<Float32Array[]> {
    const list = typeof texts === "string" ? [texts] : texts;
    return rows(await this.#open.call("embed", [this.#number, list, options]), list.length);
  }

  /** The logits that follow each of exactly these token ids. It waits and discards as `embed` does. */
  async logits(ids: number[]): Promise<Float32Array[]> {
    return rows(await this.#open.call("logits", [this.#number, ids]), ids.length);
  }

  /** Ends the requests under way, and frees the GPU's memory. */
  async dispose(): Promise<void> {
    const connection = this.#connection;
    this.#connection = undefined;
    // A worker that has crashed has nothing left to free.
    await connection?.call("unload", [this.#number]).catch(() => {});
    connection?.release();
  }

  get #open(): Connection {
    if (!this.#connection) throw disposed("engine");
    return this.#connection;
  }

  async *#generate({ input, settings }: CoreRequest, options: Api.RequestOptions = {}): AsyncGenerator<Piece> {
    const [connection, left] = [this.#open, new AbortController()];
    const signal = AbortSignal.any(options.signal ? [options.signal, left.signal] : [left.signal]);
    const pieces = new ReadableStream<Piece>({
      start: (queue) => {
        const scores: Scored[] = [];
        const notify = (event: Event) => {
          if (event.type === "prompt") options.onPrompt?.(event.done, event.total);
          else if (event.type === "logprobs") scores.push(event);
          else queue.enqueue({ ...event, scores: scores.splice(0) });
        };
        connection.call("generate", [this.#number, input, settings], { signal, notify }).then(
          () => queue.close(),
          (error) => queue.error(error),
        );
      },
    }).getReader();
    try {
      for (let next = await pieces.read(); !next.done; next = await pieces.read()) {
        signal.throwIfAborted();
        yield next.value;
      }
    } finally {
      left.abort();
    }
  }

  /** Makes the chunks of one reply. */
  #chunks<Kind extends string, Logprobs>(object: Kind, prefix: string, shape: (scores: Scored[]) => Logprobs) {
    const [id, created] = [`${prefix}-${crypto.randomUUID()}`, Math.floor(Date.now() / 1000)];
    return <Choice>(choice: Choice, piece: Piece): Api.Chunk<Kind, Choice, Logprobs> => ({
      id,
      object,
      created,
      model: this.plan.model,
      choices: [
        {
          index: 0,
          ...choice,
          logprobs: piece.scores.length > 0 ? shape(piece.scores) : null,
          finish_reason: piece.type === "done" ? piece.finish : null,
        },
      ],
      ...(piece.type === "done" && { usage: usage(piece) }),
    });
  }
}

function usage({ prompt, cached, tokens }: Done): Api.Usage {
  return {
    prompt_tokens: prompt,
    completion_tokens: tokens,
    total_tokens: prompt + tokens,
    prompt_tokens_details: { cached_tokens: cached },
  };
}

function rows(all: Float32Array, count: number): Float32Array[] {
  const width = all.length / count;
  return Array.from({ length: count }, (_, row) => all.slice(row * width, (row + 1) * width));
}
