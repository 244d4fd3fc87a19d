"""The official client against a real server over real SmolLM2."""

import json
import re
from functools import partial
from typing import Literal

import pytest

pytest.importorskip("fastapi")

import openai
import pydantic

from tests.servers import serve, wait_until
from tests.text_cases import smollm_folder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What openai says of /v1/completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    flags = ("--max-batch", 2, "--max-context", 128, "--prefill-chunk", 64, "--dtype", "float32")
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


def counts(reply):
    return reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens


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
    assert (last.choices, counts(last)) == ([], counts(whole))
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
    assert counts(first) == counts(second)
    logprobs = [reply.choices[0].logprobs.content[0].logprob for reply in (first, second)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_each_of_n_choices_has_its_own_seed(chat, whole):
    fields = {"temperature": 5, "max_completion_tokens": 3}
    pair = chat(n=2, seed=7, **fields)
    assert [choice.index for choice in pair.choices] == [0, 1]
    assert pair.choices[0].message != pair.choices[1].message == chat(seed=8, **fields).choices[0].message
    assert (pair.usage.prompt_tokens, pair.usage.completion_tokens) == (whole.usage.prompt_tokens, 6)


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.9}])
def test_several_choices_are_sampled_unless_the_temperature_is_zero(server, fields):
    asked = {"prompt": "My friend", "n": 3, "seed": 0, "max_tokens": 3} | fields
    choices = server.http.post("/v1/completions", json=asked).json()["choices"]
    assert len({choice["text"] for choice in choices}) == 3


def test_a_seed_of_minus_one_is_random(complete):
    first, second = (complete("a", temperature=100, seed=-1).choices[0].text for _ in range(2))
    assert first != second


def test_n_predict_limits_a_reply_and_replaces_the_default_limit(server, chat):
    assert chat(extra_body={"n_predict": 2}).usage.completion_tokens == 2
    for n_predict, tokens in ((2, 2), (-1, 18)):
        asked = {"prompt": [7] * 110, "n_predict": n_predict, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=asked).json()["usage"]["completion_tokens"] == tokens


def test_a_prompt_that_the_client_templated_is_read_with_its_special_tokens(chat, complete):
    question = QUESTION[0]["content"]
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    reply = complete(prompt, max_tokens=7)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("The capital of France is Paris.", 16)
    plain, typed = (
        chat([{"role": "user", "content": question + end}], max_tokens=1).usage.prompt_tokens
        for end in ("", "<|im_end|>")
    )
    assert typed > plain + 1


def test_offsets_skip_a_special_token_that_the_text_leaves_out(complete):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = (f"system\n{system}", f"user\n{QUESTION[0]['content']}")
    prompt = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    (choice,) = complete(prompt, logprobs=0, max_tokens=9, extra_body={"ignore_eos": True}).choices
    end = len("The capital of France is Paris.")
    assert (choice.logprobs.tokens[7], choice.logprobs.text_offset[7:]) == ("<|im_end|>", [end, end])


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_only_requests_that_name_the_same_caller_share_cached_pages(server, chat, complete, field):
    def cached(call, name):
        before = server.metrics()["omnihal_cached_tokens_total"]
        tokens = call(max_tokens=1, extra_body={field: name}).usage.prompt_tokens_details.cached_tokens
        assert tokens == server.metrics()["omnihal_cached_tokens_total"] - before
        return tokens > 0

    for call in (chat, partial(complete, [7] * 18)):
        assert [cached(call, name) for name in ("ann", "bob", "ann")] == [False, False, True]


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


ODD_CHOICES = ["a.b (c) | [d]\\ / #é\n$", "zz^*?+{1}"]
NUMBER = {"type": "integer", "minimum": 71, "maximum": 71}


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"guided_json": NUMBER, "structured_outputs": {"json": NUMBER, "grammar": None}}, ["71"]),
        ({"structured_outputs": {"json": json.dumps(NUMBER), "disable_any_whitespace": True}}, ["71"]),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, ["{", '{"', "{}"]),
        ({"structured_outputs": {"regex": "x7"}, "guided_choice": []}, ["x7"]),
        ({"guided_regex": "x7,y", "stop": ","}, ["x7"]),
        ({"guided_choice": ODD_CHOICES[:1]}, ODD_CHOICES),
        ({"structured_outputs": {"choice": ["Rome", ODD_CHOICES[1], "Paris"]}}, ["Paris"]),
        ({"guided_grammar": '\ufeffroot ::= "x" digit\r\ndigit ::= [7]'}, ["x7"]),
        ({"structured_outputs": {"grammar": 'start: "x" DIGIT\nDIGIT: /7/'}}, ["x7"]),
        ({"structured_outputs": {"json": NUMBER, "whitespace_pattern": r"[\n\t ]*"}}, ["71"]),
    ],
)
def test_vllms_names_for_constraints(chat, fields, allowed):
    assert chat(max_completion_tokens=30, extra_body=fields).choices[0].message.content in allowed


def test_a_bias_a_penalty_and_a_stop_id_change_a_reply(server, complete):
    def text(**fields):
        return complete("One, two,", extra_body=fields).choices[0].text

    (plain,) = complete("One, two,", extra_body={"return_token_ids": True}).choices
    three, after, _ = plain.token_ids
    assert plain.text.startswith(" three") and len(plain.prompt_token_ids) == 4
    assert not text(logit_bias={three: -1000}).startswith(" three")
    assert text(stop_token_ids=[after], ignore_eos=True) == " three"
    for penalty in ("presence_penalty", "frequency_penalty"):
        nudged = {"logit_bias": {100: 100, 101: 100}, "return_token_ids": True, "max_tokens": 6}
        ids = [complete("a", extra_body=nudged | {penalty: x}).choices[0].token_ids for x in (-2, 2)]
        assert [len(set(each)) for each in ids] == [1, 2]


def test_special_tokens_are_shown_if_asked(complete):
    fields = {"logit_bias": {1: 100}, "logprobs": 0, "max_tokens": 2}
    hidden, shown = (
        complete("a", extra_body={"skip_special_tokens": skip}, **fields).choices[0] for skip in (True, False)
    )
    assert (hidden.text, shown.text) == ("", "<|im_start|>" * 2)
    assert shown.logprobs.text_offset == [0, len("<|im_start|>")]


def test_a_chat_gives_its_token_ids_and_its_prompts_logprobs(chat, complete):
    reply = chat(extra_body={"return_token_ids": True, "prompt_logprobs": 1})
    prompt, ids = reply.prompt_token_ids, reply.choices[0].token_ids
    assert (len(prompt), len(ids)) == counts(reply)[:2]
    (twin,) = complete(
        prompt, max_tokens=12, extra_body={"return_token_ids": True, "prompt_logprobs": 1}
    ).choices
    assert (twin.token_ids, twin.prompt_logprobs) == (ids, reply.prompt_logprobs)
    first, *rest = chat(stream=True, n=2, extra_body={"return_token_ids": True})
    choices = [chunk.choices[0] for chunk in rest if chunk.choices[0].index == 1]
    assert first.prompt_token_ids == prompt
    assert [id for choice in choices for id in getattr(choice, "token_ids", ())] == ids


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_and_the_gaps_between_them_are_counted(server, stream):
    server.wait_idle()
    before = server.metrics()
    asked = {"prompt": [7] * 5, "max_tokens": 4, "ignore_eos": True, "n": 2, "stream": stream}
    server.http.post("/v1/completions", json=asked).raise_for_status()
    grown = {name.removeprefix("omnihal_"): now - before[name] for name, now in server.metrics().items()}
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"]) == (10, 8)
    assert grown["inter_token_seconds_count"] == grown['inter_token_seconds_bucket{le="10.0"}'] == 6
    assert grown["inter_token_seconds_sum"] > 0


def test_the_access_log_has_each_requests_id_and_none_of_its_text(server):
    asked = {"prompt": "secret", "max_tokens": 1, "user": "secret"}
    calls = {
        "POST /v1/completions 200": ("POST", "/v1/completions?secret", asked | {"stream": True}),
        "POST /v1/completions 400": ("POST", "/v1/completions", asked | {"regex": "(secret"}),
        "GET /v1/models/{model:path} 404": ("GET", "/v1/models/secret", None),
        "- - 404": ("GET", "/secret", None),
        "- - 405": ("secret", "/v1/models", None),
    }
    server.http.get("/ready")
    for line, (method, path, body) in calls.items():
        id = server.http.request(method, path, json=body).headers["x-request-id"]
        pattern = rf"^\d{{4}}-\S+Z {id} 127.0.0.1 {re.escape(line)} \d+\.\d{{3}}s$"
        wait_until(lambda pattern=pattern: re.search(pattern, server.log(), re.MULTILINE), 10)
    assert "secret" not in server.log().lower() and "/ready" not in server.log()


def test_a_model_that_knows_no_tools_calls_one_when_it_must(chat):
    city = {"properties": {"country": {"enum": ["France", "Italy"]}}, "required": ["country"]}
    tools = [{"type": "function", "function": {"name": "capital", "parameters": city}}]
    asked = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "France?"}]
    (choice,) = chat(asked, tools=tools, tool_choice="required", max_completion_tokens=30).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("capital", '{"country": "France"}')
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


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
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"logit_bias": {"the": 5}}, "logit_bias"),
        ({"logit_bias": {"1": "5"}}, "logit_bias"),
        ({"logit_bias": {"99999": 5}}, "logit_bias"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ({"structured_outputs": {"json": {"type": "a"}}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"whitespace_pattern": " +"}}, "structured_outputs.whitespace_pattern"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"modalities": ["image"]}, "modalities"),
        ({"store": True}, "store"),
        ({"min_p": 2}, "min_p"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"n_predict": 0}, "n_predict"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"messages": [{"role": "assistant", "content": "It", "prefix": True}]}, "messages[0].prefix"),
        ({"think": True}, "think"),
        ({"system": "Be brief."}, "system"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}},
            "response_format",
        ),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]},
            "messages[0].tool_calls[0].function",
        ),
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
        {"regex": "("},
        {"json_schema": {"type": "nothing"}},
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


def test_a_lone_surrogate_is_a_400(server):
    body = json.dumps({"messages": [{"role": "user", "content": "\ud800"}], "stream": True})
    headers = {"Content-Type": "application/json"}
    assert server.http.post("/v1/chat/completions", content=body, headers=headers).status_code == 400
