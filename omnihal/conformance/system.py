"""What a report says of the machine and its packages."""

import platform
from importlib import metadata

# The ROCm and XPU builds of torch install Triton under other names.
_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "triton-xpu", "pytorch-triton-xpu")
_PACKAGES = ("torch", "torch_musa", "torch_npu", *_TRITONS, "flash_attn", "numpy", "transformers", "qwen-tts")


def describe_system() -> str:
    return f"{platform.system()} {platform.machine()}, {versions()}"


def versions() -> str:
    """Of this interpreter and its packages."""
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)
