"""Checks for `capture` and its graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from omnihal.platforms.conformance.check import CheckList, Failed, Unsupported, ramp, require_close, working
from omnihal.platforms.interface import Platform

GRAPH_CHECKS = CheckList()

_OR_GO_WITHOUT = " Or set info.graphs to False."


class _Abandoned(Exception):
    pass


class _Step:
    """Work like an engine's: its input and output outlive it, and its intermediates lie in the pool."""

    def __init__(self, platform: Platform, factor: int) -> None:
        if not platform.info.graphs:
            raise Unsupported("the device has no graphs")
        self._platform, self._factor = platform, factor
        self.input, self.output = ramp().to(platform.device), ramp().to(platform.device)
        self.work()

    def work(self) -> None:
        self.output.copy_((self.input + 1) * self._factor)

    @contextmanager
    def captured(self) -> Iterator[Callable[[int, str], None]]:
        """Gives a function that replays on new input and checks the output."""
        with self._platform.capture() as graph:
            self.work()

        def replay(start: int, subject: str) -> None:
            self.input.copy_(ramp(start))
            graph.replay()
            require_close(self.output, ramp(start + 1) * self._factor, subject)

        try:
            yield replay
        finally:
            graph.release()


@GRAPH_CHECKS.add(
    "platform/capture/new-inputs",
    "Have a replay read and write the very tensors of the capture, on the current stream." + _OR_GO_WITHOUT,
)
def _new_inputs(platform: Platform) -> None:
    with working(platform), _Step(platform, 2).captured() as replay:
        for start in (10, 20, 30):
            replay(start, "a replay after its input has changed")


@GRAPH_CHECKS.add(
    "platform/capture/runs-nothing", "Have capture() record the work and not run it." + _OR_GO_WITHOUT
)
def _runs_nothing(platform: Platform) -> None:
    with working(platform):
        count = _Step(platform, 2).input.add_(1)
        with platform.capture() as graph:
            count.add_(1)
        try:
            require_close(count, ramp(1), "a counter after its capture")
            graph.replay()
            graph.replay()
            require_close(count, ramp(3), "a counter after two replays")
        finally:
            graph.release()


@GRAPH_CHECKS.add(
    "platform/capture/shared-pool",
    "Keep the graphs' pool apart from ordinary tensors, and alive while any graph is." + _OR_GO_WITHOUT,
)
def _shared_pool(platform: Platform) -> None:
    with working(platform):
        first, second = _Step(platform, 2), _Step(platform, 3)
        with second.captured() as replay_second:
            with first.captured() as replay_first:
                bystanders = [ramp(7).to(platform.device) for _ in range(8)]
                for start, replay in enumerate((replay_first, replay_second, replay_second, replay_first)):
                    replay(start, "a replay out of the order of capture")
                require_close(second.output, ramp(3) * 3, "an output after another graph's replay")
            replay_second(9, "a replay after another graph's release")
        for bystander in bystanders:
            require_close(bystander, ramp(7), "a tensor that was made after the captures")


@GRAPH_CHECKS.add(
    "platform/capture/made-inside",
    "Have a replay write its results into the tensors that were made in the capture." + _OR_GO_WITHOUT,
)
def _made_inside(platform: Platform) -> None:
    with working(platform):
        step = _Step(platform, 2)
        with platform.capture() as graph:
            made = (step.input + 1) * 2
        try:
            for start in (10, 20):
                step.input.copy_(ramp(start))
                graph.replay()
                require_close(made, ramp(start + 1) * 2, "a tensor that was made in the capture")
        finally:
            graph.release()


@GRAPH_CHECKS.add(
    "platform/capture/release", "Start a new pool when the last graph has been released." + _OR_GO_WITHOUT
)
def _release(platform: Platform) -> None:
    with working(platform):
        for factor in (2, 3, 4):
            with _Step(platform, factor).captured() as replay:
                replay(factor, "a graph that was captured after all others were released")
            platform.release_memory()


@GRAPH_CHECKS.add(
    "platform/capture/execution-mode",
    "Capture and replay in the caller's mode, and have execution_mode() give the same one every time.",
)
def _execution_mode(platform: Platform) -> None:
    with working(platform):
        step = _Step(platform, 2)
        with platform.capture() as graph:
            step.work()
    try:
        with working(platform), _Step(platform, 3).captured() as replay:
            replay(1, "a graph that was captured in a second context")
            step.input.copy_(ramp(5))
            graph.replay()
            require_close(step.output, ramp(6) * 2, "a replay in a later context than its capture")
    finally:
        graph.release()


@GRAPH_CHECKS.add(
    "platform/capture/after-an-error",
    "End the capture and restore the stream when the enclosed work raises, then let the error through.",
)
def _after_an_error(platform: Platform) -> None:
    def fail(step: _Step) -> None:
        with suppress(_Abandoned):
            with platform.capture():
                step.work()
                raise _Abandoned
            raise Failed("capture() swallows an error of the enclosed work")

    _survive(platform, fail)


@GRAPH_CHECKS.add(
    "platform/capture/after-a-sync",
    "Override capture(), and undo what the driver leaves behind when it refuses one." + _OR_GO_WITHOUT,
    last=True,
)
def _after_a_sync(platform: Platform) -> None:
    def fail(step: _Step) -> None:
        with suppress(Exception):
            with platform.capture() as graph:
                step.work()
                step.output[0].item()
            graph.release()  # A device may allow the read.

    _survive(platform, fail)


def _survive(platform: Platform, fail: Callable[[_Step], None]) -> None:
    with working(platform):
        with _Step(platform, 2).captured() as replay_older:
            step = _Step(platform, 3)
            fail(step)
            staged = platform.allocate_pinned(step.input.shape, torch.float32).copy_(ramp(4))
            platform.current_stream().copy(step.input, staged)
            step.work()
            require_close(step.output, ramp(5) * 3, "eager work after a failed capture")
            with step.captured() as replay:
                replay(6, "a graph that was captured after a failed one")
            replay_older(8, "a graph that was captured before a failed one")
        platform.synchronize()
        platform.release_memory()
