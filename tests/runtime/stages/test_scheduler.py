"""Random admit, step, preempt and abort sequences, against a model of what each page holds."""

import copy
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from omnihal.runtime.kv.page_pool import PagePool
from omnihal.runtime.limits import Limits
from omnihal.runtime.messages import Request
from omnihal.runtime.stages.autoregressive.scheduler import Scheduler
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.tokens import Tokens

PAGE = 2
# Few distinct tokens, so that prefixes are often shared. Each piece is a bidirectional block.
PROMPTS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=3), min_size=1, max_size=3)


def block_tokens(blocks):
    tokens = np.array([token for block in blocks for token in block])[:, None]
    ends = np.cumsum([len(block) for block in blocks]) - 1
    last_visible = np.repeat(ends, [len(block) for block in blocks])
    return Tokens(tokens, tokens, np.arange(len(tokens))[:, None], last_visible)


def next_token(tokens):
    return (sum(tokens) + len(tokens) // 2) % 2


class Machine(RuleBasedStateMachine):
    """A page position holds all that its row could see, so any wrong reuse or overwrite shows."""

    @initialize(
        pages=st.integers(5, 10),
        slots=st.integers(1, 4),
        chunk=st.integers(1, 5),
        reuse=st.booleans(),
        host=st.sampled_from([0, 1, 4, 20]),
    )
    def start(self, pages, slots, chunk, reuse, host):
        self.limits = Limits(slots, pages * PAGE, PAGE, pages, chunk, paced_chunk=2, host_pages=host)
        self.scheduler, self.scope = Scheduler(self.limits), b"" if reuse else None
        self.memory, self.tokens, self.live, self.launches = {}, {}, [], deque()
        self.on_host = {}

    def content(self, sequence, row):
        prompt = sequence.request.prompt
        last = prompt.last_visible[row] if row < len(prompt) else row
        return tuple(self.tokens[sequence][: last + 1])

    def compute(self, sequence, start, end, samples):
        def place(row):
            return sequence.pages[row // PAGE], row % PAGE

        for row in range(start, end):
            self.memory[place(row)] = self.content(sequence, row)
        assert sequence.tokens.can_cut(min(end, len(sequence.tokens)))
        assert [self.memory[place(row)] for row in range(end)] == [
            self.content(sequence, r) for r in range(end)
        ]
        if not samples:
            return sequence, None
        assert len(self.tokens[sequence]) == end
        self.tokens[sequence].append(next_token(self.tokens[sequence]))
        return sequence, self.tokens[sequence][-1]

    @rule(blocks=PROMPTS, outputs=st.integers(1, 9), priority=st.integers(0, 2), streamed=st.booleans())
    def admit(self, blocks, outputs, priority, streamed):
        request = Request(block_tokens(blocks), outputs, streamed=streamed)
        sequence = SequenceState(len(self.tokens), request, self.limits.max_context, priority, self.scope)
        self.tokens[sequence] = sequence.request.prompt.inputs[:, 0].tolist()
        self.live.append(sequence)
        self.scheduler.add(sequence)

    @rule(steps=st.integers(1, 8))
    def step(self, steps):
        for _ in range(steps):
            if len(self.launches) == 2 or not self.launch():
                self.collect()

    @rule()
    def lose_the_turn_to_another_stage(self):
        self.scheduler.schedule()

    @rule()
    def fail_to_save(self):
        self.scheduler.schedule()
        self.scheduler.host.drop_unsaved()

    @rule(count=st.integers(1, 4))
    def save_ahead(self, count):
        for page, key in self.scheduler.pool.next_evicted(count):
            self.scheduler.host.keep(page, key)

    def save(self):
        unsaved = self.scheduler.host.unsaved
        self.on_host |= {
            place: [self.memory[page, at] for at in range(PAGE)] for place, page in unsaved.items()
        }
        unsaved.clear()

    @precondition(lambda self: self.scheduler.restoring)
    @rule(fails=st.booleans())
    def restore(self, fails):
        """A copy that fails may leave anything in its page."""
        self.save()
        sequence, restore = next(iter(self.scheduler.restoring.items()))
        places = [] if fails else self.scheduler.host.pool.match([sequence.page_keys[restore.next]])
        for at in range(PAGE):
            self.memory[sequence.pages[restore.next], at] = self.on_host[places[0]][at] if places else None
        self.scheduler.restored(sequence, len(places), goes_on=bool(places))

    def launch(self):
        decodes, chunks = schedule = self.scheduler.schedule()
        self.save()
        if self.scheduler.restoring and not schedule.sequences:
            self.restore(False)
        assert len(set(schedule.sequences)) == len(schedule.sequences)
        if all(chunk.is_causal for chunk in chunks):
            assert sum(chunk.end - chunk.start for chunk in chunks) <= self.limits.prefill_chunk
        else:
            assert len(schedule.sequences) == 1
        work = [self.compute(s, s.computed, s.computed + 1, True) for s in decodes]
        work += [self.compute(*chunk, chunk.is_last) for chunk in chunks]
        self.scheduler.launched(schedule)
        self.launches += [work] if work else []
        return bool(work)

    @rule()
    def collect(self):
        for sequence, token in self.launches.popleft() if self.launches else ():
            if token is not None and not sequence.finished:
                self.scheduler.accept(sequence, np.array([token]))
                if len(sequence.outputs) == sequence.max_outputs:
                    self.finish(sequence)
            self.scheduler.completed(sequence)

    def finish(self, sequence):
        self.live.remove(sequence)
        self.scheduler.finish(sequence)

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
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        pool = copy.deepcopy(scheduler.pool)
        assert sorted([*held, *pool.acquire((), pool.free)]) == [*range(1, self.limits.pages + 1)]
        pool.release(list(held.elements()))
        assert pool.free == len(held)
        places = {place for restore in scheduler.restoring.values() for place in restore.places}
        assert scheduler.host.pool.free == self.limits.host_pages - len(places)
        slots = [sequence.slot for sequence in scheduler.running] + scheduler.free_slots
        assert sorted(slots) == [*range(1, self.limits.max_batch + 1)]
        assert all(sequence in scheduler.running for launch in self.launches for sequence, _ in launch)

    def teardown(self):
        if hasattr(self, "scheduler"):
            for _ in range(2000):
                if self.live or self.launches:
                    self.step(1)
            assert not self.live and self.scheduler.is_empty


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=30)


def test_decoding_takes_turns_with_photos_however_many_wait():
    scheduler = Scheduler(Limits(8, 64, PAGE, 64, 16))
    requests = [Request(block_tokens([[0]]), 20), *[Request(block_tokens([[0, 1, 0]]), 1)] * 4]
    steps = []
    for id, request in enumerate(requests):
        scheduler.add(SequenceState(id, request, 64))
    for _ in range(9):
        scheduler.launched(schedule := scheduler.schedule())
        steps += [sequence.id for sequence in schedule.sequences]
    assert steps == [0, 0, 1, 0, 2, 0, 3, 0, 4]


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
    rows = block_tokens([[0, 0, 0]])
    assert rows.page_keys(2) != block_tokens([[0, 0, 1]]).page_keys(2)
    assert block_tokens([[0], [0], [0]]).page_keys(2) == block_tokens([[0], [0], [1]]).page_keys(2)
    assert rows.page_keys(2) != Tokens(
        rows.inputs, rows.keys + 1, rows.positions, rows.last_visible
    ).page_keys(2)
    assert rows.page_keys(2) != Tokens(
        rows.inputs, rows.keys, rows.positions + 1, rows.last_visible
    ).page_keys(2)
