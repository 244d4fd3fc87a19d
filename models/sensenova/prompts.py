"""The model's prompts as tokens. What users write stays text, but for the placeholders of their images."""

import itertools
import re
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from omnihal.models.photos import PLACEHOLDER
from omnihal.models.sensenova.inputs import Input
from omnihal.models.tokenizer import ByteTokenizer, Tokenizer
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.tokens import Ints, Tokens

Piece = str | int | Input
"""Text, a token, or an image."""

ROLES = ("system", "user", "assistant")
_MARKS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<img>", "</img>")
_ANY_MARK = re.compile(f"({'|'.join(map(re.escape, _MARKS))})")
_THINK_MARK = re.compile("(</?think>)")
_BYTES_PER_TOKEN = 5


def grid(rows: int, columns: int) -> Ints:
    """[rows x columns, 3]: the positions of an image's tokens, at time 0."""
    return np.indices((1, rows, columns), np.int64).reshape(3, -1).T


def with_images(text: str, images: Sequence[Input]) -> list[Piece]:
    """Images that have no placeholder come before the text."""
    if not images:
        return [text]
    if (placed := text.count(PLACEHOLDER)) > len(images):
        raise InvalidRequest(f"the prompt has {PLACEHOLDER} {placed} times, for {len(images)} of them")
    if placed == 0 and len(images) > 1:
        text = "".join(f"Image-{n}:{PLACEHOLDER}\n" for n in range(1, len(images) + 1)) + text
    else:
        text = f"{PLACEHOLDER}\n" * (len(images) - placed) + text
    first, *rest = text.split(PLACEHOLDER)
    pieces: list[Piece] = [first]
    for image, after in zip(images, rest, strict=True):
        pieces += [image, after]
    return pieces


class Prompts:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        # SenseNova's own system message, word for word: the checkpoints draw after these very tokens.
        self._system = (files(__package__) / "system_message.txt").read_text("utf-8").removesuffix("\n")
        encoded = {mark: tokenizer.encode_markup(mark) for mark in _MARKS}
        if isinstance(tokenizer, ByteTokenizer):  # Random weights get a prompt of a realistic length.
            self._system = self._system[::_BYTES_PER_TOKEN]
        elif missing := [mark for mark, ids in encoded.items() if len(ids) != 1]:
            raise CheckpointError(f"the model's tokenizer lacks the token {missing[0]}")
        self._ids = {mark: ids[0] for mark, ids in encoded.items() if len(ids) == 1}

    def ids_of(self, *marks: str) -> frozenset[int]:
        return frozenset(self._ids[mark] for mark in marks if mark in self._ids)

    def chat(self, turns: Sequence[tuple[str, str, Sequence[Input]]]) -> Tokens:
        """A turn is its role, text and images."""
        said = [
            (role, self._markup(text, _THINK_MARK) if role == "assistant" else with_images(text, images))
            for role, text, images in turns
        ]
        return self._conversation(said, "")

    def to_draw(self, prompt: str, images: Sequence[Input], think: bool) -> Tokens:
        turns = [("system", self._markup(self._system)), ("user", with_images(prompt, images))]
        return self._conversation(turns, "<think>\n" if think else "<think>\n\n</think>\n\n<img>")

    def unprompted(self, images: Sequence[Input]) -> Tokens:
        """What guidance steers away from."""
        return self._conversation([("user", images)], "<img>")

    @property
    def after_thought(self) -> Ints:
        return self._tokens(self._markup("\n\n<img>")).inputs

    def _conversation(self, turns: Sequence[tuple[str, Sequence[Piece]]], opening: str) -> Tokens:
        pieces: list[Piece] = []
        for role, said in turns:
            pieces += self._markup(f"<|im_start|>{role}\n")
            for piece in said:
                framed = isinstance(piece, Input)
                pieces += [*self._markup("<img>"), piece, *self._markup("</img>")] if framed else [piece]
            pieces += self._markup("<|im_end|>\n")
        return self._tokens(pieces + self._markup(f"<|im_start|>assistant\n{opening}"))

    def _markup(self, text: str, marks: re.Pattern[str] = _ANY_MARK) -> list[Piece]:
        return [self._ids.get(part, part) if i % 2 else part for i, part in enumerate(marks.split(text))]

    def _tokens(self, pieces: Sequence[Piece]) -> Tokens:
        """Adjacent texts are tokenised as one. An image's tokens share one time, and see each other."""
        runs: list[tuple[Ints, ...]] = []
        blocks, count, time = {}, 0, 0
        for run in self._tokenised(pieces):
            if isinstance(run, Input):
                blocks[count], keys = run.pixels, run.keys.reshape(-1, 1)
                inputs, positions = np.zeros_like(keys), grid(*run.keys.shape)
                last_visible = np.full(len(keys), len(keys) - 1)
            else:
                inputs = keys = np.array(run, np.int64)[:, None]
                last_visible = np.arange(len(run))
                positions = last_visible[:, None] * np.array([1, 0, 0])
            runs.append((inputs, keys, positions + np.array([time, 0, 0]), last_visible + count))
            count, time = count + len(keys), time + int(positions[-1, 0]) + 1
        inputs, keys, positions, last_visible = map(np.concatenate, zip(*runs, strict=True))
        if inputs.max() >= self._vocabulary:
            raise CheckpointError("the checkpoint's tokenizer gives ids that its embedding lacks")
        return Tokens(inputs, keys, positions, last_visible, blocks=blocks)

    def _tokenised(self, pieces: Sequence[Piece]) -> list[list[int] | Input]:
        """The images, and the ids between them."""
        ids: list[int] = []
        runs: list[list[int] | Input] = [ids]
        for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            for piece in ["".join(map(str, group))] if is_text else group:
                if isinstance(piece, Input):
                    runs += [piece, ids := []]
                else:
                    ids += self._tokenizer.encode_literal(piece) if isinstance(piece, str) else [piece]
        return [run for run in runs if run]
