"""A checked speech call, which makes the engine's request for each part of its text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from omnihal.models.context import check_tokens
from omnihal.models.protocols.speech import Clone
from omnihal.models.qwen3_tts.live_tokens import LiveTokens
from omnihal.models.qwen3_tts.prompt import PromptLayout, Voicing
from omnihal.runtime.messages import Request
from omnihal.runtime.tokens import Ints

BASE_FRAMES, FRAMES_PER_TOKEN = 100, 12
"""Bound speech that misses its end. Prose takes about 4 frames a token, and digits about 10."""
OFFICIAL_MIN_FRAMES = 2
NEVER = 2**31
"""A `min_frames` that no request reaches."""


@dataclass(frozen=True)
class Script:
    layout: PromptLayout
    voicing: Voicing
    template: Request
    """What every part shares, the seed included."""
    min_frames: int | None
    """The caller's least length of each part. With None, a part cannot end until its text has been read."""
    max_frames: int | None
    """The caller's bound on all the parts together."""
    max_context: int
    model_context: int

    def with_clone(self, clone: Clone) -> "Script":
        vectors = dict.fromkeys(self.voicing.vectors, clone.embedding)
        codes = None if self.voicing.ref_codes is None else clone.codes
        return replace(self, voicing=replace(self.voicing, vectors=vectors, ref_codes=codes))

    def encode(self, text: str) -> list[int]:
        return self.layout.encode(text)

    def live_tokenizer(self) -> LiveTokens:
        return LiveTokens(self.encode)

    def request(self, tokens: Sequence[int], alone: bool = True) -> Request:
        """For a part whose text is complete. It is `alone` if it is the whole text."""
        self.check(len(tokens))
        prompt, streamed_text = self.layout.tokens(self.voicing, [*tokens, self.layout.end])
        return replace(
            self.template,
            prompt=prompt,
            streamed_text=_column([*streamed_text, self.layout.pad]),
            min_outputs=self.least_frames(len(tokens)),
            max_outputs=self.most_frames(len(tokens), alone),
            primer=self.voicing.ref_codes,
        )

    def live_request(self, tokens: Sequence[int]) -> Request | None:
        """For a part whose text is still arriving. None while the prompt needs more of it."""
        if self.voicing.text_first or len(tokens) < max(self.layout.text_in_prompt(self.voicing), 1):
            return None
        self.check(len(tokens))
        prompt, streamed_text = self.layout.tokens(self.voicing, tokens)
        return replace(
            self.template,
            prompt=prompt,
            streamed_text=_column(streamed_text),
            live=True,
            min_outputs=self.min_frames or NEVER,  # The part's last tokens bring the real number.
            primer=self.voicing.ref_codes,
        )

    def more_streamed_text(self, tokens: Sequence[int], sent: int, last: bool) -> Ints:
        """For a live request that has had `sent` of the part's tokens."""
        self.check(len(tokens))
        return _column([*tokens[sent:], *([self.layout.end, self.layout.pad] if last else [])])

    def least_frames(self, tokens: int) -> int:
        """The frames that a part of this many text tokens makes before it may end.

        Each frame reads one of the tokens that the prompt does not hold, and the end-of-text mark is one.
        """
        unread = 0 if self.voicing.text_first else tokens + 1 - self.layout.text_in_prompt(self.voicing)
        return self.min_frames or max(unread, OFFICIAL_MIN_FRAMES)

    def most_frames(self, tokens: int, alone: bool) -> int:
        """The frames after which a part of this many text tokens is cut off."""
        if alone and self.max_frames:
            return self.max_frames
        unread_ref_text = max(-self.layout.text_in_prompt(self.voicing), 0)
        asked = 0 if self.min_frames in (None, NEVER) else self.least_frames(tokens)
        expected = max(unread_ref_text + FRAMES_PER_TOKEN * tokens, asked)
        return min(self.template.max_outputs, BASE_FRAMES + expected)

    def length(self, tokens: int) -> int:
        """The positions of the context that a part takes by the time its text tokens have all been read."""
        return self.layout.length(self.voicing, tokens + 1)

    def check(self, tokens: int) -> None:
        what = "the text with its " + ("prompt" if self.voicing.ref_codes is None else "reference")
        check_tokens(what, self.length(tokens), self.max_context, self.model_context)


def _column(ids: Sequence[int]) -> Ints:
    return np.array(ids, np.int64).reshape(-1, 1)
