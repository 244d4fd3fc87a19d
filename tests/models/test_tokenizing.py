"""Chat templates, tokenizers and streamed text."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from omnihal import CheckpointError, InvalidRequest
from omnihal.models.detokenizer import Detokenizer
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.text.stop_strings import StopStrings
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.speech_cases import CUSTOM_VOICE

TOKENIZER = load_tokenizer(Checkpoint.find(CUSTOM_VOICE), random_weights=False)
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
START, END = TOKENIZER.encode_markup("<|im_start|><|im_end|>")


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(CUSTOM_VOICE)


@pytest.fixture(scope="module")
def chatml():
    return ChatTemplate(CHATML, {}, TOKENIZER)


@given(text=st.text("The iPhone's I'LL 123\n\r\t.,!é你好🙂e\u0301"))
def test_a_tokenizer_built_from_vocab_and_merges_equals_transformers(oracle, text):
    assert TOKENIZER.encode(text) == oracle.encode(text, add_special_tokens=False)


def test_merges_may_have_stray_spaces_and_are_refused_when_cut_short(tmp_path):
    for name in ("vocab.json", "tokenizer_config.json"):
        shutil.copy(CUSTOM_VOICE / name, tmp_path)
    merges = (CUSTOM_VOICE / "merges.txt").read_text("utf-8")

    def load(text):
        (tmp_path / "merges.txt").write_text(text, "utf-8")
        return load_tokenizer(Checkpoint.find(tmp_path), random_weights=False)

    assert load(merges.replace("\n", " \n") + " \n").encode(" the rain") == TOKENIZER.encode(" the rain")
    for text in ("", "\n".join(merges.split("\n")[:50]), merges + "a"):
        with pytest.raises(CheckpointError, match=r"merges\.txt of .* is truncated or damaged"):
            load(text)


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "{{ 7 }}", "a", "\n"])).map(
        "".join
    )
)
def test_a_users_text_stays_text_in_the_template(chatml, content):
    ids = chatml.encode([{"role": "user", "content": content}], 4096)
    assert ids == [START, *TOKENIZER.encode(f"user\n{content}"), END]


def test_a_template_has_the_tags_and_variables_that_transformers_gives_it(oracle):
    source = """
    {% for message in messages %}
        {% generation %}
    {{ message | tojson }}{% set inner = "<" %}
        {% endgeneration %}
        {{- inner }}{% break %}
    {% endfor %}
    {{ tools is none }} {{ documents is none }} {{ add_generation_prompt }} {{ strftime_now("%%") }}
    """
    messages = [{"role": "user", "content": "é < 🙂"}] * 2
    text = oracle.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, {}, TOKENIZER).encode(messages, 4096) == TOKENIZER.encode(text)


def test_a_template_cannot_leave_its_sandbox():
    template = ChatTemplate("{{ messages.__class__.__mro__[1].__subclasses__() }}", {}, TOKENIZER)
    with pytest.raises(CheckpointError, match="unsafe"):
        template.encode([{"role": "user", "content": "Hi"}], 4096)


def test_a_chat_that_is_too_costly_for_its_template_is_refused_and_the_next_is_rendered():
    pairs = "{% for a in messages %}{% for b in messages if a['role'] != b['role'] %}{% endfor %}{% endfor %}"
    template, turn = ChatTemplate(pairs + CHATML, {}, TOKENIZER), {"role": "user", "content": "Hi"}
    with pytest.raises(InvalidRequest, match="takes too long over these messages"):
        template.encode([turn] * 10_000, 4096)
    assert template.encode([turn], 4096)[-1] == END


def test_a_template_is_stopped_once_its_text_is_too_long():
    with pytest.raises(InvalidRequest, match="over 3200 characters"):
        ChatTemplate("{{ 'a' * 3201 }}{{ raise_exception('went on') }}", {}, TOKENIZER).encode([], 100)


def test_named_templates_need_a_default():
    config = {"chat_template": [{"name": "rag", "template": "a"}]}
    with pytest.raises(CheckpointError, match="none is named default"):
        ChatTemplate.load(Checkpoint("base", built_in={"tokenizer_config.json": config}), TOKENIZER)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n", "template is empty"),
        ("{% if %}", "does not parse"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% include 'config.json' %}", "fails"),
    ],
    ids=["empty", "syntax", "recursion", "include"],
)
def test_a_template_that_goes_wrong_says_how(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ChatTemplate(source, {}, TOKENIZER).encode([], 100)


def test_a_config_whose_template_is_blank_has_none():
    checkpoint = Checkpoint("base", built_in={"tokenizer_config.json": {"chat_template": ""}})
    assert ChatTemplate.load(checkpoint, TOKENIZER) is None


def test_a_templates_refusal_reaches_the_caller():
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}, TOKENIZER).encode([], 4096)


@given(st.text("a é你🙂\n"))
def test_streamed_text_never_splits_a_character(text):
    ids, detokenizer = TOKENIZER.encode(text), Detokenizer(TOKENIZER)
    pieces = [detokenizer.add([id], last=False) for id in ids]
    assert "".join(pieces) == text


@given(st.lists(st.integers(0, 500), min_size=1, max_size=20))
def test_streamed_text_equals_the_whole_for_any_tokens(ids):
    detokenizer = Detokenizer(TOKENIZER)
    pieces = [detokenizer.add([id], last=index == len(ids) - 1) for index, id in enumerate(ids)]
    assert "".join(pieces) == TOKENIZER.decode(ids)


def test_a_long_run_of_special_or_broken_tokens_is_never_decoded_again(monkeypatch):
    broken, lengths, decode = TOKENIZER.encode("🙂")[0], [], TOKENIZER.decode
    monkeypatch.setattr(TOKENIZER, "decode", lambda ids: (lengths.append(len(ids)), decode(ids))[1])
    assert Detokenizer(TOKENIZER).add([END] * 1000 + [broken] * 1000, last=False) == "\ufffd" * 999
    assert sum(lengths) <= 1


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    finder, shown, seen = StopStrings(tuple(stops)), "", ""
    for index, piece in enumerate(pieces, 1):
        shown, seen = shown + finder.add(piece, last=index == len(pieces)), seen + piece
        assert finder.matched == any(stop in seen for stop in stops)
        if finder.matched:
            break
        assert len(seen) - len(shown) < max(map(len, stops), default=1)
    assert shown == seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
