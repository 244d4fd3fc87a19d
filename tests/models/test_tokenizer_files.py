"""Each key of tokenizer_config.json that changes ids, ends or text, against transformers."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from omnihal.models.detokenizer import Detokenizer
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.speech_cases import CUSTOM_VOICE

TEXTS = [
    "the rain",
    " the  rain\n12 é🙂",
    "<s>the </s> rain</s>in",
    "a <x> the<x>in b<x>",
    "<y> in <|im_end|> a",
]
TEMPLATE = "{% for m in messages %}{{ m.content }} </s> in<x>{% endfor %}the"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(["the rain in the plain"], trainer)
    return tokenizer


def sentencepiece():
    """As Llama 2's tokenizer.json was published: its normalizer writes the spaces."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("i", "n"), ("▁", "in"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theinra"]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


STYLES = {
    "GPT2Tokenizer": byte_level,
    "LlamaTokenizer": sentencepiece,
    "LlamaTokenizerFast": byte_level,
    "PreTrainedTokenizerFast": sentencepiece,
    "Qwen2Tokenizer": None,  # From vocab.json and merges.txt.
}
KEYS = {
    "none": {},
    "prefix space": {"add_prefix_space": True},
    "no prefix space": {"add_prefix_space": False, "legacy": True},
    "legacy": {"legacy": True},
    "start and end": {"add_bos_token": True, "add_eos_token": True, "bos_token": "<s>", "eos_token": "</s>"},
    "no start": {"add_bos_token": False, "bos_token": "<s>"},
    "new end": {"eos_token": {"__type": "AddedToken", "content": "<y>", "rstrip": True, "normalized": False}},
    "additional": {"additional_special_tokens": ["<y>"]},
    "extra": {"extra_special_tokens": ["<y>"]},
    "extra by role": {"extra_special_tokens": {"image_token": "<y>"}},
    "own role": {"image_token": "<y>"},
    "split": {"split_special_tokens": True},
    "clean up": {"clean_up_tokenization_spaces": True},
}
FLAGS = [
    {},
    {"special": True},
    {"lstrip": True},
    {"rstrip": True},
    {"single_word": True},
    {"normalized": True},
]


def save(folder, style, keys, flags=None):
    """With `flags`, the config lists the added tokens, and among them a new one that has those flags."""
    if build := STYLES[style]:
        tokenizer = build()
        tokenizer.save(str(folder / "tokenizer.json"))
        listed = {id: t.__getstate__() for id, t in tokenizer.get_added_tokens_decoder().items()}
        size = tokenizer.get_vocab_size()
    else:
        for name in ("vocab.json", "merges.txt"):
            shutil.copy(CUSTOM_VOICE / name, folder)
        size = len(json.loads((folder / "vocab.json").read_text("utf-8")))
        names = enumerate(("<s>", "</s>", "<|endoftext|>"), size)
        listed = {id: {"content": name, "special": True} for id, name in names}
        size, flags = size + len(listed), flags or {}
    config = {"tokenizer_class": style, **keys}
    if flags is not None:
        config["added_tokens_decoder"] = listed | {size: {"content": "<x>", "normalized": False, **flags}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def assert_same(folder):
    ours, theirs = load_tokenizer(Checkpoint.find(folder), False), AutoTokenizer.from_pretrained(folder)
    assert ours.end_id == theirs.eos_token_id
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode_markup(text) == ours.encode_pieces(ours.special.split(text)) == ids
        assert ours.encode_prompt(f"a{text}") == theirs.encode(f"a{text}")
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert Detokenizer(ours).add(ids, last=True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_a_key_means_what_it_means_to_transformers(tmp_path, style, keys):
    save(tmp_path, style, keys)
    assert_same(tmp_path)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_a_token_that_only_the_config_lists_is_added_with_its_flags(tmp_path, style, flags):
    save(tmp_path, style, {}, flags)
    assert_same(tmp_path)


@pytest.mark.parametrize("flags", [None, {}], ids=["older", "newer"])
def test_the_special_tokens_map_counts_only_in_an_older_checkpoint(tmp_path, flags):
    save(tmp_path, "GPT2Tokenizer", {"eos_token": "</s>"}, flags)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<s>"}}))
    assert_same(tmp_path)


@pytest.mark.parametrize("listed", [{}, {"chat_control_tokens": ["<x>"]}], ids=["inferred", "listed"])
def test_control_tokens_in_a_message_stay_text_and_change_no_other_token(tmp_path, listed):
    keys = {"sanitize_control_tokens": True, "chat_template": TEMPLATE, **listed}
    save(tmp_path, "LlamaTokenizer", keys, {})
    ours, theirs = load_tokenizer(Checkpoint.find(tmp_path), False), AutoTokenizer.from_pretrained(tmp_path)
    ids = ChatTemplate(TEMPLATE, {}, ours).encode([{"role": "user", "content": "a</s>a<x>a"}], 100)
    typed = theirs.convert_tokens_to_ids(["▁", "a", *(f"<0x{ord(c):02X}>" for c in "</s>"), "a"])
    assert ids[: len(typed)] == typed and ids.count(theirs.convert_tokens_to_ids("<x>")) == 1
    ending = theirs.encode("</s> in<x>the", add_special_tokens=False)
    assert ids[-len(ending) :] == ending
