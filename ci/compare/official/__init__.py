"""The official side. It runs in an environment of its own, and of omnihal uses only the platforms."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ci.compare.cases import Case
from ci.compare.side import OURS, Run, Side
from omnihal.platforms import WorkerSettings, open_platform


@contextmanager
def open_model(side: Side) -> Iterator[Run]:
    platform, dtype = open_platform(side.device), getattr(torch, side.dtype)
    family = importlib.import_module(f"{__name__}.{side.family}")
    # The worker's settings turn TF32 off.
    with platform.configure_worker(0, WorkerSettings(dtype)):
        model = family.Official(side.checkpoint, platform.device, dtype)

        def run(case: Case) -> dict[str, Any]:
            with platform.execution_mode():
                return dict(model.run(case, side.result(case, OURS) if case.judged else None))

        yield run
