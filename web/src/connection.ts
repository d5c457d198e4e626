/** Calls to a `Backend`, in a worker or on this thread, with notes on the way and a signal to end them. */

import type { Backend } from "./backend.js";
import { asError, disposed, SnugfitError } from "./error.js";

/** What each of the backend's methods gets first. */
export interface Call<Note = never> {
  signal: AbortSignal;
  notify: (note: Note) => void;
}

/** Without a method, it aborts the call. */
export interface Question {
  id: number;
  method?: keyof Backend;
  args?: unknown[];
}

export type Reply =
  | { id: number; note: unknown }
  | { id: number; result: unknown }
  | { id: number; error: Pick<SnugfitError, "code" | "message" | "details"> }
  | { crash: string };

type Arguments<M extends keyof Backend> = Parameters<Backend[M]> extends [unknown, ...infer Rest] ? Rest : [];
type Note<M extends keyof Backend> = Parameters<Backend[M]>[0] extends Call<infer N> ? N : never;

interface Pending {
  notify?: (note: never) => void;
  resolve: (result: never) => void;
  reject: (error: unknown) => void;
}

function spawn(): Worker {
  try {
    // Bundlers look for exactly this form.
    return new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  } catch {
    // A script on a CDN cannot be a worker, but one of this page's can import it.
    const script = `import ${JSON.stringify(import.meta.url.replace(/[^/]*$/, "worker.js"))}`;
    return new Worker(URL.createObjectURL(new Blob([script], { type: "text/javascript" })), { type: "module" });
  }
}

export class Connection {
  private readonly pending = new Map<number, Pending>();
  private calls = 0;
  /** The model and the engines that use it. */
  private users = 1;
  private ended: SnugfitError | undefined;

  private constructor(
    private readonly port: Worker | MessagePort,
    private readonly close: () => void,
  ) {
    port.onmessage = ({ data }: MessageEvent<Reply>) => this.receive(data);
  }

  static async open(inWorker: boolean): Promise<Connection> {
    if (!inWorker) {
      const { port1, port2 } = new MessageChannel();
      const stop = (await import("./backend.js")).serve(port2);
      return new Connection(port1, () => {
        stop();
        port1.close();
      });
    }
    const worker = spawn();
    const connection = new Connection(worker, () => worker.terminate());
    const remedy = "serve all the package's files, or pass `worker: false`";
    const unborn = new SnugfitError("internal", `the worker did not start\n  ${remedy}`);
    worker.onerror = ({ message }) => connection.end(message ? asError(new Error(message)) : unborn);
    return connection;
  }

  call<M extends keyof Backend>(
    method: M,
    args: Arguments<M>,
    { signal, notify }: Partial<Call<Note<M>>> = {},
  ): Promise<Awaited<ReturnType<Backend[M]>>> {
    const id = this.calls++;
    const abort = () => {
      this.port.postMessage({ id } satisfies Question);
      this.pending.get(id)?.reject(signal?.reason);
    };
    return new Promise<never>((resolve, reject) => {
      signal?.throwIfAborted();
      if (this.ended) throw this.ended;
      try {
        this.port.postMessage({ id, method, args } satisfies Question);
      } catch (cause) {
        throw new SnugfitError(
          "invalid",
          `an argument is not plain data: ${cause}\n  compare with the package's types`,
        );
      }
      this.pending.set(id, { notify, resolve, reject });
      signal?.addEventListener("abort", abort);
    }).finally(() => {
      this.pending.delete(id);
      signal?.removeEventListener("abort", abort);
    });
  }

  retain(): void {
    this.users++;
  }

  /** Ends the worker once the last of its users has gone. */
  release(): void {
    if (--this.users === 0) this.end(disposed("model"));
  }

  private end(reason: SnugfitError): void {
    this.ended ??= reason;
    this.close();
    for (const { reject } of this.pending.values()) reject(reason);
  }

  private receive(reply: Reply): void {
    if ("crash" in reply) {
      this.end(asError(new Error(reply.crash)));
      return;
    }
    const pending = this.pending.get(reply.id);
    if ("note" in reply) pending?.notify?.(reply.note as never);
    else if ("result" in reply) pending?.resolve(reply.result as never);
    else pending?.reject(new SnugfitError(reply.error.code, reply.error.message, reply.error.details));
  }
}
