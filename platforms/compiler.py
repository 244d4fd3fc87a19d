"""`torch.compile`: its options in a worker, and an op's compiled reference as a candidate."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from omnihal.platforms.cache_folder import cache_folder
from omnihal.platforms.kernel import Kernel


@contextmanager
def compiler_options() -> Iterator[None]:
    """Changes the environment for good, so only a worker with a process of its own may enter it."""
    with suppress(OSError):  # With a read-only home, torch's temporary folder serves.
        (folder := cache_folder() / "inductor").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # One function serves every size and dtype of an op. A pool of compiling processes would outlive a
    # worker that is killed.
    with dynamo.patch(recompile_limit=256), inductor.patch(compile_threads=1):
        yield


@functools.cache
def compiled_kernel(reference: Callable[..., torch.Tensor]) -> Kernel:
    return Kernel("torch.compile", torch.compile(reference, dynamic=True, fullgraph=True), native=True)
