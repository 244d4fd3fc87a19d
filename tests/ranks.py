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
from omnihal.models.text.decoder import DecoderStage
from omnihal.plan import Plan
from omnihal.platforms import Platform
from omnihal.platforms.collectives import Communicator
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed import peers
from omnihal.runtime.engine import loaded_model
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.layers.experts import Experts
from omnihal.runtime.layers.linear import RowLinear
from omnihal.runtime.settings import Settings
from omnihal.runtime.stages.autoregressive import grammars
from omnihal.runtime.stages.drafts.draft_model import DraftModel
from omnihal.runtime.worker import children
from omnihal.runtime.worker.child_process import serve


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
    """A model config whose ranks misbehave while `folder` has a file named `<fault>-<rank>`."""

    inner: object
    folder: Path
    max_context: int
    vocabulary: int

    @property
    def weights_per_step(self):
        return self.inner.weights_per_step

    def build(self, loader, ops, max_batch):
        def has(fault):
            return (self.folder / f"{fault}-{rank}").exists()

        rank = loader.stage.index * loader.shards.size + loader.shards.rank

        if has("unreadable"):
            raise omnihal.CheckpointError("the disk is gone")
        if has("slow"):
            time.sleep(2.5)
        if not hasattr(ops, "planted"):
            ops.planted = True
            _plant(has, ops.selector.platform, self.folder / f"trace-{rank}")
        return self.inner.build(loader, ops, max_batch)


def _wrap(owner, name):
    def decorate(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: wrapper(inner, *arguments, **options))

    return decorate


def _plant(has, platform, trace):
    capturing = []

    @_wrap(platform, "capture")
    @contextmanager
    def capture(inner):
        with inner() as graph, ExitStack() as stack:
            capturing.append(graph)
            stack.callback(capturing.clear)
            yield graph

    @_wrap(RowLinear, "__call__")
    def layer(inner, self, x, residual, overwrite=False):
        decodes = len(x) == 1 and not overwrite  # A prompt's last layer has one token too, but not its first.
        if has("raise") or (has("raise_in_decode") and decodes) or (has("capture") and capturing):
            raise torch.OutOfMemoryError("no room")
        while has("hold"):
            time.sleep(0.01)
        if has("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if has("stall"):
            signal.pause()
        if has("skip"):
            return residual
        return inner(self, x, residual, overwrite) * (torch.nan if has("nan") else 1)

    @_wrap(DecoderStage, "forward")
    def stage(inner, self, x, *arguments):
        if has("trace"):
            with trace.open("a") as file:
                print(len(x), file=file)
        return inner(self, x, *arguments)

    @_wrap(Experts, "__call__")
    def experts(inner, *arguments):
        if has("stall_in_experts"):
            signal.pause()
        return inner(*arguments)

    @_wrap(Communicator, "broadcast")
    def hand_over(inner, *arguments):
        if has("hand_over"):
            raise RuntimeError("the link is down")
        return inner(*arguments)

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
    def sample(inner, *arguments):
        return inner(*arguments) // (2 if has("other_sample") else 1)

    @_wrap(DraftModel, "launch")
    def guess(inner, self, *arguments):
        given = inner(self, *arguments)
        if has("other_guess"):
            self.guesses.zero_()
        return given

    @_wrap(StagingBuffers, "collect")
    def results(inner, self):
        return [[array // 2 if has("other_ids") else array for array in arrays] for arrays in inner(self)]

    @_wrap(StagingBuffers, "has_completed")
    def has_completed(inner, self):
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
        inner = plan.processor.model_config
        plan.processor.model_config = Planted(inner, self._folder, inner.max_context, inner.vocabulary)
        model = omnihal.Model(plan)
        plan.processor.model_config = inner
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
