"""Tools, reasoning, `/v1/responses` and `/tokenize`, through the official client, on the trained Qwen3."""

import json
from functools import partial

import pytest

pytest.importorskip("fastapi")

import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.chat_cases import ANSWER, ASK, ASK_TWO, HELLO, REPORT, REPORTED, WEATHER, user
from tests.servers import SMALL, serve

pytestmark = pytest.mark.slow

FUNCTION = {"type": "function", **WEATHER["function"]}
TWO_CITIES = ['{"city": "Zürich"}', '{"city": "Rome"}']


@pytest.fixture(scope="module")
def server(trained_qwen3):
    with serve(trained_qwen3, *SMALL, "--dtype", "float32", "--served-model-name", "tiny") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def chat(server):
    return lambda *messages, **fields: server.openai.chat.completions.create(
        model="tiny", messages=list(messages), **fields
    )


@pytest.fixture
def respond(server):
    return partial(server.openai.responses.create, model="tiny")


def test_a_chat_calls_two_tools_and_reads_their_results(chat):
    (choice,) = chat(user(ASK_TWO), tools=[WEATHER]).choices
    said = choice.message
    assert (said.reasoning, said.content, choice.finish_reason) == (
        "Two cities.",
        "I will look.",
        "tool_calls",
    )
    assert [call.function.arguments for call in said.tool_calls] == TWO_CITIES
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in said.tool_calls]
    (last,) = chat(user(ASK_TWO), said, *results, tools=[WEATHER]).choices
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == (
        "Both are sunny.",
        None,
        "stop",
    )


def test_a_streamed_call_opens_with_its_name_and_goes_on_in_pieces(chat):
    fields = {"tools": [WEATHER], "stream": True, "logprobs": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(user(ASK_TWO), **fields)
    choices = [chunk.choices[0] for chunk in chunks]
    deltas = [choice.delta.to_dict() for choice in choices]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Two cities."
    assert "".join(delta.get("content", "") for delta in deltas) == "I will look."
    entries = [entry for delta in deltas for entry in delta.get("tool_calls", ())]
    for index, arguments in enumerate(TWO_CITIES):
        first, *rest = (entry for entry in entries if entry["index"] == index)
        assert first["id"].startswith("chatcmpl-tool-")
        assert (first["type"], first["function"]) == ("function", {"name": "get_weather", "arguments": ""})
        assert all(entry.keys() == {"index", "function"} for entry in rest)
        assert "".join(entry["function"]["arguments"] for entry in rest) == arguments
    assert choices[-1].finish_reason == "tool_calls"
    assert (
        sum(len(each.logprobs.content) for each in choices if each.logprobs) == last.usage.completion_tokens
    )


@pytest.mark.parametrize(
    ("fields", "calls", "reason"),
    [
        ({"tool_choice": "required"}, 1, "tool_calls"),
        ({"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, 1, "stop"),
        ({"tool_choice": "none"}, 0, "stop"),
        ({"max_tokens": 22}, 0, "length"),
    ],
)
def test_how_a_chat_with_tools_finishes(chat, fields, calls, reason):
    (choice,) = chat(user(ASK), tools=[WEATHER], **fields).choices
    assert (len(choice.message.tool_calls or ()), choice.finish_reason) == (calls, reason)
    *_, last = chat(user(ASK), tools=[WEATHER], stream=True, **fields)
    assert last.choices[0].finish_reason == reason


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"think": False}, None),
        ({"enable_thinking": False}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"reasoning_effort": "none"}, None),
        ({"include_reasoning": False}, None),
        ({"reasoning_effort": "low"}, "A greeting."),
    ],
)
def test_each_switch_of_thinking(chat, fields, thought):
    said = chat(user(HELLO), extra_body=fields).choices[0].message.to_dict()
    assert (said.get("reasoning"), said["content"]) == (thought, "Hello there!")


def test_a_final_message_is_continued(chat):
    begun = {"role": "assistant", "reasoning_content": "A greeting.", "content": "Hello"}
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(user(HELLO), begun, extra_body=fields).choices[0].message.content == " there!"


def test_a_response_takes_its_own_output_back_and_ends_in_a_structured_answer(respond):
    first = respond(input=ASK, instructions="Be brief.", tools=[FUNCTION])
    Response.model_validate(first.to_dict())
    thought, call = first.output
    assert (thought.content[0].text, call.name, call.arguments) == (
        "I need the tool.",
        "get_weather",
        '{"city": "Paris"}',
    )
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    asked = {"role": "user", "content": [{"type": "input_text", "text": ASK}]}
    history = [
        asked,
        *first.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"},
    ]
    assert respond(input=history, tools=[FUNCTION]).output_text == ANSWER
    form = {"type": "json_schema", "name": "report", "schema": REPORT}
    assert json.loads(respond(input=history, tools=[FUNCTION], text={"format": form}).output_text) == REPORTED


def test_the_items_of_one_reply_are_one_turn(chat, respond):
    said = chat(user(ASK_TWO), tools=[WEATHER]).choices[0].message
    output = respond(input=ASK_TWO, tools=[FUNCTION]).output
    as_chat = chat(user(ASK_TWO), said, user(HELLO), max_tokens=1).usage.prompt_tokens
    assert (
        respond(input=[user(ASK_TWO), *output, user(HELLO)], max_output_tokens=1).usage.input_tokens
        == as_chat
    )


def test_thousands_of_items_that_make_too_long_a_turn_are_refused(server):
    items = [{"type": "reasoning", "content": "a" * 2**24}, *[{"type": "reasoning", "content": "a"}] * 9000]
    error = server.http.post("/v1/responses", json={"input": items}).json()["error"]
    assert error["param"] == "input" and "characters" in error["message"]


def test_a_streamed_response_builds_its_items_event_by_event(server):
    with server.openai.responses.stream(model="tiny", input=ASK_TWO, tools=[FUNCTION]) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    text = server.http.post(
        "/v1/responses", json={"input": ASK_TWO, "tools": [FUNCTION], "stream": True}
    ).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    written = ["".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) for item in done]
    assert written == ["Two cities.", "I will look.", *TWO_CITIES]


def test_a_response_that_is_cut_short_says_so_and_has_no_half_call(respond):
    fields = {"input": ASK, "tools": [FUNCTION]}
    fields["max_output_tokens"] = respond(**fields).usage.output_tokens - 4
    *events, last = respond(stream=True, **fields)
    assert any(event.type == "response.function_call_arguments.delta" for event in events)
    for cut in (respond(**fields), last.response):
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.type for item in cut.output] == ["reasoning"]


def test_an_effort_of_none_turns_thinking_off(respond):
    assert [item.type for item in respond(input=HELLO, reasoning={"effort": "none"}).output] == ["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].output"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": "a " * 600}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}, "text.format"),
    ],
)
def test_what_a_response_cannot_honour_is_named_before_the_stream(respond, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        respond(input=HELLO, stream=True, extra_body=fields)
    assert raised.value.param == param


def test_tokenize_counts_as_the_other_routes_do_and_detokenize_undoes_it(server, chat):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    asked = post("/tokenize", messages=[user(ASK)], tools=[WEATHER], return_token_strs=True)
    assert asked["count"] == len(asked["tokens"]) == chat(user(ASK), tools=[WEATHER]).usage.prompt_tokens
    prompt = post("/detokenize", tokens=asked["tokens"])["prompt"]
    assert prompt == "".join(asked["token_strs"]) and prompt.endswith("<|im_start|>assistant\n")
    assert post("/tokenize", prompt=prompt) == asked | {"token_strs": None, "max_model_len": 512}
    assert (
        post("/tokenize", messages=[user(ASK)], tools=[WEATHER], add_generation_prompt=False)["count"]
        < asked["count"]
    )
    assert post("/tokenize", prompt="a " * 600)["count"] > 512
    assert post("/tokenize", prompt="")["tokens"] == [] and post("/detokenize", tokens=[])["prompt"] == ""
    assert post("/detokenize", tokens=[512])["error"]["param"] == "tokens"
    assert post("/tokenize")["error"]["param"] == "prompt"
