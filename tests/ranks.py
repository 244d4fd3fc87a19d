"""Starts ranks cheaply, and plants faults in them."""

import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing import forkserver
from pathlib import Path

import pytest
import torch

import omnihal
from omnihal.models.sensenova.denoiser import Denoiser
from omnihal.plan import Plan
from omnihal.platforms import Platform
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime import children, grammars, loaded_model, peers
from omnihal.runtime.child_process import serve
from omnihal.runtime.linear import RowLinear
from omnihal.runtime.settings import Settings
from omnihal.runtime.snapshot_ring import Lease


class _Forked:
    """As much of `Popen` as the parent uses."""

    def __init__(self, process):
        self._process, self.pid, self.kill = process, process.pid, process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


@contextmanager
def forked_ranks():
    """Inside, ranks fork from one process that has imported torch. Gives the list of those started."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__])

    def start_child(*arguments, **options):
        ours, theirs = context.Pipe()
        with theirs:
            (process := context.Process(target=serve, args=(theirs,))).start()
        started.append(_Forked(process))
        return started[-1], ours

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(children, "start_child", start_child)
        try:
            yield started
        finally:
            forkserver._forkserver._stop()


@dataclass(frozen=True)
class Planted:
    """A blueprint whose ranks misbehave while `folder` has a file named `<fault>-<rank>`."""

    inner: object
    folder: Path
    max_context: int
    vocabulary: int

    def build(self, loader, ops, max_batch):
        def has(fault):
            return (self.folder / f"{fault}-{loader.shards.rank}").exists()

        if has("unreadable"):
            raise omnihal.CheckpointError("the disk is gone")
        if has("slow"):
            time.sleep(2.5)
        if not hasattr(ops, "planted"):
            ops.planted = True
            _plant(has, ops.selector._platform)
        return self.inner.build(loader, ops, max_batch)


def _wrap(owner, name):
    def decorate(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: wrapper(inner, *arguments, **options))

    return decorate


def _plant(has, platform):
    capturing = []

    @_wrap(platform, "capture")
    @contextmanager
    def capture(inner):
        with inner() as graph, ExitStack() as stack:
            capturing.append(graph)
            stack.callback(capturing.clear)
            yield graph

    @_wrap(RowLinear, "__call__")
    def layer(inner, self, x, residual):
        if has("raise") or (has("raise_in_decode") and len(x) == 1) or (has("capture") and capturing):
            raise torch.OutOfMemoryError("no room")
        while has("hold"):
            time.sleep(0.01)
        if has("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if has("stall"):
            signal.pause()
        if has("skip"):
            return residual
        return inner(self, x, residual) * (torch.nan if has("nan") else 1)

    @_wrap(Denoiser, "forward")
    def step(inner, *arguments):
        if has("raise_in_step"):
            raise torch.OutOfMemoryError("no room")
        return inner(*arguments)

    @_wrap(Denoiser, "predict")
    def branch(inner, *arguments):
        if has("branch"):
            raise torch.OutOfMemoryError("no room")
        return inner(*arguments)

    @_wrap(peers._Group, "gather")
    def gather(inner, self, x):
        return torch.stack([x, x]) if has("skip_last") and x.dim() == 1 else inner(self, x)

    @_wrap(OpTable, "sample")
    def draw(inner, *arguments):
        return inner(*arguments) // (2 if has("other_draw") else 1)

    @_wrap(Lease, "collect")
    def results(inner, self):
        return [[array // 2 if has("other_ids") else array for array in arrays] for arrays in inner(self)]

    @_wrap(Lease, "has_landed")
    def landing(inner, self):
        return not has("late") and inner(self)

    @_wrap(grammars, "Matcher")
    def grammar(inner, *arguments):
        time.sleep(0.2 * has("late"))
        return inner(*arguments)

    @_wrap(OpTable, "page_size")
    def page_size(inner, self, spec):
        if has("other_kernel"):
            self.selector._fallbacks.report("a kernel", "it is planted")
        return 32 if has("other_kernel") else inner(self, spec)

    @_wrap(OpTable, "follows_length")
    def follows_length(inner, self, spec):
        return has("other_kernel") or inner(self, spec)

    @_wrap(Platform, "memory")
    def memory(inner, self):
        return replace(inner(self), free=2**20) if has("small") else inner(self)

    @_wrap(loaded_model, "HostCopy")
    def host_copy(inner, *arguments):
        if has("no_host"):
            raise MemoryError
        return inner(*arguments)


class Faults:
    def __init__(self, folder):
        self._folder = folder

    def load(self, model="tiny-text", **settings):
        defaults = {"device": "cpu", "dtype": "float32", "random_weights": True, "tensor_parallel": 2}
        plan = Plan.make(model, Settings.parse(**(defaults | settings)))
        inner = plan.front_end.blueprint
        plan.front_end.blueprint = Planted(inner, self._folder, inner.max_context, inner.vocabulary)
        model = omnihal.Model(plan)
        plan.front_end.blueprint = inner
        return model

    @contextmanager
    def __call__(self, *names):
        for name in names:
            (self._folder / name).touch()
        try:
            yield
        finally:
            for name in names:
                (self._folder / name).unlink()
