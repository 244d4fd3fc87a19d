"""What the text front end takes from a checkpoint in Llama 2's style: a start token, and byte fallback."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from omnihal import CheckpointError, InvalidRequest
from omnihal.models.families import find_checkpoint, open_front_end
from omnihal.runtime.checkpoint import Checkpoint

PIECES = ["<s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
START, SPACE, A, B = range(4)


@pytest.fixture
def front_end(tmp_path):
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(PIECES)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def front_end(files):
        config = {**find_checkpoint("tiny-text", True).json("config.json"), "eos_token_id": 9}
        for name, content in {"config.json": config, **files}.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return open_front_end(Checkpoint.find(tmp_path), False)

    return front_end


def ids(front_end, prompt):
    return front_end.request(prompt, {}, 100, False).prompt.inputs[:, 0].tolist()


def test_a_model_with_no_template_gets_its_start_token(front_end):
    assert ids(front_end({}), "a") == [START, SPACE, A]


@pytest.mark.parametrize("token", ["<s>", {"content": "<s>"}])
def test_a_template_file_comes_first_and_sees_the_named_tokens(front_end, token):
    files = {
        "tokenizer_config.json": {"bos_token": token, "chat_template": "b"},
        "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}",
    }
    assert ids(front_end(files), "a") == [START, SPACE, A]


def test_messages_that_the_template_drops_are_refused(front_end):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match="empty once templated"):
        ids(front_end({"chat_template.jinja": template}), [{"role": "User", "content": "a"}])


def test_the_generation_config_gives_the_stops_and_the_defaults(front_end):
    assert front_end({}).request([1], {}, 100, False).stop_ids == {9}
    generation = {"eos_token_id": [5, 6], "repetition_penalty": 1.1, "do_sample": True, "temperature": 0.6}
    request = front_end({"generation_config.json": generation}).request([1], {}, 100, False)
    assert (request.stop_ids, request.repetition_penalty, request.sampling[0].temperature) == (
        {5, 6},
        1.1,
        0.6,
    )


def test_streamed_text_keeps_its_spaces_and_equals_the_whole_when_cut_in_a_character(front_end):
    tokens = [A, SPACE, B, *(4 + byte for byte in "🙂🙂".encode()[:6])]
    model = front_end({})
    stream, whole = model.detokenizer(), model.detokenizer().add(tokens, last=True)
    assert "".join(stream.add([id], last=n == len(tokens)) for n, id in enumerate(tokens, 1)) == whole
    assert whole.startswith("a b🙂\ufffd")


def test_only_a_verbatim_text_keeps_the_space_that_it_starts_with(front_end):
    model, tokens = front_end({}), [START, SPACE, A, SPACE, B]
    assert [model.detokenizer(verbatim).add(tokens, last=True) for verbatim in (False, True)] == [
        "a b",
        " a b",
    ]


def test_a_tokens_bytes_are_what_it_adds_in_mid_text(front_end):
    spelt = [front_end({}).token_bytes(id) for id in (START, SPACE, A, 4 + 0xE4, 511)]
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
def test_a_tokenizer_that_the_library_fails_on_is_the_checkpoints_fault(front_end, tmp_path, part, cause):
    definition = json.loads((tmp_path / "tokenizer.json").read_text("utf-8")) | part
    with pytest.raises(CheckpointError, match=cause):
        ids(front_end({"tokenizer.json": definition}), "b")


def test_a_raw_prompt_gets_its_start_token_and_no_template(front_end):
    assert front_end({"chat_template.jinja": "b"}).encode("a", 100) == [START, SPACE, A]
