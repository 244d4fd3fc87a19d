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
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from omnihal.platforms.cache_folder import cache_folder
from omnihal.platforms.devices.cpu.locks import process_lock
from omnihal.platforms.errors import Error, describe

log = logging.getLogger("omnihal")

SOURCES = Path(__file__).parent / "c"
_FLAGS = (  # They follow any options in CC, and so overrule them.
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=default"),
    *("-fno-fast-math", "-ffp-contract=fast", "-fno-strict-aliasing"),
)
_AVX2 = ("-march=x86-64", "-mavx2", "-mfma", "-mf16c")  # Other processors may share the cache.
_INSTRUCTIONS = {"AVX512": ("-mavx512f", *_AVX2), "AVX2": _AVX2, "NEON": ()}
_BUILD_SECONDS = 300

_lock = process_lock()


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
    except (_Unavailable, OSError, subprocess.SubprocessError) as error:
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
    compiler, *options = _compiler()
    flags = (*options, *_FLAGS, *_INSTRUCTIONS[instructions])
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    version = f"{instructions}-{_digest(repr((sources, flags, host.system(), host.libc_ver())).encode())}"
    for code in _kept(version):
        with suppress(_Unavailable):
            return Library(_open(code, version), version, in_parallel)
    return Library(_open(_build(compiler, flags), version), version, in_parallel)


def _compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise _Unavailable(f"CC is not a command ({error}); set CC to gcc or clang") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _file_name(code: bytes, version: str) -> str:
    return f"{version}-{_digest(code)}.so"


def _kept(version: str) -> Iterator[bytes]:
    """The earlier builds that are whole. Loading one that was cut short would kill the process."""
    with suppress(OSError):
        for path in (cache_folder() / "native").glob(f"{version}-*.so"):
            if path.name == _file_name(code := path.read_bytes(), version):
                yield code


def _open(code: bytes, version: str) -> ctypes.CDLL:
    name = _file_name(code, version)
    with suppress(OSError):
        return _open_at(cache_folder() / "native" / name, code)
    try:
        with tempfile.TemporaryDirectory() as folder:  # The cache is read-only, or may hold no programs.
            return _open_at(Path(folder) / name, code)
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to a folder that may hold programs"
        raise _Unavailable(f"the build does not load ({error}); {remedy}") from None


def _open_at(path: Path, code: bytes) -> ctypes.CDLL:
    """Other processes may write it at the same time, and see it whole or not at all."""
    if not path.is_file() or path.read_bytes() != code:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder) / path.name).write_bytes(code)
            draft.replace(path)
    return ctypes.CDLL(str(path))


def _build(compiler: str, flags: tuple[str, ...]) -> bytes:
    """In a session of its own, so that a Ctrl-C which the program survives does not cost it the kernels."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "kernels.so"
        command = [compiler, *flags, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"]
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_BUILD_SECONDS,
                start_new_session=True,
            )
        except OSError:
            raise _Unavailable(f"no C compiler ({compiler}); install gcc or clang, or set CC") from None
        if result.returncode or not built.is_file():
            lines = [line for line in result.stderr.splitlines() if "error" in line]
            cause = lines[0] if lines else f"exit status {result.returncode}, and no library"
            raise _Unavailable(f"{compiler} failed ({cause}); set CC to gcc or clang")
        return built.read_bytes()
