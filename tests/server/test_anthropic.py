"""Anthropic's own client against the server."""

import anthropic
import jsonschema
import pydantic
import pytest
from running import QUESTION, WEATHER

TOOLS = [{"name": "weather", "description": "The forecast for a city", "input_schema": WEATHER}]


def options(**given):
    extra = {"temperature": 0, **given.pop("extra_body", {})}
    return {"model": "any", "messages": QUESTION, "max_tokens": 99, "extra_body": extra, **given}


def test_a_stream_equals_the_whole_reply_and_reuses_its_prompt(server):
    messages, system = server.anthropic.messages, [{"type": "text", "text": "Answer in one sentence."}]
    whole = messages.create(**options(system=system))
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"
    with messages.stream(**options(system=system)) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        final = stream.get_final_message()
    count = messages.count_tokens(model="any", messages=QUESTION, system=system).input_tokens
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == count
    assert (final.usage.input_tokens, final.usage.cache_read_input_tokens) == (1, count - 1)
    assert (final.stop_reason, final.usage.output_tokens) == ("end_turn", whole.usage.output_tokens)


def test_stop_reasons(server):
    assert server.anthropic.messages.create(**options(max_tokens=2)).stop_reason == "max_tokens"
    stopped = server.anthropic.messages.create(**options(stop_sequences=["zebra", "Paris"]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")


def test_parse(server):
    class Verdict(pydantic.BaseModel):
        is_paris: bool

    assert isinstance(server.anthropic.messages.parse(**options(output_format=Verdict)).parsed_output, Verdict)


def test_a_tool_round_trip(server):
    messages, history = server.anthropic.messages, [{"role": "user", "content": "What is the weather in Paris?"}]
    first = messages.create(**options(messages=history, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}))
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, WEATHER)
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with messages.stream(**options(messages=history, tools=TOOLS, tool_choice=choice)) as stream:
        assert [block.input for block in stream.get_final_message().content] == [call.input]

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "The temperature is 731 degrees."}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = messages.create(**options(messages=history, extra_body={"regex": r"It is \d{3} degrees"}))
    assert second.content[0].text == "It is 731 degrees"


def test_thinking_is_a_block_that_can_be_sent_back(thinker):
    messages = thinker.anthropic.messages
    with messages.stream(**options(max_tokens=4, thinking={"type": "adaptive"})) as stream:
        (block,) = stream.get_final_message().content
    assert block.type == "thinking" and block.thinking

    def count(*blocks):
        reply = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "Paris"}]}
        return messages.count_tokens(model="any", messages=[*QUESTION, reply, *QUESTION]).input_tokens

    assert count(block) > count()


def test_models(server):
    assert [model.id for model in server.anthropic.models.list()] == ["smol"]


@pytest.mark.parametrize(
    "given",
    [
        {"max_tokens": -5},
        {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"container": "a"},
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, given):
    with pytest.raises(anthropic.BadRequestError) as caught:
        server.anthropic.messages.create(**options(**given))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
