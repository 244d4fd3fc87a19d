"""Compiling for a card reaches every kernel, and turns away those that the card could not run well."""

import importlib
import json
import pkgutil
import re
from dataclasses import replace
from pathlib import Path

import pytest

import omnihal.platforms.triton
from omnihal.cli import run
from omnihal.platforms import Platform
from omnihal.platforms.conformance.check import Failed
from omnihal.platforms.cross_compile.cards import CARDS, Card, find_card
from omnihal.platforms.cross_compile.checks import compile_checks, compile_op
from omnihal.platforms.cross_compile.shapes import SHAPES
from omnihal.platforms.errors import DeviceUnavailable
from omnihal.platforms.ops import OPS
from omnihal.platforms.triton import triton_kernels

triton = pytest.importorskip("triton", minversion="3.6")


def check(card, name):
    next(check for check in compile_checks(card) if check.name == f"compile/{name}").run(Platform())


def kernels_that_are_launched():
    """Those that Python code subscripts with a grid. The others are called from kernels."""
    package = omnihal.platforms.triton
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    return {
        value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and re.search(rf"\b{name}\[", Path(module.__file__).read_text())
    }


def test_the_shapes_reach_every_op_and_kernel(monkeypatch):
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *arguments, **keywords: kernel)
    card = CARDS["sm_90"]
    assert set(SHAPES) == {op for op in OPS if card.kernels(op)}
    reached = {
        k for op, shapes in SHAPES.items() for spec in shapes.values() for k in compile_op(card, op, spec)
    }
    assert reached == kernels_that_are_launched()


def test_a_kernel_that_needs_more_shared_memory_than_the_card_has_fails():
    card = CARDS["gfx942"]
    check(card, "embed/codes")
    with pytest.raises(Failed, match=r"bytes of shared memory, and a program may have 1,024"):
        check(replace(card, chip=card.chip._replace(shared_bytes=1024)), "embed/codes")


@pytest.mark.slow
def test_a_product_that_misses_the_matrix_units_fails(monkeypatch):
    monkeypatch.setattr(Card, "kernels", lambda card, op: triton_kernels(op))
    with pytest.raises(Failed, match="without the matrix units"):
        check(CARDS["sm_75"], "project/down-16")


def test_a_kernel_that_the_compiler_refuses_fails_with_the_cause(monkeypatch):
    monkeypatch.setattr("omnihal.platforms.triton.rowwise.power_of_two", lambda count: count + 1)
    with pytest.raises(Failed, match=r"it does not compile: .*power of 2"):
        check(CARDS["gfx942"], "rms_norm/8b")


def test_a_card_is_found_as_people_type_it_and_an_unknown_one_lists_the_known():
    assert find_card("SM90") is find_card("sm_90") is CARDS["sm_90"]
    with pytest.raises(DeviceUnavailable, match=r"'H100'.*sm_90 \(H100"):
        find_card("H100")


@pytest.mark.slow
def test_the_command_reports_that_nothing_ran(capsys):
    assert run(["check", "--compile-for", "gfx942", "--only", "compile/rope_store/decode", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["device"]["name"], report["device"]["compiled_only"]) == ("gfx942", True)
    assert [result["status"] for result in report["results"]] == ["passed"]


def test_the_command_refuses_a_device_beside_the_card(capsys):
    assert run(["check", "--compile-for", "sm_90", "--device", "cpu"]) == 2
    assert "leave out --device" in capsys.readouterr().err
