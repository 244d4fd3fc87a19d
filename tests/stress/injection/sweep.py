"""Tries the points of a run, each in a process of its own, and judges what comes of them."""

import gc
import logging
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import omnihal
from omnihal.platforms import open_platform
from omnihal.runtime.settings import SPLITS
from tests.stress.injection.forks import each_in_a_fork
from tests.stress.injection.points import CAUSE, INSIDE_CAPTURE, LOST, Census, Injector, Point
from tests.stress.injection.runs import Run
from tests.stress.injection.trial import Trial

RECOVERED, FAILED_ALONE, STOPPED, WRONG = OUTCOMES = ("recovered", "failed alone", "stopped", "wrong")
ROUNDING = 1e-4
"""Of an array's largest value. A fault may change the batch or the kernel, and so float32's rounding."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    problems: Sequence[str] = ()


class Sweep:
    def __init__(self, run: Run, models: Path) -> None:
        """Changes this process for good."""
        self._run, self._models = run, models
        open_platform("sim")
        torch.set_num_threads(1)
        logging.disable(logging.WARNING)
        _stop_the_clock()
        # On one rank and with no fault. It also makes the imports that every fork then has.
        alone = replace(run, settings={**run.settings, **dict.fromkeys(SPLITS, 1)}, rank=None)
        (clean := Trial(alone, models, lambda what: None)).perform()
        if clean.errors or clean.problems:
            raise RuntimeError(f"{run.name} fails with no fault: {clean.errors or clean.problems}")
        self._expected = dict(clean.outputs)
        gc.freeze()
        # The trial's native threads end after Python has joined its own. A fork made meanwhile can inherit
        # a held lock of the maths library, and hang in its first product.
        time.sleep(1)
        ((_, points),) = each_in_a_fork(self._list_points, [run], jobs=1)
        if not points:
            raise RuntimeError(f"{run.name} has no points")
        self.points = points

    def verdicts(self, points: Sequence[Point], jobs: int) -> Iterator[tuple[Point, Verdict]]:
        for point, verdict in each_in_a_fork(self._try, points, jobs):
            yield point, verdict or Verdict(WRONG, ["it hung or crashed"])

    def _list_points(self, run: Run) -> list[Point]:
        with tempfile.TemporaryDirectory() as folder:
            census, starts = Census(Path(folder)), dict[str, int]()
            Trial(run, self._models, census).perform(lambda part: starts.update({part: len(census.so_far())}))
            after = list(starts)[list(starts).index(run.under_test) + 1]
            return census.so_far()[starts[run.under_test] : starts[after]]

    def _try(self, point: Point) -> Verdict:
        with tempfile.TemporaryDirectory() as folder:
            injector = Injector(Path(folder), point)
            (trial := Trial(self._run, self._models, injector)).perform()
            if not injector.fired:
                return Verdict(WRONG, ["the run did not come to this point again"])
        if problems := [*trial.problems, *self._problems(trial, point)]:
            return Verdict(WRONG, problems)
        return Verdict(STOPPED if trial.stopped else FAILED_ALONE if trial.errors else RECOVERED)

    def _problems(self, trial: Trial, point: Point) -> Iterator[str]:
        for error in trial.errors:
            if not isinstance(error, omnihal.Error) or CAUSE not in str(error):
                yield f"an error is not ours or hides the cause: {error!r}"
        if not all(all(map(_agree, output, self._expected[call])) for call, output in trial.outputs):
            yield "an output is wrong"
        if not (trial.served_next or trial.stopped):
            yield "the engine neither serves nor stops"
        if trial.stopped and self._run.rank is None and point.kind != LOST:
            yield "the engine stopped, though its device works"
        silent = not (trial.errors or any(CAUSE in fallback for fallback in trial.fallbacks))
        if silent and point.kind in ("capture begin", INSIDE_CAPTURE, "capture end"):
            yield "a failed capture is not reported"


def _stop_the_clock() -> None:
    """The engine chooses between stages by the time, which must not change the order of a trial's points."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("omnihal.runtime.engine", "omnihal.runtime.stages")) and hasattr(
            module, "monotonic"
        ):
            vars(module)["monotonic"] = lambda: 0.0


def _agree(actual: Any, expected: Any) -> bool:
    actual, expected = np.asarray(actual), np.asarray(expected)
    allowed = ROUNDING * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return actual.shape == expected.shape and bool((np.abs(actual - expected) <= allowed).all())
