"""Checks for ordinary torch behaviour that the runtime relies on, and that young backends get wrong."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.conformance.check import CheckList, ramp, require_close, working
from omnihal.platforms.interface import Platform
from omnihal.platforms.ops.comparison import HOST
from omnihal.platforms.ops.projection import PROJECT
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.sampling import MIX_SECOND
from omnihal.platforms.ops.selection import dtype_name

BEHAVIOUR_CHECKS = CheckList()


@BEHAVIOUR_CHECKS.add(
    "torch/views", "Have the backend's views share their base's memory, and in-place ops honour strides."
)
def _views(platform: Platform) -> None:
    def written(device: torch.device) -> dict[str, Tensor]:
        bases = [ramp().view(8, 8).to(device) for _ in range(5)]
        source = ramp(100).view(8, 8).to(device)
        bases[0][2:4].copy_(source[:2])
        bases[1][:, 3:5].copy_(source[:, :2])
        bases[2].view(-1, 4).index_copy_(0, torch.tensor([9, 2]).to(device), source[:2, :4])
        bases[3].transpose(0, 1)[1].add_(source[0])
        earlier = bases[4][5:]
        bases[4].copy_(source)
        names = ("copy_ into rows", "copy_ into columns", "index_copy_ into a view", "add_ into a transpose")
        return {**dict(zip(names, bases, strict=False)), "a view after a write to its base": earlier}

    with working(platform):
        expected = written(HOST)
        for subject, actual in written(platform.device).items():
            require_close(actual, expected[subject], subject)


@BEHAVIOUR_CHECKS.add(
    "torch/int64",
    "Compute int64 in all 64 bits, never as int32 or floats: sampling noise is an integer hash.",
)
def _int64(platform: Platform) -> None:
    def hashed(x: Tensor) -> Tensor:
        product = x * MIX_SECOND + x
        return torch.stack([product, product >> 15, product & 0xFFFFFFFF, product ^ x])

    with working(platform):
        x = torch.tensor([1, 2**24 + 1, 2**31 - 1, 2**31 + 3, 2**32 - 1], dtype=torch.int64)
        require_close(hashed(x.to(platform.device)), hashed(x), "products of 32-bit numbers")


@BEHAVIOUR_CHECKS.add(
    "torch/rounding", "Convert to 16 bits by rounding to the nearest: cutting bits off shrinks every value."
)
def _rounding(platform: Platform) -> None:
    x = RandomTensors(HOST).normal((256,), torch.float32, mean=8)
    for dtype in platform.info.dtypes:
        with working(platform, dtype):
            require_close(x.to(platform.device).to(dtype), x.to(dtype), f"float32 to {dtype_name(dtype)}")


@BEHAVIOUR_CHECKS.add(
    "torch/true-float32",
    "In configure_worker, turn TF32 off with hold_flag, whatever settings.dtype is, and enter super()'s.",
)
def _true_float32(platform: Platform) -> None:
    make, before = RandomTensors(HOST), torch.get_float32_matmul_precision()
    x, weight = make.normal((128, 512), torch.float32), make.normal((256, 512), torch.float32)
    expected, tolerance = (x.double() @ weight.double().T).float(), PROJECT.tolerance(torch.float32)
    torch.set_float32_matmul_precision("high")  # As a program that hosts the library may have done.
    try:
        for dtype in platform.info.dtypes:  # 16-bit models compute some parts in float32.
            with working(platform, dtype):
                x, weight = x.to(platform.device), weight.to(platform.device)
                worker = f"in a {dtype_name(dtype)} worker"
                require_close(F.linear(x, weight), expected, f"linear {worker}", tolerance)
                batched = x.view(2, 64, 512) @ torch.stack([weight.T] * 2)
                require_close(batched.view(128, 256), expected, f"a batched product {worker}", tolerance)
    finally:
        torch.set_float32_matmul_precision(before)


@BEHAVIOUR_CHECKS.add(
    "torch/non-finite",
    "Build the backend without fast-math: unwritten KV pages may hold NaN, and masked scores are -inf.",
)
def _non_finite(platform: Platform) -> None:
    with working(platform):
        x = torch.tensor([[2.0, torch.nan, torch.inf, 2.0, -torch.inf]]).to(platform.device)
        broken = ~(x.abs() < torch.inf)
        require_close(broken, torch.tensor([[False, True, True, False, True]]), "comparing NaN and infinity")
        weights = x.masked_fill(broken, -torch.inf).softmax(-1)
        require_close(weights, torch.tensor([[0.5, 0, 0, 0.5, 0]]), "a softmax over masked scores", 1e-6)


@BEHAVIOUR_CHECKS.add(
    "torch/second-thread",
    "Bind the device in configure_worker, and keep no state for one thread only: an engine has its own.",
)
def _second_thread(platform: Platform) -> None:
    def work() -> Tensor:
        with working(platform):
            y = x + 1
            if platform.info.graphs:
                with platform.capture() as graph:
                    y.copy_(x + 1)
                y.copy_(x)
                graph.replay()
                platform.synchronize()
                graph.release()
            return y.to(HOST)

    with working(platform):
        x = ramp().to(platform.device)
        platform.synchronize()
    with ThreadPoolExecutor(1) as pool:
        require_close(pool.submit(work).result(), ramp(1), "work in a second thread")
