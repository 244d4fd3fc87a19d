"""A prompt as rows of the model's input, which need not be tokens."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    inputs: Ints
    """[rows, width]: what the model embeds. A token id, say, or several ids whose embeddings add up."""
    keys: Ints
    """[rows, width]: equal only for rows of equal content. The inputs, unless they stand for something."""
    positions: Ints
    """[rows, axes], for RoPE. They need not follow a row's index in the cache."""
    last_visible: Ints
    """[rows]: the last row that each row sees. Itself, or the end of its bidirectional block."""
    vectors: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    """By row: what an encoder made, to be added to that row's embedding."""
    blocks: Mapping[int, NDArray[np.uint8]] = field(default_factory=dict)
    """By a bidirectional block's first row: the media that its rows are made from. Their keys cover it."""

    @staticmethod
    def causal(inputs: Ints, axes: int = 1) -> "Rows":
        index = np.arange(len(inputs), dtype=np.int64)
        return Rows(inputs, inputs, np.pad(index[:, None], ((0, 0), (0, axes - 1))), index)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def next_position(self) -> int:
        """Generated rows count on from here along the first axis, and are at 0 on the others."""
        return int(self.positions[:, 0].max()) + 1

    @property
    def is_token(self) -> NDArray[np.bool_]:
        """[rows]: False where the inputs only stand for something else, such as part of an image."""
        return (self.keys == self.inputs).all(axis=1)

    def extended(self, inputs: Ints) -> "Rows":
        steps = np.arange(len(inputs), dtype=np.int64)
        positions = np.zeros((len(inputs), self.positions.shape[1]), np.int64)
        positions[:, 0] = self.next_position + steps
        return Rows(
            np.concatenate([self.inputs, inputs]),
            np.concatenate([self.keys, inputs]),
            np.concatenate([self.positions, positions]),
            np.concatenate([self.last_visible, len(self) + steps]),
            self.vectors,
            self.blocks,
        )

    def can_cut(self, at: int) -> bool:
        """Whether the rows before `at` are complete without the rest."""
        return at == 0 or bool(self.last_visible[at - 1] < at)

    def chunk_end(self, start: int, budget: int) -> int:
        """The furthest cut within `budget` rows, or the end of a block that is longer."""
        end = min(start + budget, len(self))
        while end > start and not self.can_cut(end):
            end -= 1
        return end if end > start else int(self.last_visible[start]) + 1

    def page_keys(self, page_size: int, salt: bytes = b"") -> list[bytes]:
        """A key for each full page. It covers every row that the page's keys and values depend on."""
        content = np.concatenate([self.keys, self.positions, self.last_visible[:, None]], axis=1)
        if self.vectors:
            marks = np.zeros((len(self), 2), np.int64)
            for row, vector in self.vectors.items():
                marks[row] = np.frombuffer(
                    hashlib.blake2b(vector.tobytes(), digest_size=16).digest(), np.int64
                )
            content = np.concatenate([content, marks], axis=1)
        digest, hashed, keys = hashlib.blake2b(salt, digest_size=16), 0, []
        for end in range(page_size, len(self) + 1, page_size):
            reach = int(self.last_visible[end - 1]) + 1
            digest.update(content[hashed:reach].tobytes())
            keys.append(digest.digest() + end.to_bytes(4, "little"))
            hashed = reach
        return keys
