"""Times `snugfit serve`, in alternating rounds, and prints the medians. Run tests/peer/setup first. Linux only.

clients   the tokens a second of 4 and of 16 clients together, beside llama-server on the same adapter
stream    one stream's tokens a second, beside `snugfit bench`
turn      the time to the first token of a second turn on 4,000 tokens, beside that of the first turn

Each figure is also given by the server's CPU time, which on a software adapter or the CPU bears a busy machine better.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

sys.dont_write_bytecode = True
from peer import build, installed, run, use_adapter  # noqa: E402

# Seconds by the clock, and of CPU time.
Cost = tuple[float, float]
PROMPT = 8


@dataclass
class Server:
    port: int
    pid: int

    def post(self, path: str, body: object) -> Any:
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            sys.exit(f"error: {Path(f'/proc/{self.pid}/comm').read_text().strip()} answered {error.read().decode()}")

    def now(self) -> Cost:
        # The clock that counts all of a process's threads.
        return time.monotonic(), time.clock_gettime(~self.pid << 3 | 2)

    def since(self, start: Cost) -> Cost:
        now = self.now()
        return now[0] - start[0], now[1] - start[1]

    def complete(self, count: int) -> None:
        """Streams so many tokens after a random prompt."""
        body = {"prompt": random.choices(range(300, 1000), k=PROMPT), "max_tokens": count, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        if f'"completion_tokens":{count},' not in self.post("/v1/completions", body):
            sys.exit("error: a reply ended early\n  lower -n")


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen([*map(str, command), "--port", "0"], stdout=log, stderr=log)
        try:
            while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)\s", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(f"{Path(log.name).read_text()}error: {command[0]} did not start")
                time.sleep(0.1)
            yield Server(int(found[1]), process.pid)
        finally:
            process.kill()
            process.wait()


def ours(args: argparse.Namespace, *options: object) -> contextlib.AbstractContextManager[Server]:
    return serving(args.snugfit, "serve", args.model, "--device", args.device, *options)


def crowd(server: Server, clients: int, count: int) -> Cost:
    with ThreadPoolExecutor(clients) as pool:
        start = server.now()
        list(pool.map(server.complete, [count] * clients))
        return server.since(start)


def clients(args: argparse.Namespace) -> None:
    for count in (4, 16):
        size = ["-c", 256 * count, "--parallel", count]
        rival = [installed("conda/bin/llama-server"), "-m", args.model, "-ngl", 999, *size]
        costs: dict[str, list[Cost]] = defaultdict(list)
        with ours(args, *size) as own, serving(*rival, "-fa", "on") as on, serving(*rival, "-fa", "off") as off:
            servers = {"snugfit": own, "llama-server -fa on": on, "llama-server -fa off": off}
            for server in servers.values():
                crowd(server, count, 2)
            for _, (name, server) in itertools.product(range(args.rounds), servers.items()):
                costs[name].append(crowd(server, count, args.n))
        for name, each in costs.items():
            clock, cpu = (count * args.n / median(column) for column in zip(*each, strict=True))
            print(f"{count} clients, {name}: {clock:.1f} tokens/s; {cpu:.1f} a CPU second", flush=True)


def stream(args: argparse.Namespace) -> None:
    """The cost of a token is the difference between a long run and a short one, which leaves out all that is fixed."""

    def bench(count: int) -> Cost:
        options = ["--device", args.device, "-p", 0, "-n", count, "-d", PROMPT, "-r", 1, "--json"]
        start = sum(os.times()[2:4])
        (result,) = json.loads(run(args.snugfit, "bench", args.model, *options).stdout)
        return count / result["avg_ts"], sum(os.times()[2:4]) - start

    rates: dict[str, list[Cost]] = defaultdict(list)
    with ours(args) as server:
        server.complete(2)
        for _ in range(args.rounds):
            for name, (long, short) in {
                "serve": (crowd(server, 1, args.n + 2), crowd(server, 1, 2)),
                "bench": (bench(args.n + 2), bench(2)),
            }.items():
                rates[name].append((args.n / (long[0] - short[0]), args.n / (long[1] - short[1])))
    for name, each in rates.items():
        clock, cpu = (
            f"{median(column):.1f} ({min(column):.1f} to {max(column):.1f})" for column in zip(*each, strict=True)
        )
        print(f"{name}: {clock} tokens/s; {cpu} a CPU second")


def turn(args: argparse.Namespace) -> None:
    def first_token(messages: list[dict[str, str]]) -> tuple[Cost, Any]:
        start = server.now()
        reply = json.loads(server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1}))
        return server.since(start), reply["usage"]

    with ours(args, "-c", 8192) as server:
        sentence = "The quick brown fox jumps over the lazy dog. "
        repeats = 4000 * 50 // len(json.loads(server.post("/tokenize", {"content": sentence * 50}))["tokens"])
        colds, warms = [], []
        for number in range(args.rounds):
            messages = [{"role": "user", "content": f"{number}. {sentence * repeats}"}]
            colds.append(first_token(messages)[0])
            messages += [{"role": "assistant", "content": "It is a fox."}, {"role": "user", "content": "And the dog?"}]
            cost, usage = first_token(messages)
            warms.append(cost)
    print(f"{usage['prompt_tokens']} tokens, {usage['prompt_tokens_details']['cached_tokens']} of them cached")
    for index, name in enumerate(["by the clock", "of CPU time"]):
        cold, warm = (median(each[index] for each in costs) for costs in (colds, warms))
        print(f"{name}: cold {cold:.2f} s, second turn {warm:.3f} s, 1/{cold / warm:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, tests = parser.add_argument, {"clients": clients, "stream": stream, "turn": turn}
    add("test", choices=tests)
    add("model", nargs="?", type=Path, help="a GGUF file [SmolLM2 Q4_0]")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="for `stream` and `turn` [gpu]")
    add("-n", type=int, default=32, help="tokens in a reply [32]")
    add("--rounds", type=int, default=3, help="rounds [3]")
    add("--snugfit", type=Path, help="the binary to time [a release build of this checkout]")
    args = parser.parse_intermixed_args()
    if args.test == "clients" and args.device == "cpu":
        parser.error("the installed llama-server is no fair rival on the CPU")
    args.model = args.model or installed("models/smollm2-Q4_0.gguf")
    args.snugfit = args.snugfit.resolve() if args.snugfit else build()
    if args.device == "gpu":
        use_adapter(args.snugfit)
    tests[args.test](args)


if __name__ == "__main__":
    main()
