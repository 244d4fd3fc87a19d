"""A candidate implementation of an op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _takes_any(spec: Any) -> str | None:
    return None


@dataclass(frozen=True)
class Kernel:
    """What `Platform.kernels` offers. It runs only after it has agreed with the op's reference."""

    provider: str
    run: Callable[..., torch.Tensor]
    """Takes the reference's arguments, by position."""
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    declines: Callable[[Any], str | None] = _takes_any
    """Given the op's spec (dtype, sizes, token bucket), says why the kernel does not apply, or None."""
    capturable: bool = True
    native: bool = False
    """It works on raw device memory (Triton, a C extension), so the simulator cannot run it."""
    version: str = ""
    """The version of a library behind `run`. A new one is compared with the reference again."""
    page_size: int = 1
    """Paged attention: a KV page must hold a multiple of this many tokens."""
    follows_length: bool = False
    """Paged attention: its cost follows the lengths and not the table's width, so one graph serves all."""
    before_replay: Callable[..., None] | None = None
    """Called before each replay of a graph that holds this kernel, with the captured call's arguments."""
    whole_pages_from: int | None = None
    """Paged attention: in pages of this many tokens or more, it reads values up to the end of a sequence's
    last page and weighs those past the length by zero. The runtime then keeps them finite."""
    jit: bool = False
    """It compiles at its first call for each set of sizes, and several threads may call it at once."""
    fp8_cache: bool = False
    """It also takes a KV cache of 8-bit floats. Without this, it is never offered one."""

    def reads_whole_pages(self, page_size: int) -> bool:
        return self.whole_pages_from is not None and page_size >= self.whole_pages_from

    @staticmethod
    def absent(provider: str, reason: str) -> "Kernel":
        """A candidate that is not installed here, so that reports can say why it was passed over."""

        def run(*arguments: object) -> torch.Tensor:
            raise RuntimeError(f"{provider} is absent: {reason}")

        return Kernel(provider, run, declines=lambda spec: reason)
