"""Which names a new device may take."""

import keyword
import re

import torch

from omnihal.platforms.registry import BUILT_IN_NAMES

LONGEST = 32


def reason_to_refuse(name: str) -> str | None:
    """A name must serve as a torch device type, as `torch.<name>`, and in a package's name."""
    # torch reads a digit as the start of the device's index.
    if not re.fullmatch(r"[a-z]+(_[a-z]+)*", name) or len(name) > LONGEST:
        return f"use up to {LONGEST} lower-case letters, with single underscores between them, such as acme"
    if name == "auto" or name in BUILT_IN_NAMES:
        return "omnihal has it built in; choose another name"
    if keyword.iskeyword(name):
        return "it is a Python keyword; choose another name"
    if name != "privateuseone" and name == torch.device("privateuseone").type:
        return None  # The vendor's backend is loaded, and is what is being ported.
    try:
        torch.device(name)
    except RuntimeError:
        taken = hasattr(torch, name) or hasattr(torch.Tensor, name) or hasattr(torch.nn.Module, name)
        return "torch uses that name for something else; choose another name" if taken else None
    return "it is one of torch's own devices; choose another name"
