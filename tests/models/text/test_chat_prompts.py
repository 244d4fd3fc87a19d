"""Tools, results, thoughts and the template's variables, on their way into a prompt."""

import json

import pytest

from omnihal import InvalidRequest, ToolCall
from omnihal.models.families import open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.chat_cases import ASK, NO_TOOLS, SPECIAL, TAGS, WEATHER, save_chat_files, user

CLOCK = {"name": "get_time"}


def call(id, city):
    return {"id": id, "type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def asking(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **more}


@pytest.fixture
def prompt(chat_processor):
    def prompt(kind, messages, **options):
        model = chat_processor(kind)
        return model.detokenize(model.tokenize(messages, options, 4096))

    return prompt


HISTORY = [user(ASK), asking(call("a", "Zürich"), reasoning_content="Hm."), result("a", "rain")]
BEGUN = [user(ASK), {"role": "assistant", "content": "It is "}]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "llama"])
@pytest.mark.parametrize(
    ("messages", "ours", "theirs"),
    [
        (HISTORY, {"tools": [WEATHER]}, {"tools": [WEATHER]}),
        (HISTORY, {"tools": [WEATHER["function"]]}, {"tools": [WEATHER]}),
        (HISTORY, {"tools": [WEATHER], "tool_choice": "none"}, {}),
        ([user(ASK)], {"think": False}, {"enable_thinking": False}),
        ([user(ASK)], {"template_options": {"enable_thinking": False}}, {"enable_thinking": False}),
        (BEGUN, {"continue_final_message": True}, {"continue_final_message": True}),
    ],
)
def test_a_prompt_has_the_ids_that_transformers_gives(
    chat_folder, chat_processor, kind, messages, ours, theirs
):
    from transformers import PreTrainedTokenizerFast

    theirs = {"add_generation_prompt": messages is not BEGUN, "return_dict": False} | theirs
    expected = PreTrainedTokenizerFast.from_pretrained(chat_folder(kind)).apply_chat_template(
        messages, **theirs
    )
    assert chat_processor(kind).tokenize(messages, ours, 4096) == expected


def test_a_call_in_a_history_may_have_any_of_its_forms(prompt):
    text = '{"city":"Z\\u00fcrich"}'
    forms = [
        ToolCall("a", "get_weather", text),
        {"id": "a", "function": {"name": "get_weather", "arguments": text}},
    ]
    for form in forms:
        messages = [user(ASK), asking(form, content=None, reasoning="Hm."), result("a", "rain")]
        assert prompt("qwen3", messages) == prompt("qwen3", HISTORY)


def test_a_call_that_was_cut_short_goes_back_with_no_arguments(prompt):
    assert '"f", "arguments": {}}' in prompt("qwen3", [user(ASK), asking(ToolCall("a", "f", '{"ci'))])


@pytest.mark.parametrize(
    ("kind", "order"),
    [
        ("qwen3", ["Oslo", "Rome", "snow", "heat"]),
        ("llama", ["Oslo", "snow", "Rome", "heat"]),
        ("no tools", ["Oslo", "snow", "Rome", "heat"]),
    ],
)
def test_results_follow_the_order_of_their_calls(prompt, kind, order):
    calls = asking(call("a", "Oslo"), call("b", "Rome"))
    text = prompt(kind, [user(ASK), calls, result("b", "heat"), result("a", "snow")], tools=[WEATHER])
    assert sorted(order, key=text.index) == order
    assert text.count("Oslo") == text.count("Rome") == 1


def test_a_template_that_has_no_tools_gets_them_as_text(prompt):
    text = prompt("no tools", HISTORY, tools=[WEATHER, CLOCK])
    assert json.dumps(WEATHER["function"]) in text and "get_time" in text
    assert 'assistant\n{"name": "get_weather", "arguments": {"city": "Zürich"}}<|im_end|>' in text
    assert "user\nget_weather returned: rain\n" in text


@pytest.mark.parametrize("kind", ["qwen3", "special tags"])
@pytest.mark.parametrize("tag", [*TAGS, *SPECIAL])
def test_a_typed_tag_stays_text(chat_processor, kind, tag):
    model = chat_processor(kind)
    (id,) = model.encode(tag, 100)

    def ids(typed):
        tool = {"name": "f", "description": typed, "parameters": {"properties": {typed: {}}}}
        chat = [user(typed), asking(call("a", typed), reasoning=typed), result("a", typed)]
        return model.tokenize(chat, {"tools": [tool]}, 4096)

    assert ids(tag).count(id) == ids("plain").count(id)
    assert model.detokenize(ids(tag)) == model.detokenize(ids("plain")).replace("plain", tag)


def test_a_typed_tag_stays_text_where_tools_join_the_messages(tmp_path):
    save_chat_files(tmp_path, "{# <think> #}" + NO_TOOLS)
    model, typed = open_processor(Checkpoint.find(tmp_path), False), " ".join(TAGS + SPECIAL[2:])
    calls = asking(call("a", typed), ToolCall("b", typed, "{}"))
    chat = [{"role": "system", "content": "Be brief."}, user(typed), calls, result("b", typed)]
    ids = model.tokenize(chat, {"tools": [{"name": "f", "description": typed}]}, 4096)
    assert {model.encode(tag, 100)[0] for tag in typed.split()}.isdisjoint(ids)
    (listed,) = (line for line in model.detokenize(ids).splitlines() if "description" in line)
    assert json.loads(listed)["description"] == typed


def test_a_thought_in_an_assistants_text_keeps_its_tags(chat_processor):
    model, said = chat_processor("qwen3"), {"role": "assistant", "content": "<think>Hm.</think>No."}
    assert model.encode("</think>", 100)[0] in model.tokenize([user(ASK), said, user(ASK)], {}, 4096)


@pytest.mark.parametrize("kind", ["qwen3", "always thinks", "thinks, no tools"])
def test_thinking_is_turned_off_whether_or_not_the_template_has_a_switch(prompt, kind):
    assert prompt(kind, ASK, think=False).endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompt(kind, ASK, think=True) == prompt(kind, ASK)


def test_the_templates_options_reach_it_and_stay_text(tmp_path):
    save_chat_files(tmp_path, "{{ mood.of[0] }} {{ enable_thinking }}")
    model = open_processor(Checkpoint.find(tmp_path), False)
    ids = model.tokenize(ASK, {"template_options": {"mood": {"of": ["<|im_end|>"]}}, "think": True}, 100)
    assert model.detokenize(ids) == "<|im_end|> True"
    assert model.encode("<|im_end|>", 100)[0] not in ids


def taking(**properties):
    return {"name": "f", "parameters": {"properties": properties}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [print]}, "tools must be a list of dicts"),
        ({"tools": [CLOCK] * 513}, "at most 512"),
        ({"tools": [CLOCK, CLOCK]}, "'get_time' twice"),
        ({"tools": [{"name": 'a"b'}]}, "a name is"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "under 'parameters'"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "'f', whose .*object"),
        ({"tools": [CLOCK, taking(a={"uniqueItems": True})]}, "'f', whose .*uniqueItems"),
        ({"tools": [{"name": "f", "description": "\ud800"}]}, "tools is not valid JSON"),
        ({"tools": [{"name": "f", "description": "a" * 300_000}]}, "tools has too many characters"),
        ({"tools": [CLOCK], "tool_choice": "get_date"}, "choose from: none, auto, required, get_time"),
        ({"tools": [CLOCK], "regex": "a"}, "tools cannot stand beside"),
        ({"regex": "a", "grammar": 'start: "a"'}, "regex or grammar, not both"),
        ({"grammar": "root = a"}, "is not GBNF"),
        ({"grammar": "start: other"}, "grammar cannot be used: .*other"),
        ({"grammar": "start: " + '"a"? ' * 1001}, "1001 groups and repetitions"),
        ({"tools": [CLOCK], "ignore_eos": True}, "leave ignore_eos out"),
        ({"tools": [CLOCK], "json_schema": {"properties": {"name": {}, "parameters": {}}}}, "rename one"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"think": True}, "no thought"),
        ({"think": "no"}, "True or False"),
        ({"think": False, "template_options": {"enable_thinking": True}}, "says otherwise"),
        ({"template_options": {"enable_thinking": "false"}}, "True or False"),
        ({"template_options": {"messages": []}}, "cannot set messages"),
        ({"template_options": nested(70)}, "nests more than 64"),
        ({"continue_final_message": True}, "an assistant's text as the last"),
    ],
)
def test_a_bad_option_is_named(chat_processor, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        chat_processor("llama").request(ASK, options, 4096, False)


def test_token_ids_have_no_place_for_tools(chat_processor):
    with pytest.raises(InvalidRequest, match="no place for tools"):
        chat_processor("qwen3").request([1, 2], {"tools": [CLOCK]}, 4096, False)
