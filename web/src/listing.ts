/** Which files a URL or a hub id stands for. The core chooses among them. */

import { Model } from "./core.js";
import { SnugfitError } from "./error.js";
import { type Http, notFound, type Remote } from "./http.js";

/** Pages of a repository's listing, each of 1,000 files; and shards of a split file. */
const MAX_PAGES = 100;
const MAX_SHARDS = 1000;

export async function listUrl(http: Http, url: string, signal: AbortSignal): Promise<Remote[]> {
  const { pathname, search } = new URL(url);
  const own = pathname.slice(pathname.lastIndexOf("/") + 1);
  const describe = (name: string) => {
    const readable = name.replace(/(%[0-7][0-9a-f])+/gi, decodeURIComponent) || "model";
    return http.describe(readable, name === own ? url : new URL(`./${name}${search}`, url).href, signal);
  };
  const named = await describe(own);
  if (!named) throw notFound(url);
  const shards = Model.shardsOf(own);
  if (shards.length > MAX_SHARDS) {
    throw new SnugfitError("invalid", `${own} has over ${MAX_SHARDS} shards\n  split it into fewer`);
  }
  // The core names a shard that is missing.
  const found = await Promise.all(shards.map((name) => (name === own ? named : describe(name))));
  return found.filter((file) => file !== undefined);
}

export async function listRepo(http: Http, endpoint: string, repo: string, signal: AbortSignal): Promise<Remote[]> {
  const api = `${endpoint}/api/models/${repo}`;
  const unlike = () => new SnugfitError("download", `${endpoint} does not answer as a hub does\n  check \`endpoint\``);
  const json = (response: Response) => response.json().catch(() => Promise.reject(unlike()));
  const sha: unknown = (await json(await http.get(`${api}/revision/main`, signal)))?.sha;
  if (typeof sha !== "string" || !/^[0-9a-f]+$/.test(sha)) throw unlike();

  const files: Remote[] = [];
  let next: string | undefined = `${api}/tree/${sha}?recursive=true&expand=false`;
  // The headers may hold a token, so no link leads them elsewhere.
  for (let page = 0; page < MAX_PAGES && next?.startsWith(`${endpoint}/`); page++) {
    const response: Response = await http.get(next, signal);
    next = response.headers.get("Link")?.match(/<([^>]*)>; *rel="next"/)?.[1];
    const items: { type: string; path: string; size: number; oid: string }[] = await json(response);
    if (!Array.isArray(items)) throw unlike();
    for (const { path, size, oid } of items.filter((item) => item.type === "file")) {
      const url = `${endpoint}/${repo}/resolve/${sha}/${path.split("/").map(encodeURIComponent).join("/")}`;
      files.push({ name: path, url, size, tag: oid, pinned: true, ranges: true });
    }
  }
  return files;
}
