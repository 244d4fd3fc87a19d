"""Decides which sequences run in each step: admission, page growth and preemption. No device work."""

import bisect
from dataclasses import replace
from typing import NamedTuple

from omnihal.platforms.fallbacks import warn_once
from omnihal.runtime.kv.host_tier import HostTier
from omnihal.runtime.kv.page_pool import PagePool
from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.sequence import Restore, SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import Chunk, share_budget, token_budget
from omnihal.runtime.token_counts import TokenCounts
from omnihal.runtime.tokens import Ints


class Schedule(NamedTuple):
    """One step: a token of each decoding sequence, and chunks of prompts."""

    decodes: list[SequenceState]
    chunks: list[Chunk]

    @property
    def sequences(self) -> list[SequenceState]:
        return self.decodes + [chunk.sequence for chunk in self.chunks]

    @property
    def sampling(self) -> list[SequenceState]:
        """Those that get an output."""
        return self.decodes + [chunk.sequence for chunk in self.chunks if chunk.is_last]


class Scheduler:
    """Admits by priority. When pages run out, the youngest sequence gives way, and is resumed later.

    With overlap, a step may be in flight for a sequence that has already stopped. That step writes only to
    the sequence's own slot and to a page position past its end, and both stay its own until it completes.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.host = HostTier(limits.host_pages)
        self.pool = self._new_pool()
        self.free_slots = list(range(limits.max_batch, 0, -1))
        self.waiting: list[SequenceState] = []  # By priority.
        self.running: list[SequenceState] = []  # Oldest first, with the finished that await a step.
        self.restoring: dict[SequenceState, Restore] = {}  # Of the running, those whose prefill must wait.
        self._coming: dict[bytes, SequenceState] = {}  # By a page's key, the prefill that will publish it.
        self._has_just_decoded = False
        self.shares_device = False
        """Another model of the worker has work."""
        self.preemptions = 0
        self.cached_tokens = self.restored_tokens = 0
        self.counts = TokenCounts()

    @property
    def is_empty(self) -> bool:
        all_back = self.pool.free == self.pool.total and len(self.free_slots) == self.limits.max_batch
        all_back &= self.host.pool.free == self.host.pool.total
        return all_back and not (self.waiting or self.running or self._coming)

    @property
    def is_crowded(self) -> bool:
        """A sequence that could go on has yet to be admitted."""
        return any(not sequence.paused for sequence in self.waiting)

    def add(self, sequence: SequenceState) -> None:
        if sequence.request.kv:  # Senders may outrun this engine, and fill the host's memory.
            queued = sum(len(s.request.kv[0]) for s in (*self.waiting, sequence) if s.request.kv)
            if queued > self.pool.total * self.limits.page_size:
                warn_once("more kv is queued than the pool holds, so some prompts are computed here")
                sequence.request = replace(sequence.request, kv=None)
        self._update_tokens(sequence)
        self._enqueue(sequence)

    def feed(
        self, sequence: SequenceState, streamed_text: Ints, max_outputs: int | None, min_outputs: int | None
    ) -> None:
        was_paused = sequence.paused
        sequence.feed(streamed_text, max_outputs, min_outputs)
        if was_paused and not sequence.slot:
            self._update_tokens(sequence)

    def schedule(self) -> Schedule:
        """The next step. Its sequences have their slots and pages, whether or not it is launched."""
        while not self._grow(decodes := self._decoding()):
            if any(sequence.in_flight for sequence in self.running):
                return Schedule([], [])  # What completes may free pages, and a victim needs all its outputs.
            self.preempt(self.running[-1])
        self._admit()
        prompts = [s for s in self.running if s.unfilled and not (s.finished or s.awaits_source)]
        prompts = [s for s in prompts if s not in self.restoring]
        if not prompts:
            return Schedule(decodes, [])
        chunks = share_budget(token_budget(self.limits, decodes, len(prompts), self.shares_device), prompts)
        if chunks[0].is_causal and self.limits.packs:
            return Schedule(decodes, chunks)
        # A bidirectional block, or a prompt with a source, runs alone and so takes turns with decoding.
        return Schedule(decodes, []) if decodes and not self._has_just_decoded else Schedule([], chunks[:1])

    def launched(self, schedule: Schedule) -> None:
        self._has_just_decoded = bool(schedule.decodes)
        for sequence in schedule.decodes:
            sequence.computed += 1
            sequence.in_flight += 1
            sequence.sampled += 1
        for chunk in schedule.chunks:
            sequence = chunk.sequence
            sequence.computed, sequence.unfilled = chunk.end, len(sequence.tokens) - chunk.end
            sequence.furthest = max(sequence.furthest, chunk.end)
            sequence.in_flight += 1
            sequence.sampled += chunk.is_last

    def restored(self, sequence: SequenceState, pages: int, goes_on: bool) -> None:
        """The copy of its next pages has been launched. Unless it `goes_on`, the rest are computed."""
        restore = self.restoring[sequence]
        restore.next += pages
        if restore.next == restore.end or not goes_on:
            self._end_restore(sequence)
            tokens = self._whole_pages(sequence, restore.next) * self.limits.page_size - sequence.computed
            self.restored_tokens += tokens
            self._skip(sequence, tokens)

    def accept(self, sequence: SequenceState, output: Ints) -> None:
        """Takes an output that was sampled from finite logits.

        Only that makes pages fit for reuse: one token's NaN spreads to the tokens before it in its chunk.
        """
        ends_prefill = not sequence.validated
        sequence.validated = len(sequence.request.prompt) + len(sequence.outputs)
        sequence.outputs.append(output)
        if ends_prefill:
            if len(sequence.outputs) == 1:
                self.counts.prompt += len(sequence.request.prompt)
            self._publish(sequence)
            if sequence.reservation:
                sequence.reservation.pages = self.pool.acquire(sequence.pages, 0) or []

    def completed(self, sequence: SequenceState) -> None:
        """A step that the sequence was in has been collected."""
        sequence.in_flight -= 1
        if sequence.finished and not sequence.in_flight:
            self._release(sequence)

    def finish(self, sequence: SequenceState) -> None:
        sequence.finished = True
        if not sequence.slot:
            self.waiting.remove(sequence)
            return
        self._end_restore(sequence)
        self._cache_pages(sequence)  # At once, since a follow-up may come before the step in flight ends.
        if not sequence.in_flight:
            self._release(sequence)

    def preempt(self, sequence: SequenceState) -> None:
        if self.limits.host_pages and sequence.cache_scope is None:  # Only it can find its pages again.
            sequence.cache_scope = b"preempted %d" % self.preemptions
        self._end_restore(sequence)
        self._cache_pages(sequence)
        self._release(sequence)
        self._enqueue(sequence)
        self.preemptions += 1

    def resize(self, limits: Limits) -> None:
        """Moves to an empty pool of another size. Nothing may be in flight, and no page reserved."""
        for sequence in self.running[::-1]:
            self.preempt(sequence)
        self.limits = limits
        self.forget_pages()

    def forget_pages(self) -> None:
        """For when the pool's memory is given up, and nothing runs. The host keeps what has reached it."""
        self.host.drop_unsaved()
        self.pool = self._new_pool()

    def _new_pool(self) -> PagePool:
        return PagePool(self.limits.pages, self.host.keep if self.limits.host_pages else None)

    def _decoding(self) -> list[SequenceState]:
        decodes = [
            s
            for s in self.running
            if not (s.finished or s.unfilled or s.paused) and s.sampled < s.max_outputs
        ]
        if (stages := self.limits.pipeline_stages) == 1:
            return decodes
        # A sequence's next input comes back from the last stage. Equal batches keep every stage busy.
        return [s for s in decodes if not s.in_flight][: -(-len(decodes) // stages)]

    def _grow(self, decodes: list[SequenceState]) -> bool:
        """Gives each sequence a place for its next token, and says whether the pool had enough."""
        size = self.limits.page_size
        for sequence in decodes:
            if sequence.computed == len(sequence.pages) * size:
                if (page := self.pool.acquire((), 1)) is None:
                    return False
                sequence.pages += page
        return True

    def _admit(self) -> None:
        """No sequence overtakes one that waits for a slot or for pages."""
        size, place = self.limits.page_size, 0
        while place < len(self.waiting) and self.free_slots:
            sequence = self.waiting[place]
            reusable = sequence.page_keys[: sequence.first_needed // size]
            shared = self.pool.match(reusable)
            if sequence.paused or self._awaits_prefix(reusable[len(shared) :]):
                place += 1
                continue
            del shared[self._whole_pages(sequence, len(shared)) :]
            places = self.host.hold(reusable[len(shared) :])  # First, since taking pages evicts others to it.
            room = len(sequence.tokens) + (sequence.reservation.tokens if sequence.reservation else 0)
            fresh = self.limits.pages_for(room) - len(shared)
            source = self.limits.source_pages
            if (pages := self.pool.acquire(shared, fresh, headroom=len(self.running) + source)) is None:
                self.host.pool.release(places)
                return
            sequence.source_pages, sequence.awaits_source = self.pool.acquire((), source) or [], bool(source)
            sequence.pages, sequence.slot = pages, self.free_slots.pop()
            self._skip(sequence, len(shared) * size)
            self._begin_restore(sequence, len(shared), places)
            self._coming.update(dict.fromkeys(sequence.page_keys[len(shared) :], sequence))
            self.running.append(self.waiting.pop(place))

    def _whole_pages(self, sequence: SequenceState, most: int) -> int:
        """Up to that many of its first pages, so that they split no bidirectional block."""
        return next(n for n in range(most, -1, -1) if sequence.tokens.can_cut(n * self.limits.page_size))

    def _skip(self, sequence: SequenceState, tokens: int) -> None:
        """Its pages hold that many more tokens, with no prefill."""
        sequence.computed += tokens
        sequence.unfilled = len(sequence.tokens) - sequence.computed
        self.cached_tokens += tokens
        if not sequence.furthest:  # After a preemption, it finds the pages that it computed itself.
            sequence.cached_tokens = sequence.computed

    def _begin_restore(self, sequence: SequenceState, start: int, places: list[int]) -> None:
        """From the host tier or from the request's own `kv`, whichever reaches further."""
        kv, on_host = sequence.request.kv, start + len(places)
        sent = min(len(kv[0]), sequence.first_needed) // self.limits.page_size if kv else 0
        if kv:  # It may be gigabytes, which are not worth holding for a preemption.
            sequence.request = replace(sequence.request, kv=None)
        if (end := self._whole_pages(sequence, max(on_host, sent))) > start:
            self.restoring[sequence] = Restore(start, end, places, kv if sent > on_host else None)
        else:
            self.host.pool.release(places)

    def _end_restore(self, sequence: SequenceState) -> None:
        if restore := self.restoring.pop(sequence, None):
            self.host.pool.release(restore.places)

    def _awaits_prefix(self, missing: list[bytes]) -> bool:
        """Whether to wait for a running prefill that will publish the first of a prompt's `missing` pages.

        It does so only at its end, so a short prompt does not wait for one that is over twice as long.
        """
        prefill = self._coming.get(missing[0]) if missing else None
        return prefill is not None and prefill.unfilled <= 2 * (len(missing) + 1) * self.limits.page_size

    def _enqueue(self, sequence: SequenceState) -> None:
        bisect.insort(self.waiting, sequence, key=lambda each: each.priority)

    def _update_tokens(self, sequence: SequenceState) -> None:
        sequence.tokens = sequence.known_tokens()
        if sequence.cache_scope is not None:
            sequence.page_keys = sequence.tokens.page_keys(self.limits.page_size, sequence.cache_scope)

    def _cache_pages(self, sequence: SequenceState) -> None:
        """Publishes the pages of its outputs too."""
        self._update_tokens(sequence)
        self._publish(sequence)

    def _publish(self, sequence: SequenceState) -> None:
        for key in self._coming.keys() & sequence.page_keys:
            del self._coming[key]
        keys = sequence.page_keys[: sequence.validated // self.limits.page_size]
        for page, key in zip(sequence.pages, keys, strict=False):
            self.pool.publish(page, key)

    def _release(self, sequence: SequenceState) -> None:
        self.pool.release(sequence.pages + sequence.source_pages)
        self.free_slots.append(sequence.slot)
        self.running.remove(sequence)
        sequence.pages, sequence.source_pages, sequence.slot = [], [], 0
        sequence.computed = sequence.unfilled = sequence.validated = sequence.pages_on_device = 0
        sequence.slot_is_stale = False
