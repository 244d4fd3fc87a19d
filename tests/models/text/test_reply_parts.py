"""A reply's thought, answer and calls: what the grammar allows, and what the parser makes of it."""

import json
import random
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal.runtime.errors import EngineError
from omnihal.runtime.stages.autoregressive.grammars import Grammars, custom_grammar
from tests.chat_cases import ASK, REPORT, SPECIAL, TAGS, WEATHER, user
from tests.models.text.conftest import KINDS

NOTE = {
    "name": "note",
    "parameters": {
        "properties": {
            "text": {"type": "string", "maxLength": 6, "format": "path"},
            "pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}], "discriminator": {}},
            "format": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": False},
        },
        "required": ["text"],
        "$defs": {kind: {"const": {"kind": kind}} for kind in ("cat", "dog")},
    },
}
TOOLS = {"tools": [WEATHER, NOTE, {"name": "get"}]}
SCHEMAS = {"get_weather": WEATHER["function"]["parameters"], "note": NOTE["parameters"], "get": {"const": {}}}

PARIS = '{"city": "Paris"}'
TRICKY = r'{"city": "} \" { é🙂 </tool_call> <tool_call> \\"}'


def hermes(*arguments):
    return "\n".join(
        f'<tool_call>\n{{"name": "get_weather", "arguments": {a}}}\n</tool_call>' for a in arguments
    )


def llama(*arguments):
    return "; ".join(f'{{"name": "get_weather", "parameters": {each}}}' for each in arguments)


def thinking(thought):
    return f"<think>\n{thought}\n</think>\n\n"


class Chat:
    def __init__(self, model, options, prompt=ASK):
        self.model, self._options, self._prompt = model, options, prompt
        self.request = model.request(prompt, options, 4096, True)
        (self.end,) = self.request.stop_ids
        self._bytes = [
            model.token_bytes(id) if model.adds_text(id) else b"" for id in range(model.vocabulary)
        ]
        self._grammars = Grammars(lambda: self._bytes)

    def matcher(self):
        return self._grammars.compile(self.request.grammar, self.request.stop_ids).result()

    def allows(self, ids):
        matcher = self.request.grammar and self.matcher()
        for id in ids if matcher else ():
            if id not in allowed(matcher):
                return False
            if id != self.end:
                matcher.advance(id)
        return True

    def ids(self, text):
        return [*self.model.encode(text, 4096), self.end]

    def respelt(self, text, chooser):
        """In other tokens than the tokenizer would choose. A tag that has a token keeps it."""
        ids = []
        for id in self.model.encode(text, 4096):
            data = self.model.token_bytes(id)
            whole = data.decode(errors="replace") in TAGS + SPECIAL or chooser.random() < 0.5
            ids += [id] if whole else [self._bytes.index(bytes([byte])) for byte in data]
        return [*ids, self.end]

    def parse(self, ids, cuts=()):
        """The thought, the answer and the finished calls."""
        reply = self.model.reply_text(self._prompt, self._options, self.request)
        thought, answer, calls, written = "", "", [], {}
        for start, end in pairwise(sorted({0, *cuts, len(ids)})):
            answer += "" if reply.stopped else reply.add(ids[start:end], last=end == len(ids))
            more, _, finished, pieces = reply.parser.take() if reply.parser else (None,) * 4
            thought, calls = thought + (more or ""), calls + (finished or [])
            for piece in pieces or ():
                written[piece.id] = written.get(piece.id, "") + piece.arguments
        assert all(written[call.id] == call.arguments for call in calls)
        return thought, answer, [(call.name, call.arguments) for call in calls]


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask.view(np.uint8), bitorder="little")).tolist()


THINKERS = ("qwen3", "special tags", "spelt tags")
JSON, NAMED = {"json_schema": {"type": "object"}}, '{"name": "get_weather", "age": 3}'
REPLIES = [
    *((kind, {}, thinking("A\n\nb <") + "So.\n", ("A\n\nb <", "So.\n", [])) for kind in THINKERS),
    *((kind, {}, "<th is no thought", ("", "<th is no thought", [])) for kind in THINKERS),
    *(
        (kind, TOOLS, thinking("Hm") + "So\n" + hermes(PARIS, PARIS), ("Hm", "So", [PARIS] * 2))
        for kind in THINKERS
    ),
    *((kind, TOOLS | JSON, thinking("Hm") + hermes(PARIS), ("Hm", "", [PARIS])) for kind in THINKERS),
    *((kind, TOOLS, hermes(TRICKY), ("", "", [TRICKY])) for kind in ("qwen2", "qwen3", "spelt tags")),
    *(
        (kind, TOOLS, thinking(hermes("{")) + "No <tool", (hermes("{"), "No <tool", []))
        for kind in THINKERS[::2]
    ),
    ("qwen3", {}, "Write <think>a</think>", ("", "Write <think>a</think>", [])),
    ("qwen3", {}, hermes(PARIS), ("", hermes(PARIS), [])),
    ("qwen3", {"stop": "o"}, thinking("Good") + "Yes or no", ("Good", "Yes ", [])),
    ("qwen3", TOOLS | {"stop": "a"}, hermes(PARIS), ("", "", [PARIS])),
    ("qwen3", TOOLS | JSON, TRICKY, ("", TRICKY, [])),
    ("qwen3", {"regex": r"\n\d"}, thinking("Hm") + "\n1", ("Hm", "\n1", [])),
    ("qwen3", {"grammar": 'root ::= "(" root? ")"'}, thinking("Hm") + "(())", ("Hm", "(())", [])),
    ("qwen3", {"skip_special_tokens": False}, thinking("Hm") + "<|im_start|>", ("Hm", "<|im_start|>", [])),
    ("always thinks", JSON, "Hm\n</think>\n\n{}", ("Hm", "{}", [])),
    ("llama", TOOLS, llama(TRICKY, PARIS), ("", "", [TRICKY, PARIS])),
    ("llama", TOOLS, "<|python_tag|>" + llama(PARIS), ("", "", [PARIS])),
    ("llama", TOOLS, '{"type": "function", ' + llama(PARIS)[1:], ("", "", [PARIS])),
    ("llama", TOOLS, PARIS, ("", PARIS, [])),
    ("llama", TOOLS, "Write " + llama(PARIS), ("", "Write " + llama(PARIS), [])),
    ("llama", TOOLS | JSON, NAMED, ("", NAMED, [])),
    ("llama", TOOLS | JSON, llama(PARIS), ("", "", [PARIS])),
    ("thinks, no tools", TOOLS, thinking("Hm") + hermes(PARIS)[12:-13], ("Hm", "", [PARIS])),
]


@pytest.mark.parametrize(("kind", "options", "text", "parts"), REPLIES, ids=range(len(REPLIES)))
def test_a_reply_has_the_same_parts_however_it_is_spelt_and_cut(chat_processor, kind, options, text, parts):
    chat, expected = Chat(chat_processor(kind), options), (*parts[:2], [("get_weather", a) for a in parts[2]])
    assert chat.allows(chat.ids(text))

    @settings(max_examples=12)
    @given(st.randoms(use_true_random=True), st.floats(0, 1))
    def check(chooser, share):
        ids = chat.respelt(text, chooser)
        assert chat.parse(ids, [cut for cut in range(len(ids)) if chooser.random() <= share]) == expected

    check()


@pytest.mark.parametrize(
    ("kind", "options", "text"),
    [
        ("qwen3", TOOLS, hermes('{"city": 3}')),
        ("qwen3", TOOLS, hermes('{"city": "Rome", "day": 1}')),
        ("qwen3", TOOLS, hermes(PARIS).replace("get_weather", "other")),
        ("spelt tags", TOOLS, "So " + hermes("{}")),
        ("qwen3", TOOLS | {"tool_choice": "required"}, thinking("Hm") + "No."),
        ("qwen3", TOOLS | {"tool_choice": "note"}, hermes(PARIS)),
        ("qwen3", TOOLS | {"tool_choice": WEATHER}, hermes(PARIS, PARIS)),
        ("qwen3", TOOLS | {"parallel_tool_calls": False}, hermes(PARIS, PARIS)),
        ("qwen3", JSON, thinking("Hm") + "No."),
        ("qwen3", JSON | {"think": False}, thinking("Hm") + "{}"),
        ("qwen3", {"grammar": 'start: "(" start? ")"'}, thinking("Hm") + "(()"),
        ("always thinks", JSON, "{}"),
        ("llama", TOOLS, llama("{}")),
        ("llama", TOOLS, "\n" + llama("{}")),
        ("llama", TOOLS | JSON, llama("{}")),
    ],
)
def test_the_grammar_rules_out(chat_processor, kind, options, text):
    chat = Chat(chat_processor(kind), options)
    assert not chat.allows(chat.ids(text))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!\+$)[+\d.]+$"}]}, "1.5", '"+"'),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"', "1"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**62)), str(2**63)),
    ],
)
def test_a_tool_may_have_a_generated_schema(chat_processor, schema, good, bad):
    tool = {"name": "get_weather", "parameters": {"properties": {"v": schema}}}
    chat = Chat(chat_processor("qwen3"), {"tools": [tool]})
    assert [chat.allows(chat.ids(hermes(f'{{"v": {value}}}'))) for value in (good, bad)] == [True, False]


def test_an_ambiguous_grammar_is_given_up_before_it_holds_up_other_requests():
    grammar = custom_grammar('start: s\ns: s s | "a"')
    matcher = Grammars(lambda: [b"a" * 32]).compile(grammar, frozenset()).result()
    with pytest.raises(EngineError, match="unambiguous"):
        for _ in range(25):
            matcher.advance(0)


def test_a_tag_that_the_model_spells_out_is_text_where_it_has_a_token(chat_processor):
    chat = Chat(chat_processor("qwen3"), TOOLS)
    ids = [id for character in "<think><tool_call>" for id in chat.ids(character)[:-1]] + [chat.end]
    assert chat.allows(ids)
    assert chat.parse(ids) == ("", "<think><tool_call>", [])


def test_a_begun_thought_is_continued(chat_processor):
    begun = [user(ASK), {"role": "assistant", "content": "<think>\nIt is"}]
    chat = Chat(chat_processor("qwen3"), {"continue_final_message": True}, begun)
    assert chat.parse(chat.ids(" hard.\n</think>\n\nNo.")) == (" hard.", "No.", [])


def wander(chat, chooser):
    """A reply that the grammar allows, by a model that is drawn to tags, punctuation and calls."""
    matcher, ids, plan = chat.matcher(), [], []
    lures = [*TAGS[:4], "<|python_tag|>", '{"name"', '"', '"', "}", "\\", "\n", "<", "<|im_end|>"]
    while len(ids) < 120 and chat.end not in ids:
        choices, plan = allowed(matcher), plan or chat.ids(chooser.choice(lures))[:-1]
        id, *plan = plan if plan[0] in choices else [chooser.choice(choices)]
        ids.append(id)
        if id != chat.end:
            matcher.advance(id)
    return ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("more", [{}, {"tool_choice": "required"}, {"json_schema": REPORT}])
def test_whatever_a_model_writes_its_finished_calls_validate_however_it_is_cut(chat_processor, kind, more):
    chat, chooser, names = Chat(chat_processor(kind), TOOLS | more), random.Random(0), set()
    for _ in range(16):
        ids = wander(chat, chooser)
        _, answer, calls = whole = chat.parse(ids)
        assert (
            whole
            == chat.parse(ids, range(len(ids)))
            == chat.parse(ids, chooser.choices(range(len(ids)), k=5))
        )
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            names.add(name)
        if more and ids[-1] == chat.end:
            assert bool(calls) != bool(answer)
            assert calls or (
                "json_schema" in more and jsonschema.validate(json.loads(answer), REPORT) is None
            )
    assert names
