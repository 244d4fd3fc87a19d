"""The host's record of one request in the autoregressive stage."""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.extra_outputs import ExtraOutputs
from omnihal.runtime.messages import FinishReason, Output, Request
from omnihal.runtime.stages.autoregressive.constraint import Constraint
from omnihal.runtime.stages.autoregressive.grammars import is_slow
from omnihal.runtime.tokens import KV, Ints, Tokens


@dataclass
class KVReservation:
    """A later stage's hold on a prompt's pages, which outlasts the sequence."""

    tokens: int
    """Room for this many more tokens follows the prompt, in pages that no other request shares."""
    pages: list[int] = field(default_factory=list)
    """Filled in at the sequence's first output. The later stage releases them."""


@dataclass
class Restore:
    """Pages of an admitted sequence that are copied in, and not computed. They are known by their indices."""

    next: int
    end: int
    places: list[int]
    """What it holds of the host tier meanwhile."""
    transferred: KV | None
    """What to copy from, if not the host tier."""


class SequenceState:
    def __init__(
        self,
        id: int,
        request: Request,
        max_context: int,
        priority: float = 0,
        cache_scope: bytes | None = None,
        reservation: KVReservation | None = None,
    ) -> None:
        """The lowest `priority` is admitted first. Sequences with one `cache_scope` share cached pages."""
        self.id, self.request, self.priority = id, request, priority
        self.cache_scope, self.reservation = cache_scope, reservation
        self.max_outputs = min(request.max_outputs, max_context - len(request.prompt))
        self.min_outputs = request.min_outputs
        self.gives_each_output = request.streamed or request.watched or request.decode
        self._streamed_text, self._live = request.streamed_text, request.live
        # Hashed, so that neighbouring seeds give unrelated noise.
        self.seed = int.from_bytes(hashlib.blake2b(b"%d" % request.seed, digest_size=4).digest(), "little")
        self.first_position = request.prompt.next_position
        self.outputs: list[Ints] = []
        self.output_at: float | None = None
        """When the last of them was collected."""
        self.sampled = 0
        """Outputs that have been launched. Ahead of `outputs` by those in flight."""
        self.in_flight = 0
        """Launched batches that it is in, and that have yet to be collected."""
        self.finished = False
        self.constraint: Constraint | None = None
        self.masks_made = 1 if request.grammar and is_slow(request.grammar) else math.inf
        """A slow grammar's are made off the engine's thread, and the sequence sits out until each is."""
        self.furthest = 0
        """The end of the furthest chunk that has been launched. A preemption does not reset it."""
        self.prompt_extras: list[ExtraOutputs] = []
        self.extras: list[ExtraOutputs] = []
        self.cached_tokens = 0
        """These three wait for `take_output`."""
        self._taken = 0
        self.kept_count = 0
        """Ids in all of its `kept_tokens` so far."""

        self.tokens = request.prompt
        """What prefill runs: the prompt and, after a preemption, the outputs so far."""
        self.page_keys: list[bytes] = []
        self.slot = 0
        """0 while it is not running."""
        self.pages: list[int] = []
        self.source_pages: list[int] = []
        self.awaits_source = False
        """It has been admitted, and the encoder has yet to be launched for its `source_pages`."""
        self.computed = 0
        """Tokens whose keys and values are in the pages, once the launched steps have run."""
        self.unfilled = 0
        """How many of `tokens` prefill has yet to launch. 0 while it decodes or is not running."""
        self.validated = 0
        """The validated length: tokens whose KV has given finite logits, and so holds no NaN."""
        self.pages_on_device = 0
        """How many of `pages` the slot table knows."""
        self.slot_is_stale = False
        """A check of drafts has left the slot's last output, or what its penalties count, out of date."""

    @property
    def paused(self) -> bool:
        """The streamed text token or the slow mask for its next step has yet to come."""
        return (self._live and self.sampled > len(self._streamed_text)) or self.sampled >= self.masks_made

    @property
    def first_needed(self) -> int:
        """The first of `tokens` whose result is wanted, and that therefore cannot come from the cache."""
        if self.request.output_options.of_prompt and self.furthest < len(self.request.prompt):
            return self.furthest
        return len(self.tokens) - 1

    @property
    def is_masked(self) -> bool:
        """The next output to be launched is sampled under a mask, after the forward pass."""
        return self.constraint is not None and self.constraint.applies_to(self.sampled)

    @property
    def saves_activations(self) -> bool:
        """The logits or hidden state of its next output are needed after the forward pass."""
        return self.is_masked or self.request.output_options.of_outputs

    @property
    def mask_is_stale(self) -> bool:
        """The output before its latest launch has yet to reach the constraint, and may change the mask."""
        return len(self.outputs) < self.sampled - 1 and not (self.constraint and self.constraint.is_settled)

    @property
    def mask(self) -> NDArray[np.int32]:
        assert self.constraint is not None and not self.mask_is_stale
        return self.constraint.mask

    def feed(self, streamed_text: Ints, max_outputs: int | None, min_outputs: int | None) -> None:
        self._streamed_text = np.concatenate([self._streamed_text, streamed_text])
        if max_outputs is not None:
            self._live, self.max_outputs = False, min(self.max_outputs, max_outputs)
        if min_outputs is not None:
            self.min_outputs = min_outputs

    def take_output(self, reason: FinishReason | None) -> Output:
        """All that has come since the last call."""
        ids, self._taken = np.array(self.outputs[self._taken :]), len(self.outputs)
        if not (self.extras or self.prompt_extras or self.cached_tokens):
            return Output(self.id, ids, None, reason)
        extras, of_prompt = ExtraOutputs.join(self.extras), ExtraOutputs.join(self.prompt_extras)
        output = Output(self.id, ids, None, reason, extras, of_prompt, self.cached_tokens)
        self.extras, self.prompt_extras, self.cached_tokens = [], [], 0
        return output

    def next_streamed_token(self) -> Ints:
        """It goes in with the latest output."""
        return self._streamed_text[min(self.sampled, len(self._streamed_text)) - 1]

    def known_tokens(self) -> Tokens:
        outputs = self.outputs[: len(self._streamed_text)] if self._live else self.outputs
        if not outputs:
            return self.request.prompt
        streamed_text = self._streamed_text[np.arange(len(outputs)).clip(max=len(self._streamed_text) - 1)]
        return self.request.prompt.extended(np.concatenate([streamed_text, np.array(outputs)], axis=1))
