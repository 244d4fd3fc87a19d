"""A capture in progress: the tape of its ops, the memory that they touch, and how to undo them."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.memory import Allocation, adopt, poison
from omnihal.platforms.sim.ordering import Access, AccessLog, Timeline
from omnihal.platforms.sim.state import state
from omnihal.platforms.sim.violation import Rule, Violation, caller, violation

_serials = itertools.count()


class Pool:
    """The memory that graphs share. What one capture frees, the next one uses."""

    def __init__(self) -> None:
        self.spare: defaultdict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
        self.outputs: list[tuple[int, Allocation]] = []
        """What is still referenced of each capture's memory, with that capture's serial."""
        self.log = AccessLog()

    def poison_outputs_after(self, serial: int) -> None:
        self.outputs = [entry for entry in self.outputs if not entry[1].freed]
        for made_by, allocation in self.outputs:
            if made_by > serial:
                poison(allocation.whole(allocation.host.dtype))


class Capture:
    def __init__(self, timeline: Timeline, pool: Pool, mode: str) -> None:
        self.timeline, self.pool, self.mode = timeline, pool, mode
        self.serial = next(_serials)
        self.thread = threading.get_ident()
        self.failure: Violation | None = None
        self.tape: list[Callable[[], object]] = []
        self.accesses: dict[tuple[Allocation, Access], str] = {}
        """Of memory that outlives a replay, each with the line that first made it."""
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._made: set[Allocation] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def fail(self, rule: Rule, detail: str) -> Violation:
        """The error to raise. The capture cannot end well even if the caller swallows it."""
        error = violation(rule, detail)
        self.failure = self.failure or violation(rule, detail)
        return error

    def touch(self, allocation: Allocation, access: Access) -> None:
        if allocation in self._made or (allocation, access) in self.accesses:
            return
        self.accesses[allocation, access] = caller()
        start, end, writes = access
        if writes:
            region = allocation.whole(torch.uint8)[start:end]
            self._overwritten.append((region, region.clone()))

    def draws_from(self, generator: torch.Generator) -> None:
        self.generators.setdefault(private.generator_identity(generator), (generator, generator.get_state()))

    def place(self, result: Tensor) -> tuple[Tensor, Tensor]:
        """Moves a fresh host result into the pool. Gives the device tensor and its host alias."""
        spare = self.pool.spare[result.dtype, result.untyped_storage().nbytes()]
        if spare:
            result = (
                spare.pop().as_strided(result.shape, result.stride(), result.storage_offset()).copy_(result)
            )
        tensor, allocation = adopt(result, self.timeline)
        allocation.spare = spare
        self._made.add(allocation)
        return tensor, result

    def undo(self) -> None:
        """The ops ran only for their shapes, so nothing that they computed may stay."""
        with private.below_autograd():
            for region, before in reversed(self._overwritten):
                region.copy_(before)
            for allocation in self._made:
                if not allocation.freed:
                    poison(allocation.whole(allocation.host.dtype))
                    self.pool.outputs.append((self.serial, allocation))
                    self.accesses[allocation, (0, allocation.nbytes, True)] = ""
        for generator, before in self.generators.values():
            generator.set_state(before)
        self._made.clear()
        self._overwritten.clear()

    def replay(self) -> None:
        timeline = state.thread.timeline
        for (allocation, access), where in self.accesses.items():
            if allocation.freed and where:
                detail = (
                    f"the tensor that the graph uses at {where} has been freed or replaced since the capture"
                )
                raise violation(Rule.FREED_BUFFER, detail)
            allocation.log.add(timeline, access)
        self.pool.log.add(timeline, (0, 1, True))
        with torch.inference_mode(), private.below_autograd():
            for call in self.tape:
                call()
            self.pool.poison_outputs_after(self.serial)


captures: dict[Timeline, Capture] = {}
"""The captures in progress, by the stream that each records."""
