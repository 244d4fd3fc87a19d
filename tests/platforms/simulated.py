"""Fixtures for tests of the simulator, which takes a process's one device slot for good."""

import os
import re
import subprocess
import sys
import textwrap
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from omnihal.platforms.errors import Error

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def simulated(platform):
    """`torch.<device type>` of the platform under test, idle. Skips unless that is simulated."""
    if not platform.info.simulated:
        pytest.skip("needs --device sim, or --simulate")
    if not hasattr(module := getattr(torch, platform.device_type), "graph"):
        pytest.skip("this stand-in offers only a part of the simulator")
    platform.synchronize()
    yield module
    platform.synchronize()


@pytest.fixture
def sim_rules(simulated):
    from omnihal.platforms.sim.state import state

    return state.rules


@pytest.fixture
def new_graph(platform, simulated, monkeypatch):
    """The simulator's graph class, as if no graph of an earlier test were alive.

    It is not the stand-in's subclass, whose failed captures would spoil the allocator for later tests.
    """
    from omnihal.platforms.sim.graph import Graph

    if not platform.info.graphs:
        pytest.skip("this architecture has no graphs")
    monkeypatch.setattr("omnihal.platforms.sim.graph._graphs_alive", weakref.WeakSet())
    return Graph


@pytest.fixture
def breaks(request):
    """Expects an error whose first line names the rule and a line of the test's file."""

    @contextmanager
    def expect(rule, detail=""):
        with pytest.raises(Error) as caught:
            yield caught
        assert isinstance(caught.value, RuntimeError)
        place = re.escape(request.path.name)
        assert re.search(rf"'{rule}' broken at \S*{place}:\d+: .*{detail}", str(caught.value).splitlines()[0])

    return expect


class Children:
    """Runs scripts in fresh processes, which see the packages and plugins written to `folder`."""

    _PRELUDE = """
        import sys, torch
        from omnihal.platforms import WorkerSettings, open_platform, registry
        from omnihal.platforms.errors import DeviceUnavailable

        def refusal(*args):
            try:
                open_platform(*args)
            except DeviceUnavailable as error:
                return str(error)
            raise AssertionError(f"{args} opened")
    """

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, source):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def entry_point(self, group, name, target):
        self.write(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        self.write(f"{name}-1.dist-info/entry_points.txt", f"[{group}]\n{name} = {target}\n")

    def run(self, source, copies=1, autoload=False):
        """The standard output of all copies. Each gets its number as its argument."""
        self.write("script.py", textwrap.dedent(self._PRELUDE) + textwrap.dedent(source))
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(autoload)),
        }
        children = [
            subprocess.Popen(
                [sys.executable, "script.py", str(number)],
                cwd=self.folder,
                env=environment,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            for number in range(copies)
        ]
        try:
            results = [child.communicate(timeout=300) for child in children]
        finally:
            for child in children:
                child.kill()
        assert not any(child.returncode for child in children), "".join(errors for _, errors in results)
        return "".join(output for output, _ in results).splitlines()


@pytest.fixture
def children(tmp_path):
    if torch.__version__ < "2.11":
        pytest.skip("the simulator needs torch 2.11")
    return Children(tmp_path)
