"""Who is let in, what is refused, and what happens when clients or the server leave."""

import json
import random
import signal
import subprocess

import anthropic
import openai
import pytest
from running import ENDLESS, QUESTION, SNUGFIT, WEATHER, Server, wait_until

CHAT = "/v1/chat/completions"
KEY = {"Authorization": "Bearer secret"}
POSTS = [CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/messages", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def guarded():
    access = ["--api-key", "secret", "--allow-origin", "http://app.test", "--allow-host", "proxy.test"]
    with Server("--parallel", "1", "--queue", "1", "--max-body", "4KiB", *access, key="secret") as running:
        yield running


def test_foreign_origins_and_hosts_are_refused(server):
    own = f"127.0.0.1:{server.port}"
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        status, _, answer = server.ask(CHAT, ENDLESS, headers=headers)
        assert status == 403 and "access-control-allow-origin" not in answer
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:80"):
        assert server.ask("/", headers={"Host": host, "Origin": f"http://{host}"})[0] == 403
    for headers in ({"Origin": f"http://{own}"}, {"Host": "localhost:80"}, {"Host": "[::1]:80"}):
        assert server.ask("/health", headers=headers)[:2] == (200, {"status": "ok"})


def test_allowed_origins_and_hosts_are_let_in(guarded):
    origin = {"Origin": "http://app.test", "Access-Control-Request-Headers": "authorization"}
    status, _, headers = guarded.ask(CHAT, method="OPTIONS", headers=origin)
    assert (status, headers["access-control-allow-headers"]) == (204, "authorization")
    status, _, headers = guarded.ask("/v1/models", headers={**origin, **KEY, "Host": "proxy.test"})
    assert (status, headers["access-control-allow-origin"]) == (200, "http://app.test")


def test_the_key_guards_all_but_the_page_and_the_probe(guarded):
    for path in POSTS:
        assert guarded.ask(path, {})[0] == 401
    assert [guarded.ask(path)[0] for path in ("/", "/health", "/metrics", "/v1/models")] == [200, 200, 401, 401]
    for wrong in ("secre", "secrets", "Secret"):
        with pytest.raises(openai.AuthenticationError):
            guarded.openai.with_options(api_key=wrong).models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.with_options(api_key="wrong").models.list()
    assert guarded.openai.models.list().data and guarded.anthropic.models.list().data


def test_a_server_that_cannot_be_safe_or_cannot_listen_does_not_start(server):
    def refusal(*options):
        ran = subprocess.run([SNUGFIT, "serve", "./missing.gguf", *options], capture_output=True, text=True, env={})
        assert ran.returncode == 1
        return ran.stderr

    assert "--no-api-key" in refusal("--host", "0.0.0.0")
    assert "empty" in refusal("--api-key", "")
    assert "--port" in refusal("--port", str(server.port))


def test_a_large_body_is_refused_before_it_is_read(server, guarded):
    # Only the headers are sent.
    status, body, _ = server.ask("/v1/messages", b"", headers={"Content-Length": str(50 << 20)})
    assert (status, body["error"]["type"]) == (413, "request_too_large")
    chunk = b"2000\r\n" + b" " * 0x2000 + b"\r\n"
    assert guarded.ask(CHAT, chunk, headers={**KEY, "Transfer-Encoding": "chunked"})[0] == 413


def test_malformed_requests_get_each_api_s_own_error(server):
    for path in POSTS:
        for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b"{}", b'{"model": 1}'):
            status, answer, _ = server.ask(path, body)
            assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), (path, body[:9])
            assert ("type" in answer) == (path == "/v1/messages")
    assert (server.ask("/v1/nothing")[0], server.ask(CHAT)[0]) == (404, 405)
    assert "error" in server.ask(CHAT)[1]


def test_a_wrong_value_anywhere_is_never_the_server_s_failure(server):
    function = {"name": "f", "parameters": WEATHER}
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "b"}]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
    common = {"seed": 1, "top_k": 1, "logit_bias": {"5": 1}, "presence_penalty": 1, "stream": False}
    bodies = {
        CHAT: {"messages": history, "tools": [{"function": function}], "tool_choice": "required", "n": 1, **common},
        "/v1/completions": {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "stop": ["a"], "regex": "a", **common},
        "/v1/messages": {"messages": [use, *QUESTION], "system": "a", "tools": [{"name": "f", "input_schema": {}}]},
        "/v1/responses": {"input": QUESTION, "text": {"format": {"type": "json_schema", "schema": WEATHER}}},
    }
    odd, chance = [None, True, -1, 2**64, 1e300, "", "<|im_end|>", [], [[]], [None], {}, {"type": 1}], random.Random(1)

    def spoil(value):
        if not isinstance(value, dict | list) or not value or chance.random() < 0.2:
            return chance.choice(odd)
        copy, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = spoil(value[key])
        return copy

    statuses = set()
    for path, body in list(bodies.items()) * 100:
        limit = {"max_output_tokens" if "responses" in path else "max_tokens": 0}
        name = chance.choice(list(body))
        status, answer, _ = server.ask(path, sent := {**body, name: spoil(body[name]), **limit})
        assert status in (200, 400), (sent, answer)
        statuses.add(status)
    assert statuses == {200, 400} and "panicked" not in server.log.read_text()


def test_a_full_queue_is_a_429_and_clients_that_leave_free_it(guarded):
    def figure(name):
        text = guarded.ask("/metrics", headers=KEY)[1]
        return next(float(line.split()[1]) for line in text.splitlines() if line.startswith(f"snugfit_{name} "))

    for stream in (False, True):
        before = figure("replies_cancelled_total")
        running = guarded.send(CHAT, {**ENDLESS, "stream": stream}, headers=KEY)
        wait_until(lambda: figure("requests_running") == 1)
        waiting = guarded.send(CHAT, {**ENDLESS, "stream": stream}, headers=KEY)
        wait_until(lambda: figure("requests_waiting") == 1)
        with pytest.raises(openai.RateLimitError) as caught:
            guarded.openai.chat.completions.create(model="any", messages=QUESTION)
        assert caught.value.response.headers["retry-after"] == "1" and guarded.ask("/health")[0] == 200
        with pytest.raises(anthropic.RateLimitError):
            guarded.anthropic.messages.create(model="any", messages=QUESTION, max_tokens=1)

        waiting.close()
        wait_until(lambda: figure("requests_waiting") == 0)
        assert figure("requests_running") == 1
        running.close()
        wait_until(lambda: (figure("requests_running"), figure("pages_held"), figure("queue_free")) == (0, 0, 2))
        wait_until(lambda: figure("replies_cancelled_total") == before + 2)  # noqa: B023


def test_a_client_that_leaves_during_its_prompt_gets_no_token():
    with Server("-b", "8", "--quantize", "q8_0") as server:
        connection = server.send("/v1/completions", {"prompt": "word " * 8000})
        wait_until(lambda: server.metrics()["requests_running"] == 1)
        connection.close()
        wait_until(lambda: server.metrics()["replies_cancelled_total"] == 1)
        assert (server.metrics()["first_token_seconds_count"], server.metrics()["pages_held"]) == (0, 0)


def test_sigterm_lets_replies_finish_and_the_log_holds_no_text():
    with Server("--quantize", "q8_0", "--drain", "300") as server:
        assert server.ask(CHAT, {"messages": [{"role": "France", "content": "France"}]})[0] == 400
        connection = server.send(CHAT, {**ENDLESS, "max_tokens": 150, "temperature": 0})
        wait_until(lambda: server.metrics()["requests_running"] == 1)
        server.process.send_signal(signal.SIGTERM)
        reply = json.load(connection.getresponse())
        assert reply["usage"]["completion_tokens"] == 150 and "France" in reply["choices"][0]["message"]["content"]
        assert server.process.wait() == 0
        assert "150 tokens" in server.log.read_text() and "France" not in server.log.read_text()


def test_draining_has_an_end():
    with Server("--drain", "0") as server:
        connection = server.send(CHAT, {**ENDLESS, "stream": True})
        assert connection.getresponse().status == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


def test_costly_patterns_are_refused(server):
    doubling = "".join(f"T{at}: T{at + 1} T{at + 1}\n" for at in range(16))
    constraints = [{"regex": "a" * 70_000}, {"grammar": f'start: T0 "b"\n{doubling}T16: "a"?'}]
    constraints.append({"grammar": "start: T\nT: " + '"a"? ' * 100_000})
    for pattern in ("a?" * 100_000 + "b", "a?" * 1001, "(a|)" * 1001):
        schema = {"type": "string", "pattern": pattern}
        constraints += [{"regex": pattern}, {"json_schema": {"items": schema}}, {"grammar": f"start: /{pattern}/"}]
        constraints.append({"grammar": f"start: %json {json.dumps(schema)}"})
    for constraint in constraints:
        status, answer, _ = server.ask("/v1/completions", {"prompt": "a", "max_tokens": 2, **constraint})
        assert status == 400 and "a pattern " in answer["error"]["message"], answer
    # Within the bounds, the compiler's fuel decides.
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 2, "regex": "a?" * 1000 + "b"})[0] in (200, 400)
    grammar = 'start: WORD SEP+ // a "comment\nWORD: "WORD" | /x\\/?/\nSEP: "/" # (\n'
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 2, "grammar": grammar})[0] == 200
