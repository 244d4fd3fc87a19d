"""Text to token ids and back."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import tokenizers
from tokenizers import AddedToken, decoders

from omnihal.models.tokenizer_files import TokenizerDefinition, read_tokenizer
from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import Checkpoint

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer(Protocol):
    special: re.Pattern[str]
    """Matches, as its one group, the name of any token that must stay text when a user types it in a chat."""
    special_ids: frozenset[int]
    named_tokens: Mapping[str, str]
    """By role, such as `eos_token`."""
    end_id: int | None
    """The id of `eos_token`."""

    def encode(self, text: str) -> list[int]:
        """Plain text: the name of a special token in it stays text."""

    def encode_prompt(self, text: str) -> list[int]:
        """A caller's whole prompt. Its special tokens count, and it gets the checkpoint's start token."""

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Plain texts with a special token between each two, as `special.split` gives them."""

    def encode_literal(self, text: str) -> list[int]:
        """Plain text in which no added token counts, even one that is not marked special."""

    def encode_markup(self, text: str) -> list[int]:
        """Text of ours or the checkpoint's, whose special tokens count."""

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Leaves special tokens out, unless `special`."""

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


def _add_aliases(
    plain: tokenizers.Tokenizer, tokens: Mapping[int, AddedToken]
) -> tuple[dict[str, str], dict[int, int]]:
    """Gives each token a second name, which no user can guess, in a tokenizer that reads the first as text.

    A text is then tokenised in one call, so the spaces around its special tokens come out as in training.
    Returns each token's alias by its name, and each token's id by its alias's id.
    """
    secret = secrets.token_hex(16)
    aliases = {id: f"\ue000{secret}{id}\ue000" for id in tokens}
    plain.add_tokens(
        [
            AddedToken(aliases[id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
            for id, token in tokens.items()
        ]
    )
    by_name = {tokens[id].content: alias for id, alias in aliases.items()}
    added = {token.content: id for id, token in plain.get_added_tokens_decoder().items()}
    return by_name, {added[alias]: id for id, alias in aliases.items()}


class FileTokenizer:
    def __init__(self, definition: TokenizerDefinition, tags: Sequence[str] = ()) -> None:
        backend = self._markup = definition.backend
        self._literal = tokenizers.Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step) is not None:
                setattr(self._literal, step, getattr(backend, step))
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.named_tokens = definition.named_tokens
        end = self.named_tokens.get("eos_token")
        self.end_id: int | None = None if end is None else backend.token_to_id(end)
        control = [t.content for t in added.values() if t.content in (*definition.control_tokens, *tags)]
        guarded = {id: t for id, t in added.items() if t.special or t.content in control}
        names = sorted((token.content for token in guarded.values()), key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.add_special_tokens(control)
        self._plain.encode_special_tokens = True
        self._alias_of, self._aliased_id = _add_aliases(
            self._plain, {} if backend.encode_special_tokens else guarded
        )
        self._decoder = backend.decoder or decoders.Fuse()
        description = json.loads(self._decoder.__getstate__())
        self._decodings = {step["type"] for step in description.get("decoders", [description])}
        self._bytes_by_id: dict[int, bytes] = {}

    def encode(self, text: str) -> list[int]:
        return _encode(self._plain, text)

    def encode_prompt(self, text: str) -> list[int]:
        ids = _encode(self._markup, text, whole_prompt=True)
        # A client that applied the chat template has typed the start token already.
        start = _encode(self._markup, "", whole_prompt=True)[:1]
        return ids[1:] if start and ids[:2] == start * 2 else ids

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        text = "".join(self._alias_of.get(piece, piece) if i % 2 else piece for i, piece in enumerate(pieces))
        return [self._aliased_id.get(id, id) for id in _encode(self._plain, text)]

    def encode_literal(self, text: str) -> list[int]:
        return _encode(self._literal, text)

    def encode_markup(self, text: str) -> list[int]:
        return _encode(self._markup, text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self._markup.decode(list(ids), skip_special_tokens=not special))

    def token_bytes(self, id: int) -> bytes:
        if (data := self._bytes_by_id.get(id)) is None:
            data = self._bytes_by_id[id] = self._decoded_alone(id)
        return data

    def _decoded_alone(self, id: int) -> bytes:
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
    named_tokens: Mapping[str, str] = {}
    end_id: int | None = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        return self.encode("".join(pieces))

    def encode_literal(self, text: str) -> list[int]:
        return self.encode(text)

    def encode_markup(self, text: str) -> list[int]:
        return self.encode(text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return b"".join(map(self.token_bytes, ids)).decode()

    def token_bytes(self, id: int) -> bytes:
        return b"%c" % (32 + id % 95)


def load_tokenizer(
    checkpoint: Checkpoint, random_weights: bool, tags: Sequence[str] = ()
) -> Tokenizer | None:
    """None for a checkpoint that has no tokenizer's files. `tags` stay text where special tokens do."""
    with _failures_named(f"the tokenizer of {checkpoint.name} is damaged"):
        if definition := read_tokenizer(checkpoint):
            return FileTokenizer(definition, tags)
    return ByteTokenizer() if random_weights else None
