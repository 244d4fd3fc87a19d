"""Which ids a text request may sample next: its grammar, its banned ids, and its least length."""

import copy
from collections import defaultdict, deque
from functools import cache

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Request
from omnihal.runtime.stages.autoregressive.grammars import Matcher, mask_words


def grammar_failed(cause: object) -> InvalidRequest:
    return InvalidRequest(f"the reply cannot follow its constraint: {cause}")


@cache
def everything(vocabulary: int) -> NDArray[np.int32]:
    """One array for all requests, which is how `MaskedSampling` knows that the device has it already."""
    return np.packbits(np.arange(32 * mask_words(vocabulary)) < vocabulary, bitorder="little").view(np.int32)


class Constraint:
    """Follows a sequence's outputs on the host, so a preemption leaves it alone."""

    def __init__(self, request: Request, vocabulary: int, matcher: Matcher | None) -> None:
        self._request, self._vocabulary, self._matcher = request, vocabulary, matcher
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in request.banned:
            self._banned_after[tuple(before)].append(last)
        self._ever = everything(vocabulary)
        if never := self._banned_after.pop((), []):
            self._ever = self._ever & ~self._bits(never)
        self._run_lengths = {len(before) for before in self._banned_after}
        longest = max(self._run_lengths, default=0)
        self._recent = deque(request.prompt.inputs[:, 0][-longest:].tolist() if longest else (), longest)
        self._held_outputs = max(request.min_outputs, bool(request.banned_first))
        self._lasts = bool(matcher) or _has_lasting_need(request)
        self._outputs = 0
        self.mask = self._next_mask()
        """Bit `id % 32` of word `id // 32` is set if that id may come next."""

    @staticmethod
    def is_needed(request: Request) -> bool:
        return bool(request.banned_first or request.min_outputs) or _has_lasting_need(request)

    @property
    def is_settled(self) -> bool:
        """The mask holds for every later output too."""
        return not (self._matcher or self._run_lengths) and self._outputs >= self._held_outputs

    def applies_to(self, output: int) -> bool:
        """Whether that output needs a masked sample. Once the least length is reached, none may."""
        return self._lasts or output < self._held_outputs

    def fork(self) -> "Constraint":
        """One that can follow other outputs from here."""
        twin = copy.copy(self)
        twin._recent, twin._matcher = self._recent.copy(), copy.copy(self._matcher)
        return twin

    def advance(self, id: int) -> bool:
        """Takes an output that is not a stop. True if it completes a grammar that allows no more."""
        if self.is_settled:
            return False
        self._outputs += 1
        self._recent.append(id)
        if self._matcher:
            try:
                self._matcher.advance(id)
            except Exception as error:
                raise grammar_failed(error) from None
            if self._matcher.exhausted:
                return True
        # A mask that stays the same array is not uploaded again.
        changes = self._matcher or self._run_lengths or self._outputs in (1, self._request.min_outputs)
        if changes and self.applies_to(self._outputs) and self._outputs < self._request.max_outputs:
            self.mask = self._next_mask()
        return False

    def _next_mask(self) -> NDArray[np.int32]:
        request, recent = self._request, tuple(self._recent)
        allowed = self._matcher.mask & self._ever if self._matcher else self._ever
        banned = [id for n in self._run_lengths for id in self._banned_after.get(recent[-n:], ())]
        if self._outputs == 0:
            banned += request.banned_first
        if banned:
            allowed = allowed & ~self._bits(banned)
        if not allowed.any():
            raise InvalidRequest("every token that could come next is banned by generation_config.json")
        if self._outputs < request.min_outputs:
            going_on = allowed & ~self._bits(list(request.stop_ids))
            return going_on if going_on.any() else allowed  # A grammar that is complete may end early.
        return allowed

    def _bits(self, ids: list[int]) -> NDArray[np.int32]:
        array = np.asarray(ids, np.int64)
        flags = np.zeros(32 * mask_words(self._vocabulary), np.bool_)
        flags[array[array < self._vocabulary]] = True
        return np.packbits(flags, bitorder="little").view(np.int32)


def _has_lasting_need(request: Request) -> bool:
    """Only a masked sample applies min_p and adjustments and saves the kept ids, though they need no mask."""
    kept = request.output_options.kept_tokens
    return bool(request.banned or request.sampling[0].min_p or request.adjustments or kept)
