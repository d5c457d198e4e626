/** The side of the package that holds the wasm module: one model, and the engines that are loaded from it. */

import type { Call, Question, Reply } from "./connection.js";
import init, { Model, onPanic } from "./core.js";
import { alternatives, asError, disposed, SnugfitError } from "./error.js";
import { Files } from "./files.js";
import { traits } from "./gpu.js";
import { Grammars } from "./grammar.js";
import { type Event, Runner } from "./runner.js";
import type { Origin } from "./source.js";
import type { EmbedOptions, OpenOptions, Plan, PlanOptions, Progress } from "./types.js";

/** Milliseconds between reports of progress. */
const PACE = 50;

/** JSON that Rust can read: half of a surrogate pair becomes U+FFFD. */
function json(value: unknown): string {
  return JSON.stringify(value ?? null, (_, each) => (typeof each === "string" ? each.toWellFormed() : each));
}

function readPlan(report: string): Plan {
  const plan = JSON.parse(report);
  return { ...plan, alternatives: alternatives(plan.alternatives) };
}

/** Every model's way of hearing that the module, which they may share, has panicked. */
const mourners = new Set<(message: string) => void>();
let started: Promise<WebAssembly.Memory> | undefined;

function start(wasm: string | URL | undefined): Promise<WebAssembly.Memory> {
  started ??= init(wasm ? { module_or_path: wasm } : undefined).then(
    ({ memory }) => {
      onPanic((message) => {
        for (const mourn of mourners) mourn(message);
      });
      return memory;
    },
    (cause) => {
      started = undefined;
      const remedy = "serve the package's .wasm file beside its scripts, or say where it is with `wasm`";
      throw new SnugfitError("internal", `cannot start the wasm module: ${cause}\n  ${remedy}`);
    },
  );
  return started;
}

export class Backend {
  #opened: { files: Files; model: Model; memory: WebAssembly.Memory } | undefined;
  #wasm: OpenOptions["wasm"];
  #grammars: Promise<Grammars> | undefined;
  #loading: Promise<unknown> = Promise.resolve();
  readonly #runners = new Map<number, Runner>();

  async open({ signal }: Call, origin: Origin, options: OpenOptions) {
    const memory = await start(options.wasm);
    const files = await Files.find(origin, options, signal);
    const quant = "quant" in origin ? origin.quant : undefined;
    const model = await files.serve(signal, () => Model.open(origin.name, files.handles, quant));
    [this.#opened, this.#wasm] = [{ files, model, memory }, options.wasm];
    return files.sizes;
  }

  async plan(_: Call, options: PlanOptions): Promise<Plan> {
    return readPlan(await this.#open.model.plan(json(await traits()), json(options), false));
  }

  /** Loads take turns, since they share the files. */
  load({ signal, notify }: Call<Progress>, engine: number, options: PlanOptions) {
    let last = 0;
    const reporter = (phase: Progress["phase"]) => (done: number, total: number) => {
      if (done < total && done > 0 && Date.now() - last < PACE) return;
      last = Date.now();
      notify({ phase, done, total });
    };
    const load = async () => {
      const [{ files, model, memory }, gpu] = [this.#open, json(await traits())];
      // Nothing is downloaded for a plan that does not fit.
      const { device } = readPlan(await model.plan(gpu, json(options), true));
      await files.download(signal, reporter("download"));
      reporter("load")(0, device.weights);
      const loaded = await files.serve(signal, () => model.load(gpu, json(options), reporter("load")));
      this.#runners.set(engine, new Runner(loaded, () => this.#loadGrammars()));
      return { plan: readPlan(loaded.report()), heap: memory.buffer.byteLength };
    };
    const result = this.#loading.then(load);
    this.#loading = result.catch(() => {});
    return result;
  }

  generate({ signal, notify }: Call<Event>, engine: number, input: object, settings: object): Promise<void> {
    return this.#runner(engine).generate(json(input), json(settings), signal, notify);
  }

  embed(_: Call, engine: number, texts: string[], options: EmbedOptions): Promise<Float32Array> {
    return this.#runner(engine).alone((core) => core.embed(json(texts), json(options)));
  }

  logits(_: Call, engine: number, ids: number[]): Promise<Float32Array> {
    return this.#runner(engine).alone((core) => core.logits(json(ids)));
  }

  async unload(_: Call, engine: number): Promise<void> {
    await this.#loading;
    await this.#runners.get(engine)?.dispose();
    this.#runners.delete(engine);
  }

  async close(): Promise<void> {
    await this.#loading;
    this.#opened?.model.free();
    this.#opened = undefined;
  }

  /** A download that fails is tried again for the next request. */
  #loadGrammars(): Promise<Grammars> {
    this.#grammars ??= Grammars.load(this.#wasm).catch((error) => {
      this.#grammars = undefined;
      throw error;
    });
    return this.#grammars;
  }

  get #open() {
    if (!this.#opened) throw disposed("model");
    return this.#opened;
  }

  #runner(engine: number): Runner {
    const runner = this.#runners.get(engine);
    if (!runner) throw disposed("engine");
    return runner;
  }
}

/** Answers a `Connection`. Returns a function that stops doing so. */
export function serve(port: Pick<MessagePort, "postMessage" | "onmessage">): () => void {
  const [backend, calls] = [new Backend(), new Map<number, AbortController>()];
  const reply = (message: Reply) => port.postMessage(message);
  const mourn = (crash: string) => reply({ crash });
  mourners.add(mourn);
  port.onmessage = async ({ data: { id, method, args } }: MessageEvent<Question>) => {
    if (!method) return calls.get(id)?.abort();
    const controller = new AbortController();
    calls.set(id, controller);
    try {
      const call = { signal: controller.signal, notify: (note: unknown) => reply({ id, note }) };
      reply({ id, result: await Reflect.apply(backend[method], backend, [call, ...(args ?? [])]) });
    } catch (thrown) {
      const { code, message, details } = asError(thrown);
      reply({ id, error: { code, message, details } });
    } finally {
      calls.delete(id);
    }
  };
  return () => void mourners.delete(mourn);
}
