"""Mistakes that show only on an accelerator, planted in the real code. `omnihal check` must catch each."""

import weakref
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest
import torch

from omnihal.conformance.models import model_checks
from omnihal.conformance.outcome import run_check
from omnihal.conformance.results import Status, Target
from omnihal.models.text.decoder import TextDecoder
from omnihal.platforms import Kernel, accelerator, open_platform
from omnihal.platforms.conformance import platform_rows
from omnihal.platforms.ops.projection import rms_norm
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.stages.autoregressive.steps import AutoregressiveSteps
from tests.platforms.conformance.running import one_thread  # noqa: F401

MODEL, KERNEL = "model/text/float32/alone", "kernel/rms_norm/planted/float32"


class Kit:
    def __init__(self, target, patch):
        self.target, self.patch = target, patch
        self.platform = open_platform(**target)

    def outcome(self, name):
        checks = [*platform_rows(self.platform), *model_checks(self.platform, Target(**self.target))]
        return run_check(next(check for check in checks if check.name == name), self.platform)

    def passes(self, name):
        outcome = self.outcome(name)
        return outcome.status is Status.PASSED or pytest.fail(outcome.detail)

    def failure(self, name):
        outcome = self.outcome(name)
        assert outcome.status is Status.FAILED
        return outcome.detail

    def offer_rms_norm(self, kernel):
        self.patch.setattr(self.platform, "kernels", lambda op: (kernel,) if op == "rms_norm" else ())


@pytest.fixture
def kit(target, monkeypatch):
    kit = Kit(target, monkeypatch)
    if not kit.platform.info.simulated:
        pytest.skip("needs --device sim, or --simulate")
    monkeypatch.setattr("omnihal.platforms.sim.graph._graphs_alive", weakref.WeakSet())
    yield kit
    monkeypatch.undo()
    with suppress(RuntimeError):  # What the fault left in flight.
        kit.platform.synchronize()


@pytest.fixture
def graphs(kit):
    if not kit.platform.info.graphs:
        pytest.skip("this architecture has no graphs")


@pytest.mark.parametrize("name", [MODEL, "platform/allocate_pinned"])
def test_control_with_nothing_planted(kit, name):
    assert kit.passes(name)


def test_capture_outside_the_platforms_mode(kit, graphs, monkeypatch):
    capture, register = kit.platform.capture, GraphRegistry.capture

    @contextmanager
    def outside():
        with ExitStack() as stack:
            with torch.inference_mode(False):
                graph = stack.enter_context(capture())
            yield graph

    def decode_outside(self, name, work):
        monkeypatch.setattr(kit.platform, "capture", outside if name.startswith("decode") else capture)
        register(self, name, work)

    monkeypatch.setattr(GraphRegistry, "capture", decode_outside)
    assert "'RNG inference tensor'" in kit.failure(MODEL)


def test_replay_outside_the_platforms_mode(kit, graphs, monkeypatch):
    monkeypatch.setattr(GraphRegistry, "run", torch.inference_mode(False)(GraphRegistry.run))
    assert "'RNG inference tensor'" in kit.failure(MODEL)


def test_pinned_buffer_made_in_inference_mode(kit, monkeypatch):
    def allocate_pinned(self, shape, dtype):
        return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)

    monkeypatch.setattr(accelerator.Accelerator, "allocate_pinned", allocate_pinned)
    assert "is an inference tensor" in kit.failure("platform/allocate_pinned")


def test_fused_kernel_used_for_a_dtype_that_it_refuses(children):
    """The switch holds for the life of a process, so this one takes a child."""
    control, claimed, ignored = children.run(f"""
        import dataclasses, pytest
        from omnihal.platforms.ops.selection import Selector
        from tests.omnihal.conformance.test_planted_faults import Kit

        torch.set_num_threads(1)
        kit = Kit(dict(device="musa", simulate="float32_rms_norm=off"), pytest.MonkeyPatch())
        fused = kit.platform.kernels("rms_norm")[0]
        honest = dataclasses.replace(fused, dtypes=(torch.bfloat16, torch.float16))
        kit.offer_rms_norm(honest)
        print(kit.passes("{MODEL}"))

        kit.offer_rms_norm(dataclasses.replace(fused, dtypes=(torch.float32,)))
        print(kit.failure("kernel/rms_norm/torch_musa/float32"))

        kit.offer_rms_norm(honest)
        Selector._objection = lambda self, op, kernel, spec: None
        print(kit.failure("{MODEL}"))
    """)
    assert control == "True" and "'refused op'" in claimed and "'refused op'" in ignored


def test_item_in_a_decode_step(kit, graphs, monkeypatch):
    forward = TextDecoder.forward

    def reading(self, inputs, positions, caches, batch, *rows):
        if len(inputs) == len(batch.lengths):
            batch.lengths.max().item()
        return forward(self, inputs, positions, caches, batch, *rows)

    monkeypatch.setattr(TextDecoder, "forward", reading)
    failure = kit.failure(MODEL)
    assert "the graph for decode" in failure and f"'no sync in capture' broken at {__file__}" in failure


def test_length_baked_into_a_graph(kit, graphs, monkeypatch):
    forward = TextDecoder.forward

    def baking(self, inputs, positions, caches, batch, *rows):
        lengths = torch.full_like(batch.lengths, batch.host_lengths[0])
        return forward(self, inputs, positions, caches, batch._replace(lengths=lengths), *rows)

    monkeypatch.setattr(TextDecoder, "forward", baking)
    assert "the CPU clearly prefers" in kit.failure(MODEL)

    info = replace(kit.platform.info, graphs=False)
    monkeypatch.setattr(type(kit.platform), "info", info)
    assert kit.passes(MODEL)  # The same code is right when it runs eagerly.


def test_host_read_before_the_copys_event(kit, monkeypatch):
    if "streams" in kit.platform.info.defaults:
        pytest.skip("copies block on this device")
    collect = StagingBuffers.collect

    def hasty(self):
        with monkeypatch.context() as patch:
            patch.setattr(self._completed, "synchronize", lambda: None)
            results = collect(self)
        self._completed.synchronize()
        return results

    monkeypatch.setattr(StagingBuffers, "collect", hasty)
    assert "logits that are NaN or infinite" in kit.failure(MODEL)  # The count of them is still poison.


def test_output_overwritten_by_the_next_replay(kit, graphs, monkeypatch):
    piece = StagingBuffers._piece

    def no_snapshot(self, arena, like):
        return like if arena is self._snapshots else piece(arena, like)

    monkeypatch.setattr(StagingBuffers, "_piece", no_snapshot)
    assert "'streams need waits'" in kit.failure(MODEL)


def test_kv_buffer_reallocated_under_a_live_graph(kit, graphs, monkeypatch):
    launch = AutoregressiveSteps.launch

    def growing(self, staging, schedule):
        if schedule.sequences[0].sampled == 3:
            self.caches[0] = self.caches[0]._replace(keys=self.caches[0].keys.clone())
        return launch(self, staging, schedule)

    monkeypatch.setattr(AutoregressiveSteps, "launch", growing)
    assert "'graphs need their buffers'" in kit.failure(MODEL)


def test_kernel_that_is_slightly_wrong(kit):
    kit.offer_rms_norm(Kernel("planted", rms_norm))
    assert kit.passes(KERNEL)

    kit.offer_rms_norm(Kernel("planted", lambda x, weight, eps: rms_norm(x, weight, eps * 1.01)))
    assert "off the reference" in kit.failure(KERNEL)
    assert "falls back from planted rms_norm" in kit.failure(MODEL)
