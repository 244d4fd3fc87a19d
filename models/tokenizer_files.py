"""Builds a checkpoint's tokenizer from its files, as transformers 5 reads them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config

MOST_TOKENS = 2**22

# Qwen2's rule for splitting text into words. Checkpoints that have no tokenizer.json do not state it.
_QWEN2_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_DEFAULT_TOKENS = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
"""By the `tokenizer_class` values that have rules of their own: the tokens that a config need not name."""
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerDefinition:
    backend: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]
    """By role, such as `eos_token`."""
    control_tokens: tuple[str, ...]
    """Added tokens that are not special, and that must still stay text when a user types them in a chat."""


def read_tokenizer(checkpoint: Checkpoint) -> TokenizerDefinition | None:
    """None for a checkpoint that has no tokenizer's files."""
    whole = checkpoint.has("tokenizer.json")
    if not whole and not checkpoint.has("vocab.json"):
        return None
    config = _read_config(checkpoint)
    kind = _tokenizer_class(checkpoint, config, whole)
    named, extra = _special_tokens(config)
    added = _added_tokens(checkpoint, config)
    if whole:
        backend = tokenizers.Tokenizer.from_str(checkpoint.text("tokenizer.json"))
    else:
        backend = _from_vocabulary(checkpoint, added)
    # Adding tokens, like copying a tokenizer, walks every id up to the largest.
    if (largest := max(backend.get_vocab(with_added_tokens=False).values(), default=0)) >= MOST_TOKENS:
        raise ValueError(f"it has the id {largest}, and ids must be below {MOST_TOKENS}")
    if kind == "Llama" and (
        _byte_level_steps(backend) or not isinstance(backend.model, tokenizers.models.BPE)
    ):
        kind = ""  # Such checkpoints name the class only because their model is a Llama.
    _set_prefix_space(backend, kind, config)
    for role, name in _DEFAULT_TOKENS.get(kind, {}).items():
        if role not in config.values and backend.token_to_id(name) is not None:
            named[role] = _token(name)
    if whole and not config.has("added_tokens_decoder"):
        added |= backend.get_added_tokens_decoder()
    backend.add_tokens([added[id] for id in sorted(added)])
    _make_special(backend, list(named.values()), even_if_added=kind in _DEFAULT_TOKENS)
    _make_special(backend, extra, even_if_added=False)
    if kind == "Qwen2":  # This class makes all of them special, and clears their other flags.
        backend.add_special_tokens([_token(token.content) for token in (*named.values(), *extra)])
    names = {role: token.content for role, token in named.items()}
    if not whole:  # A tokenizer.json says itself what surrounds a prompt.
        _surround_prompts(backend, config, names)
    backend.encode_special_tokens = config.flag("split_special_tokens")
    backend.no_truncation()
    backend.no_padding()
    return TokenizerDefinition(backend, names, _control_tokens(checkpoint, config, backend))


def _read_config(checkpoint: Checkpoint) -> Config:
    """Older checkpoints have no `added_tokens_decoder`, and name their special tokens in a second file."""
    config = Config.read(checkpoint, "tokenizer_config.json", optional=True)
    if config.has("added_tokens_decoder"):
        return config
    return Config({**config.values, **checkpoint.json("special_tokens_map.json", optional=True)}, config.file)


def _tokenizer_class(checkpoint: Checkpoint, config: Config, whole: bool) -> str:
    """Its short name: `Llama` for `LlamaTokenizerFast`."""
    model = Config.read(checkpoint, "config.json", optional=True)
    is_qwen = not whole or model.values.get("model_type") in ("qwen2", "qwen3")
    name = config.string("tokenizer_class", model.string("tokenizer_class", "Qwen2" if is_qwen else ""))
    kind = name.removesuffix("Fast").removesuffix("Tokenizer")
    if not whole and kind != "Qwen2":
        config.refuse("tokenizer_class", "which needs a tokenizer.json")
    return kind


def _token(entry: str | Mapping[str, Any], special: bool = True) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special, normalized=not special)
    flags = {"special": special} | {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **{"normalized": not flags["special"], **flags})


def _special_tokens(config: Config) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those that have a role, by that role, and the others."""
    named = {role: entry for role, entry in config.values.items() if role.endswith("_token")}
    extra = config.values.get("extra_special_tokens")
    if isinstance(extra, dict):
        named, extra = named | extra, None
    extra = extra or config.values.get("additional_special_tokens") or []
    tokens = {role: _token(entry) for role, entry in named.items() if entry and isinstance(entry, str | dict)}
    return tokens, [_token(entry) for entry in extra]


def _added_tokens(checkpoint: Checkpoint, config: Config) -> dict[int, AddedToken]:
    if config.has("added_tokens_decoder"):
        entries = config.section("added_tokens_decoder").values
        return {int(id): _token(entry, special=False) for id, entry in entries.items()}
    older = checkpoint.json("added_tokens.json", optional=True)
    return {id: _token(name, special=False) for name, id in older.items()}


def _from_vocabulary(checkpoint: Checkpoint, added: Mapping[int, AddedToken]) -> tokenizers.Tokenizer:
    """A Qwen2 tokenizer, from vocab.json and merges.txt."""
    vocabulary = {**checkpoint.json("vocab.json"), **{token.content: id for id, token in added.items()}}
    merges = _merges(checkpoint, joined_tokens=len(vocabulary) - len(added) - 256)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = _qwen2_splitter(prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges(checkpoint: Checkpoint, joined_tokens: int) -> list[tuple[str, str]]:
    """Each token of several bytes has one. Without it, text is still tokenised, but not as in training."""
    lines = checkpoint.text("merges.txt").split("\n")
    pairs = [pair for line in lines if not line.startswith("#version") and (pair := line.split())]
    if len(pairs) < joined_tokens / 2 or any(len(pair) != 2 for pair in pairs):
        raise CheckpointError(f"merges.txt of {checkpoint.name} is truncated or damaged; fetch it again")
    return [(left, right) for left, right in pairs]


def _qwen2_splitter(prefix_space: bool) -> pre_tokenizers.PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"), to_bytes])


def _byte_level_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    splitter = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer is not None else {}
    return [step for step in splitter.get("pretokenizers", [splitter]) if step.get("type") == "ByteLevel"]


def _set_prefix_space(backend: tokenizers.Tokenizer, kind: str, config: Config) -> None:
    """Applies `add_prefix_space`, and `legacy`, which also puts that space after each added token."""
    if kind == "Llama":
        wanted = config.flag("add_prefix_space", True)
        scheme = "never" if not wanted else "always" if config.flag("legacy") else "first"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(wanted))])
    elif kind in ("GPT2", "Qwen2"):
        # A splitter that agrees with the config is kept, since the model was trained with it. transformers 5
        # always takes the class's, and so splits the whitespace before a digit differently for SmolLM2.
        wanted = config.flag("add_prefix_space")
        if any(step["add_prefix_space"] != wanted for step in _byte_level_steps(backend)):
            backend.pre_tokenizer = (
                _qwen2_splitter(wanted) if kind == "Qwen2" else pre_tokenizers.ByteLevel(wanted)
            )


def _make_special(backend: tokenizers.Tokenizer, tokens: list[AddedToken], even_if_added: bool) -> None:
    """A token that has been added already keeps its other flags."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    chosen = [added.get(t.content, t) for t in tokens if even_if_added or t.content not in added]
    backend.add_special_tokens(chosen)


def _surround_prompts(backend: tokenizers.Tokenizer, config: Config, names: Mapping[str, str]) -> None:
    ends = {role: name for role, name in names.items() if config.flag(f"add_{role}")}
    pieces = [
        {"id": role, "ids": [backend.token_to_id(name)], "tokens": [name]} for role, name in ends.items()
    ]
    template = [piece for piece in ("bos_token", "$A", "eos_token") if piece in ends or piece == "$A"]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=pieces)


def _control_tokens(checkpoint: Checkpoint, config: Config, backend: tokenizers.Tokenizer) -> tuple[str, ...]:
    if not config.flag("sanitize_control_tokens"):
        return ()
    names = [token.content for token in backend.get_added_tokens_decoder().values()]
    if config.has("chat_control_tokens"):
        return tuple(name for name in names if name in config.values["chat_control_tokens"])
    file = "chat_template.jinja"
    template = checkpoint.text(file) if checkpoint.has(file) else str(config.values.get("chat_template"))
    return tuple(name for name in names if name.strip() and name in template)
