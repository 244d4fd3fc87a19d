"""Moore Threads GPUs, through torch_musa. Written from its source; it has run only in simulation."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch.torch_version import TorchVersion

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.devices.musa.kernels import torch_musa_kernels
from omnihal.platforms.failed_capture import undo_failed_capture
from omnihal.platforms.flags import hold_flag
from omnihal.platforms.interface import Graph, PlatformInfo, Probe, WorkerSettings
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.kernels.flash_attention import flash_attention_kernels
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.selection import reason_to_decline
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import triton_kernels

# The S4000 brought graphs, flash attention and MCCL. These numbers have nothing to do with CUDA's.
_S4000 = (2, 2)
_FREES_POOLS = "2.13.dev0"
"""From this release of torch_musa on, a pool's memory goes back when its last graph is reset."""


class MusaPlatform(Accelerator):
    """Keeps the default execution mode, inference mode, for every capture and every replay.

    The first live graph makes the generator's state tensors in its caller's mode, and each later capture
    and replay writes to them.
    """

    device_type = "musa"
    package = "torch_musa"

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self._pool_keeper: Graph | None = None

    @classmethod
    def probe(cls) -> Probe:
        if "torch_musa" not in sys.modules and find_spec("torch_musa") is None:
            return Probe(
                False,
                "torch_musa is not installed; install it with the patched torch that it is built for "
                "(https://github.com/MooreThreads/torch_musa), or try the platform with --simulate",
            )
        return super().probe()

    @property
    def _architecture(self) -> tuple[int, ...]:
        return tuple(self._module.get_device_capability(self.device))

    @property
    def info(self) -> PlatformInfo:
        base, modern = super().info, self._architecture >= _S4000
        # With emulation included, the answer is only whether such a tensor can be made.
        bfloat16 = self._module.is_bf16_supported(including_emulation=False)
        # A build may leave MCCL out.
        mccl = (
            modern and torch.distributed.is_available() and "mccl" in torch.distributed.Backend.backend_list
        )
        return replace(
            base,
            versions=(*base.versions, ("musa", str(getattr(torch.version, "musa", "unknown")))),
            dtypes=base.dtypes if bfloat16 else (torch.float32, torch.float16),
            default_dtype=torch.bfloat16 if bfloat16 else torch.float32,
            graphs=base.graphs and modern,
            collective_backend="mccl" if mccl else base.collective_backend,
        )

    @contextmanager
    def configure_worker(self, rank: int, settings: WorkerSettings) -> Iterator[None]:
        # muDNN rounds every float32 product to TF32 by default. 16-bit models have such products too.
        mudnn = torch.backends.mudnn  # type: ignore[attr-defined]
        with super().configure_worker(rank, settings), hold_flag(mudnn, "allow_tf32", False):
            yield

    def capture(self) -> AbstractContextManager[Graph]:  # type: ignore[override]
        # A new pool starts whenever no graph is left, as after each trial of a kernel. Where the old one
        # is never freed, one small graph that stays makes all captures share a pool.
        if not self._pool_graphs and TorchVersion(self._module.__version__) < _FREES_POOLS:
            with super().capture() as keeper:
                torch.zeros(1, device=self.device)
            self._pool_keeper = keeper
        return super().capture()

    def _recover_from_capture(self, recording: Any) -> None:
        """The pool stays in use, since a new one might never be freed."""
        undo_failed_capture(recording, self._pool, self.device, self._module._MUSAC, "_musa_")

    def kernels(self, op: str) -> Sequence[Kernel]:
        # The vendor's own kernels come before ours, which its fork of Triton may not compile.
        triton = triton_kernels(op)
        if op == "self_attention":
            mate = flash_attention_kernels("paged_attention", "musa")
            triton = [_giving_way(kernel, mate) for kernel in triton]
        flash = self._architecture >= _S4000
        return (*torch_musa_kernels(op, flash), *flash_attention_kernels(op, "musa"), *triton)


def _giving_way(fused: Kernel, parts: Sequence[Kernel]) -> Kernel:
    """Selection prefers any fused kernel to its op's parts, so it must decline what a better part takes.

    That is at the part's own page size, which the pool then gets.
    """

    def declines(spec: PagedSpec) -> str | None:
        for part in parts:
            if reason_to_decline(part, spec._replace(page_size=part.page_size), simulated=False) is None:
                return f"gives way to {part.provider}"
        return fused.declines(spec)

    return replace(fused, declines=declines)


PLUGIN = Plugin(MusaPlatform, interface=1, priority=90, stand_in="omnihal.platforms.sim.torch_musa:install")
