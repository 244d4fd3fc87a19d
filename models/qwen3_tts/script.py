"""A checked speech call, which makes the engine's request for each part of its text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from omnihal.models.context import check_tokens
from omnihal.models.qwen3_tts.prompt import PromptLayout, Voicing
from omnihal.runtime.messages import Request
from omnihal.runtime.rows import Ints

BASE_FRAMES, FRAMES_PER_TOKEN = 100, 12
"""Bound a generation that misses its end. Prose takes about 4 frames a token, and digits about 10."""


@dataclass(frozen=True)
class Script:
    layout: PromptLayout
    voicing: Voicing
    template: Request
    """What every part shares, the seed included."""
    max_frames: int | None
    """The caller's bound on all the parts together."""
    max_context: int
    model_context: int

    def request(self, tokens: Sequence[int], alone: bool = True) -> Request:
        """For a part whose text is complete. It is `alone` if it is the whole text."""
        self.check(len(tokens))
        rows, cues = self.layout.rows(self.voicing, [*tokens, self.layout.end])
        return replace(
            self.template,
            prompt=rows,
            cues=_column([*cues, self.layout.pad]),
            max_outputs=self.frame_limit(len(tokens), alone),
            primer=self.voicing.ref_codes,
        )

    def live_request(self, tokens: Sequence[int]) -> Request | None:
        """For a part whose text goes on. None while the prompt needs more of it."""
        if self.voicing.text_first or len(tokens) < max(self.layout.text_in_prompt(self.voicing), 1):
            return None
        self.check(len(tokens))
        rows, cues = self.layout.rows(self.voicing, tokens)
        return replace(
            self.template, prompt=rows, cues=_column(cues), live=True, primer=self.voicing.ref_codes
        )

    def more_cues(self, tokens: Sequence[int], sent: int, last: bool) -> Ints:
        """For a live request that has had `sent` of the part's tokens."""
        self.check(len(tokens))
        return _column([*tokens[sent:], *([self.layout.end, self.layout.pad] if last else [])])

    def frame_limit(self, tokens: int, alone: bool) -> int:
        if alone and self.max_frames:
            return self.max_frames
        queued = max(-self.layout.text_in_prompt(self.voicing), 0)  # Of the reference's text.
        return min(self.template.max_outputs, BASE_FRAMES + queued + FRAMES_PER_TOKEN * tokens)

    def length(self, tokens: int) -> int:
        """The rows that a part of this many tokens takes before its frames can end."""
        return self.layout.length(self.voicing, tokens + 1)

    def check(self, tokens: int) -> None:
        what = "the text with its " + ("prompt" if self.voicing.ref_codes is None else "reference")
        check_tokens(what, self.length(tokens), self.max_context, self.model_context)


def _column(ids: Sequence[int]) -> Ints:
    return np.array(ids, np.int64).reshape(-1, 1)
