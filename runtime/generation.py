"""The host's record of one request in the autoregressive stage."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.grammars import Matcher
from omnihal.runtime.messages import Request
from omnihal.runtime.readings import Readings
from omnihal.runtime.rows import Ints, Rows


@dataclass
class Loan:
    """A later stage's hold on a prompt's pages."""

    rows: int
    """How many more they must have room for. Those lie in pages that no other request shares."""
    follows: bool
    """The borrower holds other pages already."""
    pages: list[int] = field(default_factory=list)
    """Referenced at the generation's first output. The borrower releases them."""


class Generation:
    def __init__(
        self, id: int, request: Request, max_context: int, hands_on: bool = False, loan: Loan | None = None
    ) -> None:
        """With `hands_on` it reuses the pages of the same id's generations, even with no prefix cache.

        With that or a loan it reuses no other request's: their rounding would make a seed's result vary.
        """
        self.id, self.request, self.hands_on, self.loan = id, request, hands_on, loan
        self.max_outputs = min(request.max_outputs, max_context - len(request.prompt))
        self._cues, self._live = request.cues, request.live
        # Hashed, so that neighbouring seeds give unrelated noise.
        self.seed = int.from_bytes(hashlib.blake2b(b"%d" % request.seed, digest_size=4).digest(), "little")
        self.first_position = request.prompt.next_position
        self.outputs: list[Ints] = []
        self.drawn = 0
        """Outputs that have been launched. Ahead of `outputs` by those in flight."""
        self.in_flight = 0
        self.finished = False
        self.matcher: Matcher | None = None
        self.furthest = 0
        """The end of the furthest chunk that has been launched. A preemption does not reset it."""
        self.prompt_readings: list[Readings] = []
        """From the chunks that have landed, until the first output takes them."""

        self.rows = request.prompt
        """What prefill runs: the prompt and, after a preemption, the outputs so far."""
        self.page_keys: list[bytes] = []
        self.slot = 0
        """0 while it is not running."""
        self.pages: list[int] = []
        self.computed = 0
        """Rows whose keys and values are in the pages, once the launched steps have run."""
        self.sound = 0
        """Rows in the pages that an output has shown to hold no NaN. 0 until prefill's draw has landed."""
        self.pages_on_device = 0
        """How many of `pages` the slot table knows."""

    @property
    def prefilling(self) -> bool:
        return self.computed < len(self.rows)

    @property
    def paused(self) -> bool:
        """Its next row's cue has yet to come."""
        return self._live and self.drawn > len(self._cues)

    @property
    def first_unread(self) -> int:
        """The first of `rows` that must run for what it gives, and so cannot come from the prefix cache."""
        if self.request.wanted.of_prompt and self.furthest < len(self.request.prompt):
            return self.furthest
        return len(self.rows) - 1

    @property
    def needs_draw_kept(self) -> bool:
        return self.matcher is not None or self.request.wanted.of_outputs

    @property
    def mask_is_stale(self) -> bool:
        """The output before its latest launch has yet to reach the matcher."""
        return self.matcher is not None and len(self.outputs) < self.drawn - 1

    @property
    def mask(self) -> NDArray[np.int32]:
        assert self.matcher is not None and not self.mask_is_stale
        return self.matcher.mask

    def feed(self, cues: Ints, max_outputs: int | None) -> None:
        self._cues = np.concatenate([self._cues, cues])
        if max_outputs is not None:
            self._live, self.max_outputs = False, min(self.max_outputs, max_outputs)

    def cue(self, output: int) -> Ints:
        return self._cues[min(output, len(self._cues) - 1)]

    def known_rows(self) -> Rows:
        outputs = self.outputs[: len(self._cues)] if self._live else self.outputs
        if not outputs:
            return self.request.prompt
        cues = np.stack([self.cue(index) for index in range(len(outputs))])
        return self.request.prompt.extended(np.concatenate([cues, np.stack(outputs)], axis=1))
