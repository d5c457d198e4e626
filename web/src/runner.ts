/** Shares one engine among requests. The core takes one call at a time, so calls wait their turn. */

import type { Engine } from "./core.js";
import { disposed, SnugfitError } from "./error.js";
import type { Grammars } from "./grammar.js";
import type { Scored } from "./logprobs.js";
import type { FinishReason } from "./types.js";

export type Event =
  | { type: "prompt"; done: number; total: number }
  | { type: "text" | "reasoning"; text: string }
  | { type: "call"; call: { id: string; name: string; arguments: string } }
  | ({ type: "logprobs" } & Scored)
  | { type: "done"; finish: FinishReason; prompt: number; cached: number; tokens: number };

/** Takes the place of `done` when a constraint has proved too costly to follow. */
type Failed = { type: "failed"; message: string };

interface Listener {
  notify: (event: Event) => void;
  resolve: () => void;
  reject: (error: unknown) => void;
}

export class Runner {
  private readonly active = new Map<number, Listener>();
  private turn: Promise<unknown> = Promise.resolve();
  private pumping: Promise<void> | undefined;
  private requests = 0;

  constructor(
    private engine: Engine | undefined,
    private readonly grammars: () => Promise<Grammars>,
  ) {}

  /** Settles after the request's last event. */
  generate(input: string, settings: string, signal: AbortSignal, notify: Listener["notify"]): Promise<void> {
    const number = this.requests++;
    return new Promise((resolve, reject) => {
      signal.addEventListener("abort", () => this.inTurn((engine) => engine.cancel(number)).catch(reject));
      const submit = (engine: Engine) => {
        signal.throwIfAborted();
        if (engine.submit(number, input, settings)) {
          this.active.set(number, { notify, resolve, reject });
          this.pumping ??= this.pump();
          return;
        }
        // Other requests go on during the download.
        this.grammars()
          .then((grammars) => this.inTurn((engine) => engine.attach(grammars)))
          .then(() => this.inTurn(submit))
          .catch(reject);
      };
      this.inTurn(submit).catch(reject);
    });
  }

  /** Runs work that needs the whole engine, once no request is under way. */
  async alone<T extends object>(work: (engine: Engine) => Promise<T>): Promise<T> {
    for (;;) {
      await this.pumping;
      const result = await this.inTurn((engine) => (this.active.size > 0 ? undefined : work(engine)));
      if (result) return result;
    }
  }

  /** Frees the GPU as soon as the call under way returns. Those that wait fail. */
  async dispose(): Promise<void> {
    const { engine } = this;
    this.engine = undefined;
    await this.turn;
    engine?.free();
  }

  private inTurn<T>(work: (engine: Engine) => T): Promise<Awaited<T>> {
    const result = this.turn.then(() => (this.engine ? work(this.engine) : Promise.reject(disposed("engine"))));
    this.turn = result.catch(() => {});
    return result as Promise<Awaited<T>>;
  }

  private async pump(): Promise<void> {
    // Failing within the turn keeps a request that is submitted next out of it.
    const step = async (engine: Engine) => {
      try {
        for (const [number, event] of JSON.parse(await engine.step()) as [number, Event | Failed][]) {
          const listener = this.active.get(number);
          if (event.type === "failed") listener?.reject(new SnugfitError("invalid", event.message));
          else listener?.notify(event);
          if ((event.type === "done" || event.type === "failed") && this.active.delete(number)) listener?.resolve();
        }
      } catch (error) {
        this.fail(error);
      }
    };
    while (this.active.size > 0) await this.inTurn(step).catch((error) => this.fail(error));
    this.pumping = undefined;
  }

  private fail(error: unknown): void {
    for (const { reject } of this.active.values()) reject(error);
    this.active.clear();
  }
}
