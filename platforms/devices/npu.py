"""Huawei's Ascend NPUs, through torch_npu. Written from its source; it has run only in simulation."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.collectives import usual_backend
from omnihal.platforms.failed_capture import undo_failed_capture
from omnihal.platforms.flags import hold_flag
from omnihal.platforms.interface import Graph, PlatformInfo, WorkerSettings
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.registry import Plugin

PACKAGE = "torch_npu"


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return sys.modules[PACKAGE].npu_rms_norm(x, weight, eps)[0]


def swiglu(x: Tensor) -> Tensor:
    return sys.modules[PACKAGE].npu_swiglu(x, -1)


_KERNELS = {"rms_norm": Kernel(PACKAGE, rms_norm), "swiglu": Kernel(PACKAGE, swiglu), "attention": SDPA}


class _CapturableOps(TorchFunctionMode):
    """Replaces two of the sampler's ops, which torch_npu sends through the host and so no graph can hold.

    A shift by a number uploads that number from a temporary buffer. `index_fill_` reads its indices, unless
    CANN is recent.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case x, int(bits) if function is Tensor.__rshift__ and 2**bits <= torch.iinfo(x.dtype).max:
                return x // 2**bits
            case x, int(dim), index, bool(value) if function is Tensor.index_fill_ and x.dim() == 1:
                return x.index_copy_(dim, index, x.new_full(index.shape, value))
        return function(*args, **kwargs or {})


class NpuPlatform(Accelerator):
    device_type = "npu"
    package = PACKAGE

    @property
    def info(self) -> PlatformInfo:
        base, modern = super().info, self._module.is_bf16_supported()  # From the 910B on.
        return replace(
            base,
            dtypes=base.dtypes if modern else (torch.float32, torch.float16),
            default_dtype=torch.bfloat16 if modern else torch.float16,
            # torch_npu refuses every capture under its second level of task queue.
            graphs=base.graphs and modern and os.environ.get("TASK_QUEUE_ENABLE") != "2",
            collective_backend=usual_backend(self.device_type),
        )

    @contextmanager
    def configure_worker(self, rank: int, settings: WorkerSettings) -> Iterator[None]:
        npu = self._module
        with (
            super().configure_worker(rank, settings),
            hold_flag(npu.matmul, "allow_hf32", False),  # HF32 is Ascend's TF32.
            hold_flag(npu.conv, "allow_hf32", False),
        ):
            if not npu.is_jit_compile_false():  # Older cards would compile each op again for every shape.
                npu.set_compile_mode(jit_compile=False)
            yield

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        with super().capture() as graph, _CapturableOps():
            yield graph

    def kernels(self, op: str) -> Sequence[Kernel]:
        return (_KERNELS[op],) if op in _KERNELS else ()

    def _recover_from_capture(self, recording: Any) -> None:
        super()._recover_from_capture(recording)
        undo_failed_capture(recording, self._pool, self.device, sys.modules[PACKAGE]._C, "_npu_")


PLUGIN = Plugin(NpuPlatform, interface=1, priority=40, stand_in="omnihal.platforms.sim.torch_npu:install")
