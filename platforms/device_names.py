"""Which names a new device may take."""

import keyword
import re

import torch

from omnihal.platforms.registry import BUILT_IN_NAMES, RESERVED_NAMES
from omnihal.platforms.simulation import is_torchs_own

LONGEST = 32
_NO_ACCELERATORS = ("meta", "lazy", "mkldnn", "ideep", "opengl", "opencl", "hip", "privateuseone")
"""Types that torch has for other purposes."""


def reason_to_refuse(name: str) -> str | None:
    """A name must serve as a torch device type, as `torch.<name>`, and in a package's name."""
    # torch reads a digit as the start of the device's index.
    if not re.fullmatch(r"[a-z]+(_[a-z]+)*", name) or len(name) > LONGEST:
        return f"use up to {LONGEST} lower-case letters, with single underscores between them, such as acme"
    if name in ("auto", "generic", *RESERVED_NAMES):
        return "omnihal has it built in; choose another name"
    if keyword.iskeyword(name):
        return "it is a Python keyword; choose another name"
    if name in _NO_ACCELERATORS:
        return "torch has it for something other than an accelerator; choose another name"
    if name in (*BUILT_IN_NAMES, torch.device("privateuseone").type) or is_torchs_own(name):
        return None  # It is the backend that is being ported.
    taken = hasattr(torch, name) or hasattr(torch.Tensor, name) or hasattr(torch.nn.Module, name)
    return "torch uses that name for something else; choose another name" if taken else None
