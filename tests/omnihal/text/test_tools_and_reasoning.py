"""A tiny Qwen3, trained here, thinks and calls tools through the Python API."""

import json

import pytest

import omnihal
from omnihal import ToolCall
from omnihal.cli import run
from tests.chat_cases import ANSWER, ASK, ASK_TWO, HELLO, REPORT, REPORTED, WEATHER, user
from tests.speech_cases import CUSTOM_VOICE

pytestmark = pytest.mark.slow

PARIS = ToolCall("", "get_weather", '{"city": "Paris"}')


@pytest.fixture(scope="module")
def model(trained_qwen3):
    with omnihal.load(trained_qwen3, device="cpu", dtype="float32", max_batch=2) as model:
        yield model


def test_the_thought_comes_apart_from_the_answer_or_is_turned_off(model):
    thought, plain = model.generate(HELLO), model.generate(HELLO, think=False)
    assert (thought.reasoning, thought.text, thought.tool_calls) == ("A greeting.", "Hello there!", None)
    assert model.detokenize(thought.token_ids[: thought.reasoning_tokens]) == "<think>\nA greeting.\n</think>"
    assert (plain.reasoning, plain.text) == (None, "Hello there!")


def test_token_ids_are_the_prompt_as_the_model_reads_it_and_their_reply_is_left_whole(model):
    reply = model.generate(model.tokenize(HELLO))
    assert (reply.text, reply.reasoning) == ("<think>\nA greeting.\n</think>\n\nHello there!", None)
    assert len(model.tokenize("a " * 600)) > model.max_context


def test_a_round_trip_with_a_tool_and_a_structured_answer(model):
    first = model.generate(ASK, tools=[WEATHER], json_schema=REPORT)
    assert (first.reasoning, first.text, first.tool_calls) == ("I need the tool.", "", [PARIS])
    said = {
        "role": "assistant",
        "content": first.text,
        "reasoning": first.reasoning,
        "tool_calls": first.tool_calls,
    }
    chat = [user(ASK), said, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "sunny"}]
    assert model.generate(chat, tools=[WEATHER]).text == ANSWER
    last = model.generate(chat, tools=[WEATHER], json_schema=REPORT)
    assert (last.reasoning, json.loads(last.text), last.tool_calls) == ("Now I know.", REPORTED, [])


@pytest.mark.parametrize("max_tokens", [None, 4, 22])
def test_a_streams_chunks_join_into_the_whole_reply(model, max_tokens):
    options = {"tools": [WEATHER], "max_tokens": max_tokens, "logprobs": 0}
    whole, chunks = model.generate(ASK_TWO, **options), list(model.stream_text(ASK_TWO, **options))
    assert "".join(chunk.reasoning for chunk in chunks) == whole.reasoning
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [call for chunk in chunks for call in chunk.tool_calls] == whole.tool_calls
    cities = [json.loads(call.arguments)["city"] for call in whole.tool_calls]
    assert (cities, whole.finish_reason) == (([], "length") if max_tokens else (["Zürich", "Rome"], "stop"))
    assert len(whole.logprobs) == len(whole.token_ids)


def test_tool_choice_overrules_the_model(model):
    clock = {"name": "get_time"}
    assert model.generate(HELLO, tools=[WEATHER]).tool_calls == []
    assert model.generate(HELLO, tools=[clock], tool_choice="required", parallel_tool_calls=False).tool_calls
    named = model.generate(ASK, tools=[WEATHER, clock], tool_choice="get_time")
    assert named.tool_calls == [ToolCall("", "get_time", "{}")]
    eager = {call_token(model): 100}
    refused = model.generate(ASK, tools=[WEATHER], tool_choice="none", logit_bias=eager)
    assert (refused.text, refused.tool_calls) == ("I cannot tell.", [])


def call_token(model):
    return next(id for id in range(512) if model.detokenize([id]) == "<tool_call>")


def test_a_final_message_is_continued(model):
    begun = {"role": "assistant", "reasoning": "A greeting.", "content": "Hello"}
    assert model.generate([user(HELLO), begun], continue_final_message=True).text == " there!"


def test_speech_from_a_stream_says_only_the_answer(model):
    options = {"max_frames": 12, "seed": 0}
    with omnihal.load(CUSTOM_VOICE, device="cpu", dtype="float32", max_batch=1) as speaker:
        piped = speaker.speak(model.stream_text(HELLO), **options)
        assert (piped.codes == speaker.speak(iter(["Hello there!"]), **options).codes).all()


@pytest.mark.parametrize(("flags", "thought"), [([], "A greeting.\n"), (["--no-think"], "")])
def test_the_command_writes_only_the_answer_to_standard_output(trained_qwen3, capsys, flags, thought):
    assert not run(["generate", str(trained_qwen3), HELLO, "--device", "cpu", *flags])
    assert capsys.readouterr() == ("Hello there!\n", thought)
