"""A prompt as the model takes it in. A token may be text, a frame of audio or a patch of a photo."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
KV = tuple[NDArray[np.uint8], ...]
"""A prompt's keys and values, from another engine: [tokens, bytes] for each rank."""


@dataclass(frozen=True)
class Tokens:
    inputs: Ints
    """[tokens, width]: what the model embeds. A token id, say, or several ids whose embeddings add up."""
    keys: Ints
    """[tokens, width]: equal only for tokens of equal content. The inputs, unless those are stand-ins."""
    positions: Ints
    """[tokens, axes], for RoPE. They need not follow a token's index in the cache."""
    last_visible: Ints
    """[tokens]: the last token that each token sees. Itself, or the end of its bidirectional block."""
    vectors: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    """By token: what an encoder made, to be added to that token's embedding."""
    blocks: Mapping[int, NDArray[np.uint8]] = field(default_factory=dict)
    """By a bidirectional block's first token: the media that it is made from. Its keys cover that."""

    @staticmethod
    def causal(inputs: Ints, axes: int = 1) -> "Tokens":
        index = np.arange(len(inputs), dtype=np.int64)
        positions = np.zeros((len(inputs), axes), np.int64)
        positions[:, 0] = index
        return Tokens(inputs, inputs, positions, index)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def next_position(self) -> int:
        """Generated tokens count on from here along the first axis, and are at 0 on the others."""
        return int(self.positions[:, 0].max()) + 1

    @property
    def is_token(self) -> NDArray[np.bool_]:
        """[tokens]: False where the inputs only stand for something else, such as part of an image."""
        return (self.keys == self.inputs).all(axis=1)

    def extended(self, inputs: Ints) -> "Tokens":
        steps = np.arange(len(inputs), dtype=np.int64)
        positions = np.zeros((len(inputs), self.positions.shape[1]), np.int64)
        positions[:, 0] = self.next_position + steps
        return Tokens(
            np.concatenate([self.inputs, inputs]),
            np.concatenate([self.keys, inputs]),
            np.concatenate([self.positions, positions]),
            np.concatenate([self.last_visible, len(self) + steps]),
            self.vectors,
            self.blocks,
        )

    def can_cut(self, at: int) -> bool:
        """Whether the tokens before `at` are complete without the rest."""
        return at == 0 or bool(self.last_visible[at - 1] < at)

    def is_causal(self, start: int, end: int) -> bool:
        """Whether these tokens include no part of a bidirectional block."""
        has_media = any(start <= first < end for first in self.blocks)
        return not has_media and bool((self.last_visible[start:end] == np.arange(start, end)).all())

    def chunk_end(self, start: int, budget: int) -> int:
        """The furthest end within `budget` tokens, or the end of a block that is longer."""
        end = min(start + budget, len(self))
        while end > start and not self.can_cut(end):
            end -= 1
        return end if end > start else int(self.last_visible[start]) + 1

    def page_keys(self, page_size: int, salt: bytes = b"") -> list[bytes]:
        """A key for each full page. It covers every token that the page's keys and values depend on."""
        content = np.concatenate([self.keys, self.positions, self.last_visible[:, None]], axis=1)
        if self.vectors:
            marks = np.zeros((len(self), 2), np.int64)
            for token, vector in self.vectors.items():
                marks[token] = np.frombuffer(
                    hashlib.blake2b(vector.tobytes(), digest_size=16).digest(), np.int64
                )
            content = np.concatenate([content, marks], axis=1)
        # The salt is hashed first, so that no salt can pass for a shorter one followed by tokens.
        digest, hashed, keys = hashlib.blake2b(hashlib.blake2b(salt).digest(), digest_size=16), 0, []
        for end in range(page_size, len(self) + 1, page_size):
            reach = int(self.last_visible[end - 1]) + 1
            digest.update(content[hashed:reach].tobytes())
            keys.append(digest.digest() + end.to_bytes(4, "little"))
            hashed = reach
        return keys
