"""The C kernels are built once, and a machine that cannot have them runs without and says why."""

import ctypes
import functools
import logging
import os
import platform as host
import shlex
import shutil
import sys

import pytest
import torch

import omnihal
from omnihal.platforms import open_platform
from omnihal.platforms.devices.cpu import library, narrow_weights
from omnihal.platforms.ops.survey import survey

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """A process that has yet to look for the library, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        library, "_library_or_reason", functools.cache(library._library_or_reason.__wrapped__)
    )


def looked_for_anew():
    """The library as a new process would find it, in a test that has `fresh`."""
    library._library_or_reason.cache_clear()
    return library.native_library()


@pytest.fixture
def small_source(fresh, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    (source := tmp_path / "answer.c").write_text("int answer(void) { return 1; }")
    return source


def test_a_build_is_reused_until_its_source_changes(small_source, monkeypatch, tmp_path):
    first = looked_for_anew()
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        assert looked_for_anew().functions.answer() == 1
    small_source.write_text("int answer(void) { return 2; }")
    second = looked_for_anew()
    assert second.functions.answer() == 2
    kept = {path.name.rpartition("-")[0] for path in (tmp_path / "cache/omnihal/native").iterdir()}
    assert kept == {first.version, second.version}


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_build_that_was_cut_short_is_replaced(small_source, monkeypatch, tmp_path, share):
    looked_for_anew()
    (whole,) = (tmp_path / "cache/omnihal/native").iterdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    (folder := tmp_path / "other/omnihal/native").mkdir(parents=True)
    (folder / whole.name).write_bytes(whole.read_bytes()[: int(share * whole.stat().st_size)])
    assert looked_for_anew().functions.answer() == 1
    monkeypatch.setenv("CC", "no-such-compiler")
    assert looked_for_anew().functions.answer() == 1


def test_a_cache_that_may_hold_no_programs_still_saves_the_build(small_source, monkeypatch, tmp_path):
    def refusing(folder):
        def load(path):
            if path.endswith(".so") and folder in path and "torch" not in path:
                raise OSError("failed to map segment")
            return real(path)

        return load

    real = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", refusing(str(tmp_path)))
    looked_for_anew()
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        assert looked_for_anew().functions.answer() == 1
    monkeypatch.setattr(ctypes, "CDLL", refusing(""))
    assert "set XDG_CACHE_HOME" in looked_for_anew()


def test_options_in_cc_spoil_neither_the_build_nor_the_cache(small_source, monkeypatch):
    unwanted = "defined __FAST_MATH__ || defined __AVX512VL__"
    small_source.write_text(f"#if !({unwanted})\nint answer(void) {{ return ANSWER; }}\n#endif")
    processor = "-march=skylake-avx512" if host.machine() == "x86_64" else ""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    for answer in (1, 2):
        monkeypatch.setenv("CC", f"cc -ffast-math -fvisibility=hidden {processor} -DANSWER={answer}")
        assert looked_for_anew().functions.answer() == answer


@pytest.mark.parametrize("compiler", ["true", "false", "/", '"cc'])
def test_a_broken_cc_is_the_reason(small_source, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert "set CC" in library.native_library()


def test_the_terminals_interrupt_does_not_reach_the_compiler(small_source, monkeypatch):
    program = f"import os, sys; sys.exit(f'error: apart is {{os.getpgrp() != {os.getpgrp()}}}')"
    monkeypatch.setenv("CC", shlex.join([sys.executable, "-S", "-c", program]))
    assert "apart is True" in library.native_library()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finds_the_locks_free():
    with library._lock, narrow_weights._lock:
        if not (child := os.fork()):
            os._exit(library._lock.locked() or narrow_weights._lock.locked())
    assert os.waitpid(child, 0)[1] == 0


def test_a_cache_that_cannot_be_written_only_costs_a_build(small_source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(small_source))
    assert looked_for_anew().functions.answer() == 1


def test_a_compilers_complaint_is_the_reason(small_source):
    small_source.write_text("#error too old")
    assert "too old" in library.native_library()


@pytest.mark.skipif(host.machine() != "x86_64", reason="every 64-bit Arm processor has them")
def test_a_processor_without_the_instructions_is_the_reason(fresh, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert "AVX2" in library.native_library()


def test_with_no_compiler_the_tokens_are_the_same_and_the_reports_say_why(request, monkeypatch, caplog):
    def generate():
        with omnihal.load("tiny-text", device="cpu", random_weights=True, strict=True) as model:
            text = model.generate([7], max_tokens=12, temperature=0.9, top_k=20, seed=3, ignore_eos=True)
            return text.token_ids, model.stats().eager_decode_steps

    expected, eager_steps = generate()
    assert eager_steps == 0
    request.getfixturevalue("fresh")
    monkeypatch.setenv("CC", "no-such-compiler")
    with caplog.at_level(logging.WARNING, "omnihal"):
        assert generate()[0] == expected
        rows = {row.op: row for row in survey("cpu", False, all_sizes=False).kernels}
    reason = "no C compiler (no-such-compiler); install gcc or clang, or set CC"
    assert not open_platform("cpu").info.graphs
    assert (rows["sample"].kernel, rows["sample"].passed_over) == ("cpu", (f"native: {reason}",))
    assert [reason in message for message in caplog.messages] == [True]
