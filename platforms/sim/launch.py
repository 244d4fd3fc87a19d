"""What every kernel does with its tensors: swap them for host aliases, and wrap what comes back."""

from torch import Tensor

from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.memory import adopt, allocation_of, span
from omnihal.platforms.sim.ordering import Timeline


def use(timeline: Timeline, tensor: Tensor, writes: bool) -> Tensor:
    """The host alias of a device tensor, once the access is checked or captured."""
    allocation = allocation_of(tensor)
    if capture := captures.get(timeline):
        capture.touch(allocation, span(tensor, writes))
    else:
        allocation.log.add(timeline, span(tensor, writes))
    return allocation.alias(tensor)


def produce(timeline: Timeline, result: Tensor, written: bool = True) -> tuple[Tensor, Tensor]:
    """The device tensor for a fresh host result, and the host alias that a replay must write to."""
    if result.is_conj():
        result = result.resolve_conj()
    if capture := captures.get(timeline):
        return capture.place(result)
    tensor, allocation = adopt(result, timeline)
    if written:
        allocation.log[timeline] = {(0, allocation.nbytes, True): timeline.tick}
    return tensor, result
