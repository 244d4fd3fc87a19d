"""Moore Threads GPUs, through torch_musa. Written from its source; it has run only in simulation."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec

import torch

from omnihal.platforms.accelerator import Accelerator
from omnihal.platforms.flags import hold_flag
from omnihal.platforms.flash_attention import flash_attention_kernels
from omnihal.platforms.interface import Graph, PlatformInfo, Probe, WorkerSettings
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.musa.kernels import torch_musa_kernels
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import triton_kernels

# The S4000 brought graphs, flash attention and MCCL. These numbers have nothing to do with CUDA's.
_S4000 = (2, 2)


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
        with ExitStack() as stack:
            stack.enter_context(super().configure_worker(rank, settings))
            if settings.dtype == torch.float32:  # muDNN has TF32 on by default.
                stack.enter_context(hold_flag(torch.backends.mudnn, "allow_tf32", False))  # type: ignore[attr-defined]
            yield

    def capture(self) -> AbstractContextManager[Graph]:  # type: ignore[override]
        # torch_musa never gives a pool's memory back, and a new pool starts whenever no graph is left, as
        # after each trial of a kernel. One small graph that stays makes all captures share one pool.
        if not self._pool_graphs:
            with super().capture() as keeper:
                torch.zeros(1, device=self.device)
            self._pool_keeper = keeper
        return super().capture()

    def kernels(self, op: str) -> Sequence[Kernel]:
        # The vendor's own kernels come before ours, which its fork of Triton may not compile.
        return (
            *torch_musa_kernels(op, flash=self._architecture >= _S4000),
            *flash_attention_kernels(op, "musa"),
            *triton_kernels(op),
        )


PLUGIN = Plugin(MusaPlatform, interface=1, priority=90, stand_in="omnihal.platforms.sim.torch_musa:install")
