"""Starts `snugfit serve` on a free loopback port. $SNUGFIT names the binary."""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import openai

ROOT = Path(__file__).parents[2]
SNUGFIT = os.environ.get("SNUGFIT", ROOT / "target/debug/snugfit")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# This never ends by itself: the end of the turn is token 2, and that of the text 0.
ENDLESS = {"messages": QUESTION, "logit_bias": {"0": -100, "2": -100}}
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "days": {"type": "integer", "minimum": 2, "maximum": 4}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


def wait_until(condition, seconds=300):
    """The limit only ends a test that hangs."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, *options, model=MODEL, key="none"):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name) / "log"
        command = [SNUGFIT, "serve", model, "--port", "0", "--device", "cpu", "--threads", "1", *options]
        environment = {name: value for name, value in os.environ.items() if name != "SNUGFIT_API_KEY"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment)
        self.port = int(wait_until(self.announcement)[1])
        url = f"http://127.0.0.1:{self.port}"
        # Strict validation holds every reply to the SDK's own types.
        common = {"api_key": key, "max_retries": 0, "timeout": 300, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **common)
        self.anthropic = anthropic.Anthropic(base_url=url, **common)

    def announcement(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", self.log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()

    def send(self, path, body=None, **options):
        return send(self.port, path, body, **options)

    def ask(self, path, body=None, **options):
        return ask(self.port, path, body, **options)

    def metrics(self):
        lines = self.ask("/metrics")[1].splitlines()
        pairs = (line.removeprefix("snugfit_").split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}


def send(port, path, body=None, method=None, headers=None, timeout=300):
    """A connection that carries a request. Closing it is a client that leaves."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def ask(port, path, body=None, **options):
    """The status, the body and the headers."""
    connection = send(port, path, body, **options)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(text) if is_json else text, response.headers
