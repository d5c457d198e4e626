/** What a user's source means. This runs in the page, since a relative URL is relative to that. */

import { SnugfitError } from "./error.js";
import type { Source } from "./types.js";

const HUB = "https://huggingface.co";
const ID = /^(hf\.co\/|https:\/\/huggingface\.co\/)?(\w[\w.-]*\/\w[\w.-]*)(?::([\w.-]+))?$/;

/** `key` names a download in the cache, and opens it again. */
export type Origin =
  | { name: string; files: File[] }
  | { name: string; key: string; url: string }
  | { name: string; key: string; endpoint: string; repo: string; quant: string | undefined };

export function originOf(source: Source, endpoint = HUB): Origin {
  const base = globalThis.document?.baseURI ?? location.href;
  if (typeof source === "string" || source instanceof URL) {
    const [, explicit, repo, quant] = String(source).match(ID) ?? [];
    if (repo && (explicit || quant || !repo.endsWith(".gguf"))) {
      const name = quant ? `${repo}:${quant}` : repo;
      return { name, key: name, endpoint: new URL(endpoint, base).href.replace(/\/$/, ""), repo, quant };
    }
    const url = source ? URL.parse(source, base) : null;
    if (url) return { name: nameOf(url.pathname), key: url.href, url: url.href };
  } else if (source instanceof Blob) {
    return originOf([source instanceof File ? source : new File([source], "model")]);
  } else {
    const files = Array.from(source ?? []);
    const first = files.find((file) => file?.name?.endsWith(".gguf")) ?? files[0];
    if (first && files.every((file) => file instanceof File)) return { name: nameOf(first.name), files };
  }
  throw new SnugfitError("invalid", "that is no model\n  give a URL, a Hugging Face id, a File or a list of them");
}

function nameOf(path: string): string {
  return path.slice(path.lastIndexOf("/") + 1).replace(/(-\d{5}-of-\d{5})?\.gguf$/, "") || "model";
}
