"""Triton is optional, and its interpreter is never left switched on."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omnihal.platforms import open_platform
from omnihal.platforms.ops.projection import RowSpec
from omnihal.platforms.registry import probe
from omnihal.platforms.triton import triton_kernels


@pytest.mark.slow
def test_importing_the_platforms_does_not_import_triton():
    modules = "omnihal.platforms.devices.cuda, omnihal.platforms.devices.interpreter"
    code = f"import sys, {modules}; print('triton' in sys.modules)"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "False"


def test_without_triton_its_kernels_are_absent_and_the_interpreter_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    (kernel,) = triton_kernels("rms_norm")
    assert "not installed" in kernel.declines(RowSpec(torch.float32, 1, 8))
    assert not probe("interpreter").usable
    assert "pip install" in probe("interpreter").reason


def test_an_interpreted_call_leaves_triton_as_it_was():
    triton = pytest.importorskip("triton", minversion="3.6")

    def state():
        language = triton.language
        owners = (triton.JITFunction, language, language.core, language.math, language.tensor, language.dtype)
        return [
            {
                name: id(inspect.getattr_static(owner, name))
                for name in dir(owner)
                if name != "__annotations__"
            }
            for owner in owners
        ]

    (kernel,) = open_platform("interpreter").kernels("rms_norm")
    before = state()
    result = kernel.run(torch.full((1, 8), 3.0), torch.ones(8), 0.0)
    assert torch.allclose(result, torch.ones(1, 8))
    assert state() == before
