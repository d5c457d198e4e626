import type { Alternative, PlanOptions } from "./types.js";

export type ErrorCode =
  /** The browser offers no WebGPU adapter. */
  | "no_webgpu"
  /** The network or the server failed, or has no such model. */
  | "download"
  /** A file or the cache could not be read. */
  | "io"
  /** A file is damaged, incomplete or not a model. */
  | "bad_model"
  /** The model is sound, but uses something that snugfit does not run. */
  | "unsupported"
  /** The chat template is missing, or refused the conversation. */
  | "template"
  /** An option or a request is malformed or out of range. */
  | "invalid"
  /** The plan is over the budget: see `need`, `have` and `alternatives`. */
  | "does_not_fit"
  /** The prompt leaves no room for a reply: see `prompt` and `context`. */
  | "prompt_too_long"
  /** The GPU failed, or computed something that cannot be trusted. */
  | "device"
  /** The model computed NaN or infinity. */
  | "non_finite"
  /** The model or the engine has been disposed of. */
  | "disposed"
  /** The worker or the wasm module did not start, or crashed. */
  | "internal";

export interface ErrorDetails {
  need?: number;
  have?: number;
  alternatives?: Alternative[];
  prompt?: number;
  context?: number;
}

/** Every failure but an abort. The message's first line says what happened, and its second what to do. */
export class SnugfitError extends Error {
  override readonly name = "SnugfitError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    readonly details: ErrorDetails = {},
  ) {
    super(message);
  }
}

export function disposed(what: string): SnugfitError {
  return new SnugfitError("disposed", `the ${what} has been disposed of\n  load it again`);
}

/** An alternative as the core gives it, with its options as on the command line. */
export interface Flags {
  options: string;
  effect: string;
}

const OPTIONS: Record<string, string> = {
  "-c": "context",
  "-b": "batch",
  "--max-binding": "max_binding",
  "--raw": "complete()",
  "`snugfit embed`": "embed()",
};

/** Renames the command line's options in the remedy of one of the core's messages, and drops what a browser lacks. */
export function reword(message: string): string {
  const at = message.lastIndexOf("\n") + 1;
  const remedy = message
    .slice(at)
    .replace(/,? (or|and) (another device with --device|choose another with --device|run `snugfit doctor`.*)/, "")
    .replace("the context with -c", "-c")
    .replace(/, --portable or --device cpu/, " or --portable")
    .replace(/(?<=\s)(-[cb]|--[a-z-]+|`snugfit embed`)(?![\w-])/g, (flag) => `\`${OPTIONS[flag] ?? flag.slice(2)}\``);
  return message.slice(0, at).replace(/ \(-[cb]\)/, "") + remedy;
}

export function alternatives(offered: Flags[]): Alternative[] {
  return offered.map(({ options, effect }) => {
    const pairs = Array.from(options.matchAll(/(-\S+) (\S+)/g), ([, flag = "", value]) => [
      OPTIONS[flag] ?? flag.slice(2),
      Number(value) || value,
    ]);
    return { options: Object.fromEntries(pairs) as PlanOptions, effect };
  });
}

/** Whatever was thrown, as a `SnugfitError`. The core throws JSON. */
export function asError(thrown: unknown): SnugfitError {
  if (thrown instanceof SnugfitError) return thrown;
  if (typeof thrown !== "string") {
    return new SnugfitError("internal", `snugfit failed: ${thrown}\n  reload the page, and please report this`);
  }
  const { code, message, details } = JSON.parse(thrown);
  if (details.alternatives) details.alternatives = alternatives(details.alternatives);
  return new SnugfitError(code, reword(message), details);
}
