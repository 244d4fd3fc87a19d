"""The official client against a real server over real SmolLM2."""

import json
import re
from typing import Literal

import pytest

pytest.importorskip("fastapi")

import openai
import pydantic

from tests.servers import serve
from tests.text_cases import smollm_folder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What openai says of /v1/completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    flags = ("--max-batch", 2, "--max-context", 96, "--prefill-chunk", 64, "--dtype", "float32")
    with serve(smollm_folder(), *flags, "--served-model-name", "smol") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def chat(server):
    def create(messages=QUESTION, **fields):
        fields = {"temperature": 0, "max_completion_tokens": 12} | fields
        return server.openai.chat.completions.create(model="smol", messages=messages, **fields)

    return create


@pytest.fixture(scope="module")
def complete(server):
    return lambda prompt, **fields: server.openai.completions.create(
        model="smol", prompt=prompt, **{"temperature": 0, "max_tokens": 3} | fields
    )


@pytest.fixture(scope="module")
def whole(chat):
    return chat(logprobs=True, top_logprobs=2)


def test_a_reply_has_usage_and_logprobs(whole):
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    tokens = choice.logprobs.content
    assert (
        whole.usage.completion_tokens == len(tokens) == whole.usage.total_tokens - whole.usage.prompt_tokens
    )
    assert b"".join(bytes(token.bytes) for token in tokens[:-1]).decode() == choice.message.content
    for token in tokens:
        best, second = token.top_logprobs
        assert (best.token, best.logprob) == (token.token, token.logprob)
        assert second.logprob < best.logprob <= 0


def test_a_stream_adds_up_to_the_whole_reply(chat, whole):
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, logprobs=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    streamed = [token.logprob for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert streamed == pytest.approx([token.logprob for token in whole.choices[0].logprobs.content], abs=1e-3)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_stop_strings_and_the_token_limit_end_a_reply(chat):
    (stopped,), (cut,) = chat(stop=[" of Fr"]).choices, chat(max_tokens=2).choices
    assert (stopped.message.content, stopped.finish_reason) == ("The capital", "stop")
    assert (cut.message.content, cut.finish_reason) == ("The capital", "length")


def test_messages_are_taken_in_every_form_that_clients_send(chat, whole):
    answer = whole.choices[0].message
    plain = [{"role": "system", "content": "Be\nbrief."}, {"role": "assistant", "content": answer.content}]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    dressed = [{"role": "developer", "content": parts, "name": "me"}, answer.model_dump()]
    neutral = {"tools": [], "logit_bias": {}, "presence_penalty": 0, "store": False, "user": "u", "n": None}
    first, second = (
        chat([*messages, *QUESTION], max_completion_tokens=1, logprobs=True, **fields)
        for messages, fields in ((plain, {}), (dressed, neutral))
    )
    assert first.usage == second.usage
    logprobs = [reply.choices[0].logprobs.content[0].logprob for reply in (first, second)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_each_of_n_choices_has_its_own_seed(chat, whole):
    fields = {"temperature": 5, "max_completion_tokens": 3}
    pair = chat(n=2, seed=7, **fields)
    assert [choice.index for choice in pair.choices] == [0, 1]
    assert pair.choices[0].message != pair.choices[1].message == chat(seed=8, **fields).choices[0].message
    assert (pair.usage.prompt_tokens, pair.usage.completion_tokens) == (whole.usage.prompt_tokens, 6)


def test_the_clients_stream_helper_follows_several_choices(server):
    fields = {"model": "smol", "messages": QUESTION, "n": 4, "temperature": 0, "max_tokens": 2}
    with server.openai.chat.completions.stream(**fields) as stream:
        choices = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        written = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert [(each.index, each.delta.role) for each in choices[:4]] == [(i, "assistant") for i in range(4)]
    assert written == ["The capital"] * 4


def test_structured_output(server, chat):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    reply = server.openai.chat.completions.parse(
        model="smol", messages=QUESTION, response_format=Answer, temperature=0
    )
    assert reply.choices[0].message.parsed == Answer(city="Paris")
    start = chat(response_format={"type": "json_object"}, max_completion_tokens=2)
    assert start.choices[0].message.content.lstrip().startswith("{")
    assert re.fullmatch(r"\d{2}", chat(extra_body={"regex": r"\d{2}"}).choices[0].message.content)


def test_echo_scores_the_prompt_as_generation_scored_it(complete):
    prompt = "Café 🙂: one, two,"
    (written,) = complete(prompt, logprobs=1).choices
    scored = complete(prompt + written.text, logprobs=1, echo=True, max_tokens=0)
    (choice,) = scored.choices
    table = choice.logprobs
    assert (choice.text, scored.usage.completion_tokens) == (prompt + written.text, 0)
    assert len(table.tokens) == scored.usage.prompt_tokens
    assert table.token_logprobs[0] is table.top_logprobs[0] is None
    assert table.token_logprobs[-3:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-3)
    for token, offset in zip(table.tokens, table.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_prompts_may_be_ids_or_lists_and_may_stream(complete):
    first, second = complete(["One, two,", "a b c"], extra_body={"prompt_logprobs": 0}).choices
    assert first.text.startswith(" three")
    assert first.prompt_logprobs[0] is None
    ids = [int(id) for entry in first.prompt_logprobs[1:] for id in entry]
    assert complete(ids, echo=True, max_tokens=0).choices[0].text == ", two,"
    texts = ["", ""]
    for chunk in complete(["One, two,", "a b c"], stream=True, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["One, two," + first.text, "a b c" + second.text]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"modalities": ["image"]}, "modalities"),
        ({"store": True}, "store"),
        ({"min_p": 0.1}, "min_p"),
        ({"think": True}, "think"),
        ({"enable_thinking": False}, "enable_thinking"),
        ({"reasoning_effort": "none"}, "reasoning_effort"),
        ({"system": "Be brief."}, "system"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}},
            "response_format",
        ),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls"),
    ],
)
def test_what_cannot_be_honoured_is_named(chat, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(stream=True, extra_body=fields)
    assert raised.value.param == param


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": "word " * 200}]},
        {"messages": [{"role": "user", "content": "\ud800"}]},
        {"stop": "\ud800"},
        {"regex": "("},
        {"regex": "\ud800"},
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"const": "\ud800"}},
        {"json_schema": {"minimum": float("nan")}},
        {"json_schema": {"description": "x" * 4_000_000}},
    ],
    ids=lambda fields: ascii(fields)[:50],
)
def test_what_the_library_refuses_is_a_400_before_the_stream(server, fields):
    body = json.dumps({"messages": QUESTION, "stream": True, "max_tokens": 1} | fields)
    response = server.http.post(
        "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 400, response.text
    assert [response.json()["error"]["param"]] == list(fields), response.text
