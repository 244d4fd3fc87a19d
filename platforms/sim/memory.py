"""Device memory: host memory under another name, charged to a budget."""

from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import private
from omnihal.platforms.sim.ordering import Access, AccessLog, Timeline
from omnihal.platforms.sim.state import HOST, state
from omnihal.platforms.sim.violation import Rule, violation

host_empty = private.binding("empty")


class Allocation:
    """The host memory behind a device storage. A graph holds this and not the storage, so it sees a free."""

    __slots__ = ("freed", "host", "log", "nbytes", "owner", "shared_with", "spare")

    def __init__(self, host: Tensor, owner: Timeline) -> None:
        self.host, self.owner = host, owner
        self.nbytes = host.untyped_storage().nbytes()
        self.log = AccessLog()
        self.freed = False
        self.shared_with: tuple[int, ...] = ()
        """The streams that `record_stream` has named."""
        self.spare: list[Tensor] | None = None
        """For memory from a graph pool, the list that it returns to."""

    def whole(self, dtype: torch.dtype) -> Tensor:
        return host_empty(0, dtype=dtype, device=HOST).set_(self.host.untyped_storage())

    def alias(self, tensor: Tensor) -> Tensor:
        """A host tensor over the same elements as a device tensor."""
        dtype = tensor.dtype
        base = self.host if dtype is self.host.dtype else self.whole(dtype)
        alias = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.is_conj():
            alias = alias.conj()
        return private.negated_view(alias) if tensor.is_neg() else alias


class _Owner:
    """An attribute of the device storage, which frees the allocation when the storage is collected."""

    __slots__ = ("allocation",)

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    def __del__(self, state: Any = state) -> None:  # The default outlives the module's globals at exit.
        allocation = self.allocation
        allocation.freed = True
        state.used_bytes -= allocation.nbytes
        if allocation.spare is not None:
            allocation.spare.append(allocation.host)
        elif len(allocation.log) > (allocation.owner in allocation.log):
            _check_other_streams(allocation)


def _check_other_streams(allocation: Allocation) -> None:
    """An allocator hands freed memory straight back to the stream that it was allocated on."""
    for other, accesses in list(allocation.log.items()):
        last = max(list(accesses.values()), default=0)
        if other.number not in allocation.shared_with and not allocation.owner.is_after(other, last):
            detail = f"a tensor is freed while stream {other.number} may still use it; wait, or record_stream"
            state.unreported.append(violation(Rule.STREAM_ORDER, detail))


def allocation_of(tensor: Tensor) -> Allocation:
    return tensor.untyped_storage().owner.allocation  # type: ignore[attr-defined]


def check_room(nbytes: int, dtype: torch.dtype) -> None:
    rules = state.rules
    if state.used_bytes + nbytes > rules.memory:
        free = rules.memory - state.used_bytes
        raise violation(Rule.BUDGET, f"out of memory: {nbytes} bytes wanted, {free} of {rules.memory} free")
    if (dtype is torch.float64 or dtype is torch.complex128) and not rules.float64:
        raise violation(Rule.DTYPE, f"the device has no {dtype}; use 32 bits, or compute on the host")


def adopt(host: Tensor, owner: Timeline) -> tuple[Tensor, Allocation]:
    """Makes a fresh host tensor a device tensor, without a copy."""
    allocation = Allocation(host, owner)
    check_room(allocation.nbytes, host.dtype)
    if allocation.nbytes:
        state.attempt("allocation")
    tensor, storage = private.device_tensor(host, state.device)
    state.used_bytes += allocation.nbytes
    storage.owner = _Owner(allocation)  # type: ignore[attr-defined]
    if state.used_bytes > state.peak_bytes:
        state.peak_bytes = state.used_bytes
    return tensor, allocation


def span(tensor: Tensor, writes: bool) -> Access:
    """The bounding box of a tensor's bytes in its storage."""
    size = tensor.itemsize
    start = int(tensor.storage_offset()) * size
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, writes
    last = 0
    for count, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (count - 1) * stride
    return start, start + (last + 1) * size, writes


def poison(host: Tensor) -> Tensor:
    """Fills a host tensor with what no correct program produces."""
    dtype = host.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return host.fill_(torch.nan)
    return host.fill_(True if dtype is torch.bool else min(torch.iinfo(dtype).max, 2**62))
