"""Clients share the slots and the cache, and none shuts out another."""

import json
from contextlib import closing

import pytest
from running import ENDLESS, QUESTION, Server, wait_until

CHAT = "/v1/chat/completions"
SHORT = {"messages": QUESTION, "max_tokens": 1}


@pytest.fixture(scope="module")
def roomy():
    with Server("-c", "8192", "--parallel", "2", "--quantize", "q8_0") as running:
        yield running


def usage(server, text, **options):
    reply = server.ask(CHAT, {**ENDLESS, "messages": [{"role": "user", "content": text}], "max_tokens": 1, **options})
    return reply[1]["usage"]["prompt_tokens"], reply[1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_greeting_leaves_a_long_chat_in_the_cache(roomy):
    long = "one two three " * 40
    usage(roomy, long)
    for number in range(4):
        roomy.ask("/v1/completions", {"prompt": [100 + number] * 3, "max_tokens": 1})
    usage(roomy, "Hi")
    prompt, cached = usage(roomy, long)
    assert cached == prompt - 1


def test_a_long_reply_is_regenerated_from_the_cache(roomy):
    usage(roomy, "Tell a story.", max_tokens=50)
    prompt, cached = usage(roomy, "Tell a story.")
    assert cached == prompt - 1 < 49


def test_a_request_gets_a_turn_among_many_choices(roomy):
    before = roomy.metrics()["replies_total"]
    with closing(roomy.send(CHAT, {**ENDLESS, "n": 128, "max_tokens": 8})):
        wait_until(lambda: roomy.metrics()["requests_waiting"] > 64)
        assert roomy.ask(CHAT, SHORT)[0] == 200
        assert roomy.metrics()["replies_total"] < before + 100
    wait_until(lambda: roomy.metrics()["requests_waiting"] + roomy.metrics()["requests_running"] == 0)
    assert len(roomy.ask(CHAT, {**SHORT, "n": 5})[1]["choices"]) == 5


def test_replies_pass_a_waiting_embedding_but_not_for_ever(roomy):
    def wait_for(**figures):
        wait_until(lambda: figures.items() <= roomy.metrics().items())

    wait_for(requests_running=0, queue_free=66)
    first = roomy.send(CHAT, ENDLESS)
    wait_for(requests_running=1)
    embedding = roomy.send("/v1/embeddings", {"input": "a cat"})
    wait_for(queue_free=64)
    assert roomy.ask(CHAT, SHORT)[0] == 200 and roomy.metrics()["requests_running"] == 1
    second = roomy.send(CHAT, ENDLESS)
    wait_for(requests_running=2)
    first.close()
    wait_for(requests_running=1)
    # A slot is free, but now it is the embedding's turn.
    third = roomy.send(CHAT, ENDLESS)
    wait_for(requests_running=1, requests_waiting=1)
    second.close()
    assert json.load(embedding.getresponse())["data"]
    wait_for(requests_running=1, requests_waiting=0)
    third.close()
