"""The CPU with the Triton kernels in Triton's interpreter: slow, and a check of them that needs no GPU."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from omnihal.platforms.interface import Platform, PlatformInfo, Probe
from omnihal.platforms.kernel import Kernel
from omnihal.platforms.optional_import import BrokenImport, import_optional
from omnihal.platforms.registry import Plugin
from omnihal.platforms.triton import triton_kernels

# The interpreter truncates where it should round to bfloat16, and multiplies its bit patterns as integers.
_DTYPES = (torch.float32, torch.float16)
_ADVICE = "install it with: pip install 'triton==3.6.*'"


class InterpreterPlatform(Platform):
    @classmethod
    def probe(cls) -> Probe:
        try:
            version = getattr(import_optional("triton"), "__version__", None)
        except BrokenImport as error:
            return Probe(False, f"triton {error}")
        if version is None:
            return Probe(False, f"triton is not installed; {_ADVICE}")
        if tuple(map(int, version.split(".")[:2])) < (3, 6):
            return Probe(False, f"the interpreter needs triton 3.6, not {version}; {_ADVICE}")
        return Probe(True)

    @property
    def info(self) -> PlatformInfo:
        base, triton = super().info, ("triton", importlib.import_module("triton").__version__)
        return replace(base, name="interpreter", versions=(*base.versions, triton), dtypes=_DTYPES)

    def kernels(self, op: str) -> Sequence[Kernel]:
        from omnihal.platforms.devices.interpreter.interpreting import interpret

        return [
            replace(kernel, run=partial(interpret, kernel.run), dtypes=_DTYPES, capturable=False, jit=False)
            for kernel in triton_kernels(op)
        ]


PLUGIN = Plugin(InterpreterPlatform, interface=1, priority=None)
