"""The graph class of the device module."""

import itertools
import weakref

import torch
from torch import Tensor

from omnihal.platforms.sim.capture import Capture, Pool, captures
from omnihal.platforms.sim.state import DEFAULT_TIMELINE, HOST, state
from omnihal.platforms.sim.violation import Rule, violation

PoolHandle = tuple[int, int]

_MODES = ("global", "thread_local", "relaxed")
_handles = itertools.count(1)
_pools: "weakref.WeakValueDictionary[PoolHandle, Pool]" = weakref.WeakValueDictionary()
_graphs_alive: "weakref.WeakSet[Graph]" = weakref.WeakSet()


def graph_pool_handle() -> PoolHandle:
    return 0, next(_handles)


def _write_rng_tensor(tensor: Tensor, what: str) -> None:
    if state.rules.rng_inference_tensor:
        try:
            tensor.fill_(0)
        except RuntimeError as error:
            cause = str(error).splitlines()[0].partition(".")[0]
            detail = f"{cause}: the first live graph was captured in inference mode, and this {what} is not"
            raise violation(Rule.RNG_TENSOR, detail) from error


class Graph:
    def __init__(self) -> None:
        self._recording: Capture | None = None
        self._recorded: Capture | None = None
        self._handle: PoolHandle | None = None
        self._rng_tensor: Tensor

    def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
        with state.lock:
            timeline = state.thread.timeline
            if not state.rules.graphs:
                raise violation(Rule.CAPTURE, "this architecture has no graphs")
            if capture_error_mode not in _MODES:
                raise violation(Rule.CAPTURE, f"capture_error_mode must be one of: {', '.join(_MODES)}")
            if timeline is DEFAULT_TIMELINE:
                raise violation(Rule.CAPTURE, "a capture needs a stream other than the default one")
            if timeline in captures or self._recording or self._recorded:
                raise violation(Rule.CAPTURE, "the stream or the graph already holds a capture")
            state.attempt("capture begin")
            # The generator's state for graphs is made in the mode of whoever captures the first live one.
            other = next(iter(_graphs_alive), None)
            self._rng_tensor = other._rng_tensor if other else torch.zeros(1, device=HOST)
            _write_rng_tensor(self._rng_tensor, "capture")
            _graphs_alive.add(self)
            self._handle = pool or graph_pool_handle()
            capture = Capture(timeline, _pools.setdefault(self._handle, Pool()), capture_error_mode)
            self._recording = captures[timeline] = capture

    def capture_end(self) -> None:
        with state.lock:
            capture = self._recording
            if capture is None or capture.timeline is not state.thread.timeline:
                raise violation(Rule.CAPTURE, "a capture must end on the stream where it began")
            self._recording = None
            del captures[capture.timeline]
            capture.undo()
            try:
                if capture.failure:
                    raise capture.failure
                state.attempt("capture end")
            except Exception:
                _graphs_alive.discard(self)
                raise
            self._recorded = capture

    def replay(self) -> None:
        with state.lock:
            if self._recorded is None:
                raise violation(Rule.CAPTURE, "the graph holds no capture: it failed, or was released")
            if capture := captures.get(state.thread.timeline):
                raise capture.fail(Rule.CAPTURE, "a graph cannot be replayed inside a capture")
            _write_rng_tensor(self._rng_tensor, "replay")
            state.attempt("replay")
            self._recorded.replay()

    def reset(self) -> None:
        with state.lock:
            self._recorded = None
            _graphs_alive.discard(self)

    def pool(self) -> PoolHandle | None:
        return self._handle
