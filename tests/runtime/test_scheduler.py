"""Random admit, step, preempt and abort sequences, against a model of what each page holds."""

from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from omnihal.runtime.generation import Generation
from omnihal.runtime.messages import Request
from omnihal.runtime.page_pool import PagePool
from omnihal.runtime.rows import Rows
from omnihal.runtime.scheduler import Scheduler
from omnihal.runtime.settings import Limits

PAGE = 2
# Few distinct tokens, so that prefixes are often shared. Each piece is a bidirectional block.
PROMPTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=3), min_size=1, max_size=3)


def block_rows(blocks):
    tokens = np.array([token for block in blocks for token in block])[:, None]
    ends = np.cumsum([len(block) for block in blocks]) - 1
    last_visible = np.repeat(ends, [len(block) for block in blocks])
    return Rows(tokens, tokens, np.arange(len(tokens))[:, None], last_visible)


def next_token(tokens):
    return (sum(tokens) + len(tokens) // 2) % 2


class Machine(RuleBasedStateMachine):
    """A page position holds all that its row could see, so any wrong reuse or overwrite shows."""

    @initialize(
        pages=st.integers(5, 10), slots=st.integers(1, 4), chunk=st.integers(1, 5), reuse=st.booleans()
    )
    def start(self, pages, slots, chunk, reuse):
        self.limits = Limits(slots, pages * PAGE, PAGE, pages, chunk)
        self.scheduler = Scheduler(self.limits, reuse)
        self.memory, self.tokens, self.live, self.launches = {}, {}, [], deque()

    def content(self, generation, row):
        prompt = generation.request.prompt
        last = prompt.last_visible[row] if row < len(prompt) else row
        return tuple(self.tokens[generation][: last + 1])

    def compute(self, generation, start, end, draws):
        def place(row):
            return generation.pages[row // PAGE], row % PAGE

        for row in range(start, end):
            self.memory[place(row)] = self.content(generation, row)
        assert generation.rows.can_cut(min(end, len(generation.rows)))
        assert [self.memory[place(row)] for row in range(end)] == [
            self.content(generation, r) for r in range(end)
        ]
        if not draws:
            return generation, None
        assert len(self.tokens[generation]) == end
        self.tokens[generation].append(next_token(self.tokens[generation]))
        return generation, self.tokens[generation][-1]

    @rule(blocks=PROMPTS, outputs=st.integers(1, 9))
    def admit(self, blocks, outputs):
        generation = Generation(
            len(self.tokens), Request(block_rows(blocks), outputs), self.limits.max_context
        )
        self.tokens[generation] = generation.request.prompt.inputs[:, 0].tolist()
        self.live.append(generation)
        self.scheduler.add(generation)

    @rule(moves=st.lists(st.booleans(), min_size=1, max_size=8))
    def step(self, moves):
        for prefill_first in moves:
            if len(self.launches) == 2 or not self.launch(prefill_first):
                self.land()

    def launch(self, prefill_first):
        batch, chunk = self.scheduler.next_batch(), self.scheduler.next_chunk()
        if chunk and (prefill_first or not batch):
            self.launches.append([self.compute(chunk.generation, chunk.start, chunk.end, chunk.is_last)])
            self.scheduler.launched_chunk(chunk)
        elif batch:
            self.launches.append([self.compute(g, g.computed, g.computed + 1, True) for g in batch])
            self.scheduler.launched_batch(batch)
        return bool(batch or chunk)

    @rule()
    def land(self):
        for generation, token in self.launches.popleft() if self.launches else ():
            if token is not None and not generation.finished:
                self.scheduler.accept(generation, np.array([token]))
                if len(generation.outputs) == generation.max_outputs:
                    self.finish(generation)
            self.scheduler.landed(generation)

    def finish(self, generation):
        self.live.remove(generation)
        self.scheduler.finish(generation)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def abort(self, data):
        self.finish(self.live[data.draw(st.integers(0, len(self.live) - 1))])

    @precondition(lambda self: self.scheduler.running and not self.launches)
    @rule(data=st.data())
    def preempt(self, data):
        running = self.scheduler.running
        self.scheduler.preempt(running[data.draw(st.integers(0, len(running) - 1))])

    @invariant()
    def every_page_and_slot_has_its_owners(self):
        scheduler = self.scheduler
        held = Counter(page for generation in scheduler.running for page in generation.pages)
        assert held == scheduler.pool._references
        assert sorted([*held, *scheduler.pool._blank, *scheduler.pool._cached]) == [
            *range(1, self.limits.pages + 1)
        ]
        slots = [generation.slot for generation in scheduler.running] + scheduler.free_slots
        assert sorted(slots) == [*range(1, self.limits.max_batch + 1)]
        assert all(generation in scheduler.running for launch in self.launches for generation, _ in launch)

    def teardown(self):
        if hasattr(self, "scheduler"):
            for _ in range(2000):
                if self.live or self.launches:
                    self.step([True])
            assert not self.live and not self.scheduler.running and not self.scheduler.waiting
            assert self.scheduler.pool.free == self.limits.pages


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=30)


def test_releasing_a_page_twice_is_an_error():
    pool = PagePool(2)
    pages = pool.acquire((), 1)
    pool.release(pages)
    with pytest.raises(RuntimeError, match="not held"):
        pool.release(pages)


def test_a_failed_acquire_takes_nothing():
    pool = PagePool(3)
    (page,) = pool.acquire((), 1)
    pool.publish(page, b"key")
    pool.release([page])
    assert pool.acquire([page], 3) is None
    assert (pool.free, pool.match([b"key"])) == (3, [page])


def test_a_prefix_outlives_its_continuation():
    pool = PagePool(2)
    pages = pool.acquire((), 2)
    for page, key in zip(pages, (b"first", b"second"), strict=True):
        pool.publish(page, key)
    pool.release(pages)
    pool.acquire((), 1)
    assert pool.match([b"first", b"second"]) == pages[:1]


def test_a_page_key_covers_the_rest_of_its_block_and_all_conditioning():
    rows = block_rows([[0, 0, 0]])
    assert rows.page_keys(2) != block_rows([[0, 0, 1]]).page_keys(2)
    assert block_rows([[0], [0], [0]]).page_keys(2) == block_rows([[0], [0], [1]]).page_keys(2)
    assert rows.page_keys(2) != Rows(rows.inputs, rows.keys + 1, rows.positions, rows.last_visible).page_keys(
        2
    )
    assert rows.page_keys(2) != Rows(rows.inputs, rows.keys, rows.positions + 1, rows.last_visible).page_keys(
        2
    )
