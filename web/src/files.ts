/** A model's files, wherever they are, as the core reads them: a range at a time. */

import { locked, Shelf, sum } from "./cache.js";
import { SnugfitError } from "./error.js";
import { Http, type Remote, Unreachable } from "./http.js";
import { listRepo, listUrl } from "./listing.js";
import type { Origin } from "./source.js";
import type { OpenOptions } from "./types.js";

interface Entry {
  name: string;
  size: number;
  remote?: Remote;
  /** The file's beginning, as far as it is on this machine. */
  local?: Blob;
  /** Whether the core has read it. A repository has many files that are not the chosen model's. */
  used?: boolean;
}

type Report = (done: number, total: number) => void;

export class Files {
  private signal = new AbortController().signal;
  private failure: unknown;

  private constructor(
    private readonly name: string,
    private readonly entries: Entry[],
    private readonly http: Http,
    /** Its name in the cache, unless it is to be left out. */
    private readonly key?: string,
  ) {}

  static async find(origin: Origin, options: OpenOptions, signal: AbortSignal): Promise<Files> {
    const http = new Http(options.headers);
    if ("files" in origin) {
      const entries = origin.files.map((local) => ({ name: local.name, size: local.size, local }));
      return new Files(origin.name, entries, http);
    }
    const key = options.cache === false ? undefined : origin.key;
    const listing =
      "url" in origin ? listUrl(http, origin.url, signal) : listRepo(http, origin.endpoint, origin.repo, signal);
    const remotes = await listing.catch(async (error) => {
      // Offline, the last version that was seen will do.
      const shelf = key && error instanceof Unreachable ? await Shelf.of(key) : undefined;
      return (await shelf?.manifest())?.files ?? Promise.reject(error);
    });
    const entries = remotes.map((remote) => ({ name: remote.name, size: remote.size, remote }));
    return new Files(origin.name, entries, http, key);
  }

  /** The files for the core. */
  get handles() {
    return this.entries.map((entry) => {
      const read = (start: number, end: number) =>
        this.read(entry, start, end).catch((error) => {
          this.failure = error;
          throw error;
        });
      return { name: entry.name, size: entry.size, read };
    });
  }

  /** Bytes in the model's files, and how many of them have yet to come from the network. */
  get sizes(): { size: number; missing: number } {
    const used = this.entries.filter((entry) => entry.used);
    return { size: sum(used), missing: sum(used) - sum(used.flatMap((entry) => entry.local ?? [])) };
  }

  /** Awaits work of the core's that reads the files. If a read fails or `signal` ends it, that is what is thrown. */
  async serve<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
    [this.signal, this.failure] = [signal, undefined];
    try {
      return await work();
    } catch (error) {
      throw this.failure ?? error;
    } finally {
      this.signal = new AbortController().signal;
    }
  }

  /** Brings the model into the cache. Without room there, its bytes will go straight from the network to the GPU. */
  async download(signal: AbortSignal, report: Report): Promise<void> {
    const wanted = this.entries.flatMap((entry) =>
      entry.used && entry.remote ? [[entry, entry.remote] as const] : [],
    );
    const { key, http } = this;
    const total = this.sizes.size;
    let done = 0;
    async function* fetchFrom(remote: Remote, start: number) {
      for await (const bytes of http.stream(remote, start, remote.size, signal)) {
        done += bytes.length;
        report(done, total);
        yield bytes;
      }
    }
    const refresh = async (shelf: Shelf | undefined) => {
      for (const [entry, remote] of wanted) entry.local = await shelf?.stored(remote);
      done = total - this.sizes.missing;
    };

    if (key) {
      await locked(key, signal, async () => {
        const shelf = await Shelf.of(key, true);
        await refresh(shelf);
        if (!shelf || done === total) return;
        try {
          await shelf.dedicate({ source: key, name: this.name, files: wanted.map(([, remote]) => remote) });
          const { quota = Infinity, usage = 0 } = await navigator.storage.estimate();
          if (quota - usage < total - done) throw new RangeError("no room");
          for (const [{ local }, remote] of wanted) {
            await shelf.append(remote, local?.size ?? 0, fetchFrom(remote, local?.size ?? 0));
          }
        } catch (error) {
          if (signal.aborted || error instanceof SnugfitError) throw error;
          // A part that can never be completed would only take the room of other models.
          await shelf.remove().catch(() => {});
        }
        await refresh(await Shelf.of(key));
      });
    }
    // Such a server would send the file from its start for each range. Browsers keep a large blob on the disk.
    for (const [entry, remote] of wanted.filter(
      ([entry, remote]) => !remote.ranges && entry.local?.size !== remote.size,
    )) {
      const parts: Blob[] = [];
      for await (const bytes of fetchFrom(remote, 0)) parts.push(new Blob([bytes]));
      entry.local = new Blob(parts);
    }
  }

  private async read(entry: Entry, start: number, end: number): Promise<Uint8Array> {
    this.signal.throwIfAborted();
    const { remote } = entry;
    if (!entry.used && remote && this.key) entry.local = await (await Shelf.of(this.key))?.stored(remote);
    entry.used = true;
    if (entry.local && end <= entry.local.size) {
      try {
        return new Uint8Array(await entry.local.slice(start, end).arrayBuffer());
      } catch (cause) {
        if (!remote) throw new SnugfitError("io", `cannot read ${entry.name}: ${cause}\n  choose the file again`);
        // The browser, or another tab, has emptied the cache.
        entry.local = undefined;
      }
    }
    const out = new Uint8Array(end - start);
    let filled = 0;
    for await (const bytes of remote ? this.http.stream(remote, start, end, this.signal) : []) {
      out.set(bytes, filled);
      filled += bytes.length;
    }
    return out.subarray(0, filled);
  }
}
