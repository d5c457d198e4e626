"""The soak, and two replicas behind HAProxy. $HAPROXY names its binary."""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import ENDLESS, ROOT, Server, ask, wait_until

CHAT = "/v1/chat/completions"
SMALL = ("-c", "512", "--quantize", "q4_0")


def resident_mib(server):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def test_64_clients_on_4_slots():
    def client(number):
        chance = random.Random(number)
        messages = [{"role": "user", "content": f"Count to {chance.randrange(40)}. " * chance.randint(1, 8)}]
        extra = chance.choice([{}, {}, {"regex": "[0-9 ]+"}, {"logprobs": True}, {"presence_penalty": 1}])
        body = {"messages": messages, "max_tokens": chance.randint(1, 12), "stream": chance.random() < 0.5, **extra}
        while True:
            with contextlib.closing(server.send(CHAT, body)) as connection:
                if number % 4 == 0:
                    time.sleep(chance.random() * 3)
                    return "left"
                response = connection.getresponse()
                text = response.read().decode()
            if response.status != 429:
                assert response.status == 200 and '"finish_reason":"' in text and '"error"' not in text, text
                return "served"
            refusals.append(number)
            time.sleep(chance.random())

    def probe():
        while not done.wait(0.05):
            started = time.monotonic()
            # A probe that times out raises, and `prober.result()` then fails the test.
            probes.append((server.ask("/health", timeout=10)[0], time.monotonic() - started))

    refusals, probes, done, ends, memory = [], [], threading.Event(), Counter(), []
    with Server("--queue", "44", *SMALL) as server, ThreadPoolExecutor(65) as pool:
        prober = pool.submit(probe)
        try:
            for first in range(0, 1000, 250):
                ends.update(pool.map(client, range(first, first + 250)))
                memory.append(resident_mib(server))
        finally:
            done.set()
        prober.result()
        wait_until(lambda: server.metrics()["queue_free"] == 48 and server.metrics()["requests_running"] == 0)
        metrics = server.metrics()
    slowest = max(seconds for _, seconds in probes)
    print(f"{dict(ends)}, {len(refusals)} 429s, MiB {memory}, slowest of {len(probes)} probes {slowest:.3f} s")
    assert ends == {"served": 750, "left": 250} and refusals and metrics["replies_cancelled_total"] > 0
    assert (metrics["pages_held"], metrics["requests_waiting"]) == (0, 0)
    assert {status for status, _ in probes} == {200} and memory[-1] < memory[0] + 16


@contextlib.contextmanager
def balancer(replicas):
    """HAProxy with the shipped configuration. It inherits a socket, so that no other program can take its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = {f"REPLICA_{number}": f"127.0.0.1:{each.port}" for number, each in enumerate(replicas, 1)}
        environment = {**os.environ, **addresses, "LISTEN": f"fd@{listener.fileno()}"}
        command = [os.environ.get("HAPROXY", "haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
            port = listener.getsockname()[1]
            listener.close()
            try:
                yield port
            finally:
                process.kill()


def test_two_replicas_keep_their_conversations_and_survive_the_loss_of_one():
    def turn(messages, path=CHAT):
        status, reply, _ = ask(port, path, {"input" if "responses" in path else "messages": messages, **limit(path)})
        assert status == 200, reply
        return reply

    def limit(path):
        return {"max_output_tokens" if "responses" in path else "max_tokens": 2}

    def client(number):
        for count in itertools.count():
            turn([{"role": "user", "content": f"Client {number}, request {count}"}])
            served.append(number)
            if stop.is_set():
                return

    with Server("--alias", "a", *SMALL) as a, Server("--alias", "b", *SMALL) as b, balancer([a, b]) as port:
        homes = {}
        for number, path in enumerate([CHAT, "/v1/messages", "/v1/responses"] * 8):
            text = f"Topic {number}"
            system = [{"role": "system", "content": "Be brief."}] * (number % 2)
            messages = [
                *system,
                {"role": "user", "content": [{"type": "text", "text": text}] if number % 4 > 1 else text},
            ]
            homes[text] = turn(messages, path)["model"]
            for _ in range(3):
                messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
                reply = turn(messages, path)
                assert reply["model"] == homes[text]
                assert path != CHAT or reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert set(homes.values()) == {"a", "b"}

        served, stop, cut = [], threading.Event(), 0
        streams = []
        while a.metrics()["requests_running"] == 0:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
            body = json.dumps({**ENDLESS, "stream": True})
            connection.request("POST", CHAT, body, {"X-Session-Id": str(cut := cut + 1)})
            response = connection.getresponse()
            if b'"model":"a"' in response.readline():
                streams.append(response)
                wait_until(lambda: a.metrics()["requests_running"])
            else:
                connection.close()
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, number) for number in range(8)]
            try:
                wait_until(lambda: a.metrics()["requests_running"] > 1)
                a.process.kill()
                before = len(served)
                wait_until(lambda: len(served) > before + 40 or any(each.done() for each in clients))
            finally:
                stop.set()
            for each in clients:
                each.result()
        # A stream that has begun cannot move. It must break, and never look complete.
        try:
            rest = streams[0].read()
        except http.client.IncompleteRead as broken:
            rest = broken.partial
        assert b"[DONE]" not in rest
        assert {turn([{"role": "user", "content": text}])["model"] for text in homes} == {"b"}
