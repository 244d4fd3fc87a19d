"""Checks for the Platform's members, apart from graphs and ordering."""

import pickle

import torch

from omnihal.platforms import simulation
from omnihal.platforms.conformance.check import CheckList, Unsupported, ramp, require, require_close, working
from omnihal.platforms.interface import Platform, WorkerSettings
from omnihal.platforms.kernel import FLOAT_DTYPES, Kernel
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.comparison import HOST

MEMBER_CHECKS = CheckList()

_BLOCK_BYTES = 256 * 2**20
_MEMORY_ATTEMPTS = 3  # Another program on the device can move the figures.


@MEMBER_CHECKS.add(
    "platform/probe", "Make probe() a class method that gives Probe(True) whenever the device works."
)
def _probe(platform: Platform) -> None:
    verdict = type(platform).probe()
    require(verdict.usable, f"once the device is open, probe() says: {verdict.reason}")


@MEMBER_CHECKS.add(
    "platform/info", "Build info with dataclasses.replace(super().info, ...), from plain values."
)
def _info(platform: Platform) -> None:
    info = platform.info
    require(info == pickle.loads(pickle.dumps(platform.info)), "info changes from one reading to the next")
    require(info.name and info.hardware, "info needs a name and a description of the hardware")
    require(info.device_count >= 1, f"device_count is {info.device_count}")
    require(torch.float32 in info.dtypes, "dtypes lacks float32, in which norms and sampling are computed")
    require(set(info.dtypes) <= set(FLOAT_DTYPES), "dtypes may hold only float32, bfloat16 and float16")
    require(info.default_dtype in info.dtypes, f"the default, {info.default_dtype}, is not among the dtypes")
    simulated = simulation.simulated_device() == platform.device.type
    require(info.simulated == simulated, f"simulated is {info.simulated}, and should be {simulated}")
    if torch.distributed.is_available():
        known = info.collective_backend in torch.distributed.Backend.backend_list
        require(known, f"torch.distributed has no backend {info.collective_backend!r}")


@MEMBER_CHECKS.add("platform/device", "Set device_type to the name under which torch knows the backend.")
def _device(platform: Platform) -> None:
    with working(platform):
        x = ramp().to(platform.device)
        require(x.device.type == platform.device_type, f"a tensor sent to the device lies on {x.device}")
        require_close(x, ramp(), "a copy to the device and back")


@MEMBER_CHECKS.add(
    "platform/configure_worker",
    "Enter super().configure_worker(), and set process-wide flags with hold_flag so that they are restored.",
)
def _configure_worker(platform: Platform) -> None:
    def flags() -> tuple[object, ...]:
        return torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()

    before, threads = flags(), torch.get_num_threads()
    for dtype in platform.info.dtypes:
        with platform.configure_worker(0, WorkerSettings(dtype, threads=threads + 1)):
            require(
                torch.get_num_threads() <= threads, "it raises the threads of a process that it does not own"
            )
        require(flags() == before, f"it leaves torch's settings changed from {before} to {flags()}")


@MEMBER_CHECKS.add(
    "platform/execution_mode",
    "Return a new torch.inference_mode() or torch.no_grad(), the same at every call.",
)
def _execution_mode(platform: Platform) -> None:
    with working(platform):
        require(not torch.is_grad_enabled(), "autograd records inside it")
        x = ramp().to(platform.device)
    require(torch.is_grad_enabled(), "it stays on after its context has ended")
    with working(platform):
        require_close(x.add_(1), ramp(1), "a write to a tensor that was made in an earlier context")


@MEMBER_CHECKS.add(
    "platform/kernels", "Return a tuple of Kernel for every name, and () for an op that you lack."
)
def _kernels(platform: Platform) -> None:
    for name in OPS:
        offered = platform.kernels(name)
        require(isinstance(offered, tuple | list), f"kernels({name!r}) gives a {type(offered).__name__}")
        require(all(isinstance(k, Kernel) for k in offered), f"kernels({name!r}) holds more than Kernels")
    require(
        not platform.kernels("an op of a later version"), "it offers kernels for an op that it cannot know"
    )


@MEMBER_CHECKS.add(
    "platform/allocate_pinned",
    "Allocate host memory under torch.inference_mode(False), so that it stays writable in every mode.",
)
def _allocate_pinned(platform: Platform) -> None:
    with working(platform):
        for dtype in (torch.int64, torch.int32, torch.bool, torch.float32):
            staged = platform.allocate_pinned((2, 32), dtype)
            made = (staged.device, staged.dtype, tuple(staged.shape), staged.is_contiguous())
            require(
                made == (HOST, dtype, (2, 32), True), f"asked for a dense {dtype} [2, 32], it gives {made}"
            )
        staged.numpy()[:] = ramp().view(2, 32).numpy()
        x = torch.empty(2, 32, dtype=torch.float32, device=platform.device)
        platform.current_stream().copy(x, staged)
        platform.synchronize()
        require_close(x, ramp().view(2, 32), "an upload of what NumPy wrote")
    require(not staged.is_inference(), "a buffer made during a step is an inference tensor")
    require_close(staged.add_(1), ramp(1).view(2, 32), "a write after the step")


@MEMBER_CHECKS.add("platform/memory", "Return Memory(free, total) in bytes, in that order.")
def _memory(platform: Platform) -> None:
    memory = platform.memory()
    require(0 < memory.free <= memory.total, f"{memory.free} bytes of {memory.total} are said to be free")


@MEMBER_CHECKS.add(
    "platform/release_memory",
    "Have memory() ask the driver, and release_memory() empty the allocator's cache. "
    "Run this check with no other program on the device.",
    exclusive=True,
)
def _release_memory(platform: Platform) -> None:
    with working(platform):
        platform.release_memory()
        if "memory" in platform.info.defaults:
            raise Unsupported("the device reports no memory figures of its own")
        size = min(_BLOCK_BYTES, platform.memory().free // 4)
        for _ in range(_MEMORY_ATTEMPTS):
            taken, returned = _take_and_return(platform, size)
            if min(taken, returned) >= size // 2:
                return
    require(taken >= size // 2, f"a tensor of {size} bytes lowers the free memory by {taken}")
    require(returned >= size // 2, f"{returned} bytes come back after a tensor of {size} is freed")


def _take_and_return(platform: Platform, size: int) -> tuple[int, int]:
    before = platform.memory().free
    block = torch.zeros(size // 4, dtype=torch.float32, device=platform.device)
    platform.synchronize()
    during = platform.memory().free
    del block
    platform.release_memory()
    return before - during, platform.memory().free - during
