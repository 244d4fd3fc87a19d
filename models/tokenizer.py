"""Text to token ids and back. Special tokens that a user types stay text."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from omnihal.platforms.errors import describe
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.config import Config
from omnihal.runtime.errors import CheckpointError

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

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer(Protocol):
    special: re.Pattern[str]
    """Matches, as its one group, the text of any special token."""
    special_ids: frozenset[int]

    def encode(self, text: str, whole_prompt: bool = False) -> list[int]:
        """Plain text. A whole prompt gets what the checkpoint puts around one, such as a start token."""

    def encode_literal(self, text: str) -> list[int]:
        """Plain text in which no added token counts, even one that is not marked special."""

    def encode_markup(self, text: str) -> list[int]:
        """Text of ours or the checkpoint's, whose special tokens count."""

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves special tokens out."""

    def token_bytes(self, id: int) -> bytes:
        """What a token adds in mid-text, or a special token's name. Empty for an id that has no token."""


@contextmanager
def _failures_named(what: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # The library raises plain Exceptions, and its panics are not even that.
        raise CheckpointError(f"{what}: {describe(error):.300}") from error


def _encode(tokenizer: tokenizers.Tokenizer, text: str, whole_prompt: bool = False) -> list[int]:
    with _failures_named("the model's tokenizer fails on this text"):
        if len(text) < 4096:
            return list(tokenizer.encode(text, add_special_tokens=whole_prompt).ids)
        # Only the batch calls let other threads run meanwhile.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=whole_prompt)[0].ids)


class FileTokenizer:
    def __init__(self, definition: tokenizers.Tokenizer) -> None:
        # Copying a tokenizer walks every id up to its largest.
        if (largest := max(definition.get_vocab(with_added_tokens=False).values(), default=0)) >= MOST_TOKENS:
            raise ValueError(f"it has the id {largest}, and ids must be below {MOST_TOKENS}")
        definition.no_truncation()
        definition.no_padding()
        self._markup = definition
        self._plain = tokenizers.Tokenizer.from_str(definition.to_str())
        self._plain.encode_special_tokens = True
        self._literal = tokenizers.Tokenizer(definition.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(definition, step) is not None:
                setattr(self._literal, step, getattr(definition, step))
        added = definition.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        names = [added[id].content for id in self.special_ids]
        self.special = re.compile(
            f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})"
        )
        self._decoder = definition.decoder or decoders.Fuse()
        description = json.loads(self._decoder.__getstate__())
        self._decodings = {step["type"] for step in description.get("decoders", [description])}

    def encode(self, text: str, whole_prompt: bool = False) -> list[int]:
        return _encode(self._plain, text, whole_prompt)

    def encode_literal(self, text: str) -> list[int]:
        return _encode(self._literal, text)

    def encode_markup(self, text: str) -> list[int]:
        return _encode(self._markup, text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._markup.decode(list(ids)))

    def token_bytes(self, id: int) -> bytes:
        token: str = self._markup.id_to_token(id) or ""
        if id in self.special_ids or not token:
            return token.encode()
        if "ByteLevel" in self._decodings:
            try:
                return bytes(map(_BYTE_OF.__getitem__, token))
            except KeyError:  # An added token is written as it reads.
                return token.encode()
        if "ByteFallback" in self._decodings and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return str(self._decoder.decode(["a", token]))[1:].encode()


class ByteTokenizer:
    """For random weights with no vocabulary: each byte is a token."""

    special = re.compile("((?!))")
    special_ids: frozenset[int] = frozenset()

    def encode(self, text: str, whole_prompt: bool = False) -> list[int]:
        return list(text.encode())

    def encode_literal(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_markup(self, text: str) -> list[int]:
        return self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(chr(32 + id % 95) for id in ids)

    def token_bytes(self, id: int) -> bytes:
        return self.decode([id]).encode()


def load_tokenizer(checkpoint: Checkpoint, random_weights: bool) -> Tokenizer | None:
    """None for a checkpoint that has no tokenizer's files."""
    with _failures_named(f"the tokenizer of {checkpoint.name} is damaged"):
        if checkpoint.has("tokenizer.json"):
            return FileTokenizer(tokenizers.Tokenizer.from_str(checkpoint.text("tokenizer.json")))
        if checkpoint.has("vocab.json"):
            return FileTokenizer(_qwen2_tokenizer(checkpoint))
    return ByteTokenizer() if random_weights else None


def _qwen2_tokenizer(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    config = Config.read(checkpoint, "tokenizer_config.json")
    if not config.string("tokenizer_class", "Qwen2").startswith("Qwen2"):
        config.refuse("tokenizer_class", "which needs a tokenizer.json")
    added = _added_tokens(checkpoint, config)
    vocabulary = {**checkpoint.json("vocab.json"), **{name: id for name, (id, _) in added.items()}}
    merges = _merges(checkpoint, joined_tokens=len(vocabulary) - len(added) - 256)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(name, special=special, normalized=False) for name, (_, special) in added.items()]
    )
    return tokenizer


def _merges(checkpoint: Checkpoint, joined_tokens: int) -> list[tuple[str, str]]:
    """Each token of several bytes has one. Without it, text is still tokenised, but not as in training."""
    lines = checkpoint.text("merges.txt").split("\n")
    pairs = [pair for line in lines if not line.startswith("#version") and (pair := line.split())]
    if len(pairs) < joined_tokens / 2 or any(len(pair) != 2 for pair in pairs):
        raise CheckpointError(f"merges.txt of {checkpoint.name} is truncated or damaged; fetch it again")
    return [(left, right) for left, right in pairs]


def _added_tokens(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[int, bool]]:
    """Each one's id, and whether it is special. Older files list the ids and the special names apart."""
    special = {
        token["content"] if isinstance(token, dict) else token
        for roles in (config.values, checkpoint.json("special_tokens_map.json", optional=True))
        for role, named in roles.items()
        if role.endswith(("_token", "_special_tokens"))
        for token in (named if isinstance(named, list) else [named])
        if isinstance(token, str) or (isinstance(token, dict) and "content" in token)
    }
    older = checkpoint.json("added_tokens.json", optional=True)
    return {name: (id, name in special) for name, id in older.items()} | {
        entry["content"]: (int(id), entry.get("special", False))
        for id, entry in config.section("added_tokens_decoder", True).values.items()
    }
