"""Decides which generations run: admission, chunked prefill, page growth and preemption. No device work."""

from collections import deque
from dataclasses import dataclass

from omnihal.runtime.generation import Generation
from omnihal.runtime.page_pool import PagePool
from omnihal.runtime.rows import Ints
from omnihal.runtime.settings import Limits


@dataclass(frozen=True)
class Chunk:
    generation: Generation
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.generation.rows)


class Scheduler:
    """First come, first served. When pages run out, the youngest gives way and is computed again later.

    With overlap, a step may be in flight for a generation that has already stopped. That step writes only
    to the generation's own slot and to a page position past its end, and both stay its own until it lands.
    """

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.limits, self._prefix_cache = limits, prefix_cache
        self.pool = PagePool(limits.pages)
        self.free_slots = list(range(limits.max_batch, 0, -1))
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # Oldest first, with the finished that await a step.
        self.preemptions = 0
        self.cached_rows = 0

    def add(self, generation: Generation) -> None:
        self._prepare(generation)
        place = len(self.waiting)
        if generation.request.continues:
            newcomers = (i for i, g in enumerate(self.waiting) if not (g.request.continues or g.furthest))
            place = next(newcomers, place)
        self.waiting.insert(place, generation)

    def feed(self, generation: Generation, cues: Ints, max_outputs: int | None) -> None:
        was_paused = generation.paused
        generation.feed(cues, max_outputs)
        if was_paused and not generation.slot:
            self._prepare(generation)

    @property
    def next_waiting(self) -> Generation | None:
        """A loan that follows another goes first, since the others may wait for its borrower's pages."""
        if not self.waiting:
            return None
        lender = next((g for g in self.waiting if g.loan and g.loan.follows), None)
        return lender or next((g for g in self.waiting if not g.paused), None)

    def _prepare(self, generation: Generation) -> None:
        generation.rows = generation.known_rows()
        if generation.hands_on:
            generation.page_keys = generation.rows.page_keys(self.limits.page_size, b"%d" % generation.id)
        elif self._prefix_cache and not generation.loan:
            generation.page_keys = generation.rows.page_keys(self.limits.page_size)

    def next_chunk(self) -> Chunk | None:
        """The next piece of prefill. One prompt runs at a time, so that the next can reuse its pages."""
        generation = next((g for g in self.running if g.prefilling and not g.finished), None) or self._admit()
        if generation is None:
            return None
        start = generation.computed
        return Chunk(generation, start, generation.rows.chunk_end(start, self.limits.prefill_chunk))

    def _admit(self) -> Generation | None:
        generation, size = self.next_waiting, self.limits.page_size
        if generation is None or not self.free_slots:
            return None
        rows, reusable = generation.rows, generation.first_unread // size
        shared = self.pool.match(generation.page_keys[:reusable])
        if len(shared) < reusable and self._is_coming(generation.page_keys, len(shared)):
            return None
        while not rows.can_cut(len(shared) * size):
            shared.pop()
        needed = self.limits.pages_for(len(rows) + (generation.loan.rows if generation.loan else 0))
        pages = self.pool.acquire(shared, needed - len(shared), headroom=len(self.running))
        if pages is None:
            return None
        generation.pages, generation.slot = pages, self.free_slots.pop()
        generation.computed = len(shared) * size
        self.cached_rows += generation.computed
        self.waiting.remove(generation)
        self.running.append(generation)
        return generation

    def _is_coming(self, keys: list[bytes], index: int) -> bool:
        """Whether a prefill in flight is about to publish this page."""
        page = slice(index, index + 1)
        return bool(keys) and any(not g.sound and g.page_keys[page] == keys[page] for g in self.running)

    def next_batch(self) -> list[Generation]:
        """The generations of the next decode step, each with a page for its new row."""
        while True:
            ready = (g for g in self.running if not (g.finished or g.prefilling or g.paused))
            batch = [g for g in ready if g.drawn < g.max_outputs]
            if all(self._make_room(generation) for generation in batch):
                return batch
            if any(generation.in_flight for generation in self.running):
                return []  # What lands may free pages, and a victim must have all its outputs.
            self.preempt(self.running[-1])

    def _make_room(self, generation: Generation) -> bool:
        if generation.computed < len(generation.pages) * self.limits.page_size:
            return True
        page = self.pool.acquire((), 1)
        generation.pages += page or []
        return page is not None

    def preempt(self, generation: Generation) -> None:
        self._release(generation)
        self.waiting.appendleft(generation)
        self.preemptions += 1

    def launched_chunk(self, chunk: Chunk) -> None:
        generation = chunk.generation
        generation.computed, generation.furthest = chunk.end, max(generation.furthest, chunk.end)
        generation.in_flight += 1
        generation.drawn += chunk.is_last

    def launched_batch(self, batch: list[Generation]) -> None:
        for generation in batch:
            generation.computed += 1
            generation.in_flight += 1
            generation.drawn += 1

    def accept(self, generation: Generation, output: Ints) -> None:
        """Takes an output drawn from finite logits.

        Only that makes pages fit for reuse: one row's NaN spreads to the rows before it in its chunk.
        """
        prefilled = not generation.sound
        generation.sound = len(generation.request.prompt) + len(generation.outputs)
        generation.outputs.append(output)
        if prefilled:
            self._publish(generation)
        if prefilled and generation.loan:
            generation.loan.pages = self.pool.acquire(generation.pages, 0) or []

    def landed(self, generation: Generation) -> None:
        generation.in_flight -= 1
        if generation.finished and not generation.in_flight:
            self._release(generation)

    def finish(self, generation: Generation) -> None:
        generation.finished = True
        if not generation.slot:
            self.waiting.remove(generation)
        elif not generation.in_flight:
            self._release(generation)
        elif generation.hands_on:  # Its successor may be admitted before the step in flight lands.
            self._prepare(generation)
            self._publish(generation)

    def _publish(self, generation: Generation) -> None:
        keys = generation.page_keys[: generation.sound // self.limits.page_size]
        for page, key in zip(generation.pages, keys, strict=False):
            self.pool.publish(page, key)

    def _release(self, generation: Generation) -> None:
        self._prepare(generation)
        self._publish(generation)
        self.pool.release(generation.pages)
        self.free_slots.append(generation.slot)
        self.running.remove(generation)
        generation.pages, generation.slot = [], 0
        generation.computed = generation.sound = generation.pages_on_device = 0
