"""What the text processor takes from a checkpoint in Llama 2's style: a start token, and byte fallback."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from omnihal import CheckpointError, InvalidRequest
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint

PIECES = ["<s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
START, SPACE, A, B = range(4)


@pytest.fixture
def processor(tmp_path):
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(PIECES)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def processor(files):
        config = {**find_checkpoint("tiny-text", True).json("config.json"), "eos_token_id": 9}
        for name, content in {"config.json": config, **files}.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return open_processor(Checkpoint.find(tmp_path), False)

    return processor


def ids(processor, prompt):
    return processor.request(prompt, {}, 100, False).prompt.inputs[:, 0].tolist()


def test_a_model_with_no_template_gets_its_start_token(processor):
    assert ids(processor({}), "a") == [START, SPACE, A]


@pytest.mark.parametrize("token", ["<s>", {"content": "<s>"}])
def test_a_template_file_comes_first_and_sees_the_named_tokens(processor, token):
    files = {
        "tokenizer_config.json": {"bos_token": token, "chat_template": "b"},
        "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}",
    }
    assert ids(processor(files), "a") == [START, SPACE, A]


def test_messages_that_the_template_drops_are_refused(processor):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match="empty once templated"):
        ids(processor({"chat_template.jinja": template}), [{"role": "User", "content": "a"}])


def test_the_generation_config_gives_the_stops_and_the_defaults(processor):
    assert processor({}).request([1], {}, 100, False).stop_ids == {9}
    generation = {"eos_token_id": [5, 6], "repetition_penalty": 1.1, "do_sample": True, "temperature": 0.6}
    request = processor({"generation_config.json": generation}).request([1], {}, 100, False)
    assert (request.stop_ids, request.repetition_penalty, request.sampling[0].temperature) == (
        {5, 6},
        1.1,
        0.6,
    )


def test_streamed_text_keeps_its_spaces_and_equals_the_whole_when_cut_in_a_character(processor):
    tokens = [A, SPACE, B, *(4 + byte for byte in "🙂🙂".encode()[:6])]
    model = processor({})
    stream, whole = model.detokenizer(), model.detokenizer().add(tokens, last=True)
    assert "".join(stream.add([id], last=n == len(tokens)) for n, id in enumerate(tokens, 1)) == whole
    assert whole.startswith("a b🙂\ufffd")


def test_only_a_verbatim_text_keeps_the_space_that_it_starts_with(processor):
    model, tokens = processor({}), [START, SPACE, A, SPACE, B]
    assert [model.detokenizer(verbatim).add(tokens, last=True) for verbatim in (False, True)] == [
        "a b",
        " a b",
    ]


def test_a_tokens_bytes_are_what_it_adds_in_mid_text(processor):
    spelt = [processor({}).token_bytes(id) for id in (START, SPACE, A, 4 + 0xE4, 511)]
    assert spelt == [b"<s>", b" ", b"a", b"\xe4", b""]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}, "is damaged"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 2**22}, "unk_token": "a"}}, "ids must be below"),
        ({"model": {"type": "WordLevel", "vocab": {}, "unk_token": "?"}}, "fails on this text"),
    ],
    ids=["panic", "huge id", "no unknown token"],
)
def test_a_tokenizer_that_the_library_fails_on_is_the_checkpoints_fault(processor, tmp_path, part, cause):
    definition = json.loads((tmp_path / "tokenizer.json").read_text("utf-8")) | part
    with pytest.raises(CheckpointError, match=cause):
        ids(processor({"tokenizer.json": definition}), "b")


@pytest.mark.parametrize("typed", ["", "<s>"])
def test_a_whole_prompt_gets_one_start_token_and_its_special_tokens_count(processor, typed):
    expected = [START, SPACE, A, START]
    assert ids(processor({}), typed + "a<s>") == expected
    assert processor({"chat_template.jinja": "b"}).encode(typed + "a<s>", 100) == expected


def test_the_tokenizers_end_token_ends_a_reply_too(processor):
    model = processor({"tokenizer_config.json": {"eos_token": "<s>"}})
    assert model.request([1], {}, 100, False).stop_ids == {9, START}


@pytest.mark.parametrize(
    ("stop", "text"), [("<s>", "a b"), ("b<s> a", "a "), ("<s>b", "a b a"), ("s>", "a b a"), ("b a", "a ")]
)
def test_a_stop_string_may_name_a_special_token(processor, stop, text):
    model, options = processor({}), {"stop": stop}
    reply, shown = model.reply_text([A], options, model.request([A], options, 100, True)), ""
    for count, id in enumerate([A, SPACE, B, START, SPACE, A], 1):
        shown += "" if reply.stopped else reply.add([id], last=count == 6)
    assert shown == text
