/** The grammar engine, which is a wasm module of its own so that only constrained requests download it. */

import { SnugfitError } from "./error.js";

/** Milliseconds that the download may take. */
const PATIENCE = 120_000;

/** See `grammar/lib.rs`. */
interface Exports {
  memory: WebAssembly.Memory;
  buffer(length: number): number;
  learn(): number;
  compile(number: number): number;
  advance(number: number, token: number): number;
  forget(number: number): void;
}

/** Holds one model's vocabulary, and its requests' matchers. The core calls it, and what it throws is text. */
export class Grammars {
  #instance: Exports | undefined;
  #vocabulary = "";
  #matchers = 0;

  private constructor(private readonly module: WebAssembly.Module) {}

  /** `core` is the main module's address, if that has been moved. */
  static async load(core: string | URL | undefined): Promise<Grammars> {
    const signal = AbortSignal.timeout(PATIENCE);
    // Bundlers look for exactly this form.
    const own = new URL("./grammar.wasm", import.meta.url);
    const url = core && URL.canParse("grammar.wasm", core) ? new URL("grammar.wasm", core) : own;
    try {
      const response = await fetch(url, { signal });
      if (!response.ok) throw new Error(`HTTP ${response.status}`);
      return new Grammars(await WebAssembly.compile(await response.arrayBuffer()));
    } catch (cause) {
      const remedy = "check the connection, and serve the package's grammar.wasm beside core_bg.wasm";
      throw new SnugfitError("download", `cannot load the grammar engine from ${url}: ${cause}\n  ${remedy}`);
    }
  }

  learn(vocabulary: string): void {
    this.#vocabulary = vocabulary;
    this.#call(() => 0);
  }

  /** Returns the number of a new matcher. */
  compile(grammar: string): number {
    this.#call((instance) => instance.compile(++this.#matchers), grammar);
    return this.#matchers;
  }

  advance(matcher: number, token: number | undefined): Uint32Array {
    return new Uint32Array(this.#call((instance) => instance.advance(matcher, token ?? -1)));
  }

  forget(matcher: number): void {
    this.#instance?.forget(matcher);
  }

  #call(work: (instance: Exports) => number, input = ""): ArrayBuffer {
    try {
      if (!this.#instance) {
        const fresh = new WebAssembly.Instance(this.module).exports as unknown as Exports;
        exchange(fresh, () => fresh.learn(), this.#vocabulary);
        this.#instance = fresh;
      }
      return exchange(this.#instance, work, input);
    } catch (thrown) {
      if (typeof thrown === "string") throw thrown;
      // A trap, as when references nest too deep for the stack. The next call starts a new instance.
      this.#instance = undefined;
      throw `its compiler failed: ${thrown}`;
    }
  }
}

function exchange(instance: Exports, work: (instance: Exports) => number, input: string): ArrayBuffer {
  const view = (length: number) => {
    // The memory may grow in this call.
    const address = instance.buffer(length) >>> 0;
    return new Uint8Array(instance.memory.buffer, address, length);
  };
  const bytes = new TextEncoder().encode(input);
  view(bytes.length).set(bytes);
  const length = work(instance);
  if (length < 0) throw new TextDecoder().decode(view(~length));
  return view(length).slice().buffer;
}
