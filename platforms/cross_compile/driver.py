"""A stand-in for Triton's driver, under which a launch compiles its kernel for a card and runs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from omnihal.platforms.cross_compile.cards import Card
from omnihal.platforms.triton.chip import assuming


class _Driver:
    def __init__(self, card: Card) -> None:
        self._card = card

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self._card.chip.backend, self._card.chip.architecture, self._card.chip.warp_size)

    def get_current_device(self) -> str:
        """Triton keeps compiled kernels by device, so the card's name keeps them apart from any other's."""
        return self._card.name

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def compiling_for(card: Card) -> Iterator[list[CompiledKernel]]:
    """Gathers the kernel of each launch inside. Meanwhile no other thread may launch one."""
    compiled: list[CompiledKernel] = []
    run = JITFunction.run

    def compile_only(function: JITFunction, *arguments: Any, **keywords: Any) -> None:
        compiled.append(run(function, *arguments, **(keywords | {"warmup": True})))

    # `set_active` cannot be undone on a machine that has no real driver.
    driver = patch.object(triton.runtime.driver, "_active", _Driver(card))
    with driver, patch.object(JITFunction, "run", compile_only), assuming(card.chip):
        yield compiled
