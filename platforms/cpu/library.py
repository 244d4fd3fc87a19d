"""Builds the C kernels with the system's compiler, once for each source and instruction set."""

import ctypes
import functools
import hashlib
import logging
import os
import platform as host
import shlex
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from omnihal.platforms.cache_folder import cache_folder
from omnihal.platforms.errors import Error, describe

log = logging.getLogger("omnihal")

SOURCES = Path(__file__).parent / "c"
_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-ffp-contract=fast", "-fno-strict-aliasing")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_INSTRUCTIONS = {"AVX512": ("-mavx512f", *_AVX2), "AVX2": _AVX2, "NEON": ()}
_BUILD_SECONDS = 300

_lock = threading.Lock()


class _Unavailable(Error):
    pass


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    version: str
    in_parallel: ctypes.c_void_p
    """The entry to torch's OpenMP threads. A second pool would spin on the cores that those need."""


def native_library() -> Library | str:
    """The kernels, or why this machine has none."""
    with _lock:
        return _library_or_reason()


@functools.cache
def _library_or_reason() -> Library | str:
    try:
        return _load()
    except (_Unavailable, OSError, ValueError, subprocess.SubprocessError) as error:
        log.warning("the CPU runs without its native kernels, so more slowly: %s", describe(error))
        return describe(error)


def _load() -> Library:
    arm = host.machine() in ("aarch64", "arm64")
    instructions = "NEON" if arm else torch.backends.cpu.get_cpu_capability()
    if instructions not in _INSTRUCTIONS:
        raise _Unavailable("needs a processor with AVX2, or a 64-bit Arm one")
    try:
        in_parallel = ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except AttributeError:
        raise _Unavailable("needs a build of torch with OpenMP") from None
    flags = (*_FLAGS, *_INSTRUCTIONS[instructions])
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((sources, flags, host.system(), host.libc_ver())).encode()).hexdigest()
    version = f"{instructions}-{digest[:16]}"
    return Library(_open(cache_folder() / "native" / f"{version}.so", flags), version, in_parallel)


def _open(cached: Path, flags: tuple[str, ...]) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        return _build(cached, flags)
    with tempfile.TemporaryDirectory() as folder:  # The cache is read-only, or may hold no programs.
        return _build(Path(folder) / cached.name, flags)


def _build(target: Path, flags: tuple[str, ...]) -> ctypes.CDLL:
    """Other processes may build it at the same time, and see it whole or not at all."""
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder) / target.name
        command = [*compiler, *flags, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_BUILD_SECONDS
            )
        except FileNotFoundError:
            raise _Unavailable(f"no C compiler ({compiler[0]}); install gcc or clang, or set CC") from None
        if result.returncode:
            lines = [line for line in result.stderr.splitlines() if "error" in line]
            cause = lines[0] if lines else f"exit status {result.returncode}"
            raise _Unavailable(f"{compiler[0]} failed ({cause}); set CC to gcc or clang")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(target)
    return ctypes.CDLL(str(target))
