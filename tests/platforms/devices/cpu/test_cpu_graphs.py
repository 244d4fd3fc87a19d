"""The CPU's graphs, beyond the rows of the conformance kit."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from omnihal.platforms import open_platform
from omnihal.platforms.devices.cpu import projection
from tests.engines import drive

CPU = {"device": "cpu", "simulate": False}


@pytest.fixture
def cpu():
    platform = open_platform(**CPU)
    if not platform.info.graphs:
        pytest.skip("this machine has no native kernels")
    with platform.execution_mode():
        yield platform


def normalised(x):
    return projection.rms_norm(x, torch.ones(x.shape[1]), 1e-6)


def test_kernels_and_torchs_ops_replay_in_order(cpu):
    def work():
        y = normalised(x)[1:].t().contiguous()
        values, places = normalised(y.mul_(2).reshape(4, -1)).sort(-1)
        torch.add(values, 1, out=written)
        return projection.embed(x[None], places[:, :1] % 3)

    x, written = torch.zeros(3, 8), torch.zeros(4, 4)
    with cpu.capture() as graph:
        result = work()
    assert not written.any()
    for seed in range(2):
        x.copy_(torch.randn(3, 8, generator=torch.Generator().manual_seed(seed)))
        graph.replay()
        replayed = written.clone()
        assert torch.equal(result, work())
        assert torch.equal(replayed, written)


def test_a_run_of_kernels_is_one_call_and_reuses_its_memory(cpu):
    x, weight, graphs, places = torch.ones(4, 64), torch.ones(64), [], set()
    for _ in range(2):
        with cpu.capture() as graph:
            y = x
            for _ in range(20):
                y = projection.rms_norm(y, weight, 1e-6)
                places.add(y.data_ptr())
        graphs.append(graph)
    assert [len(graph.calls) for graph in graphs] == [1, 1]
    assert len(places) == 2


def test_a_graph_keeps_what_it_reads_and_the_last_release_frees_the_pool(cpu):
    x = torch.ones(1, 8)
    with cpu.capture() as graph:
        projection.rms_norm(x, x[0], 1e-6)
    kept = weakref.ref(x)
    del x
    assert kept() is not None and cpu._pool() is not None
    graph.release()
    assert kept() is None and cpu._pool() is None


def test_two_engines_graphs_share_nothing(cpu):
    x, other = torch.ones(4), open_platform(**CPU)
    with cpu.capture() as first:
        doubled = x * 2
    with other.capture() as second:
        tripled = x * 3
    first.replay()
    second.replay()
    assert (doubled.tolist(), tripled.tolist()) == ([2] * 4, [3] * 4)


def test_a_capture_leaves_other_threads_torch_alone(cpu):
    with ThreadPoolExecutor(1) as user:
        with cpu.capture() as graph:
            assert user.submit(lambda: torch.ones(3).sum().item()).result() == 3
            mode = user.submit(TorchDispatchMode().__enter__).result()
        user.submit(mode.__exit__, None, None, None).result()
    assert not graph.calls
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("work", [torch.Tensor.item, bool, lambda x: x.unsqueeze_(0)])
def test_what_a_replay_could_not_repeat_fails_the_capture(cpu, work):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="a graph cannot"), cpu.capture():
        work(x)
    assert normalised(x[None]).item() == pytest.approx(1)


def test_a_long_prompt_is_neither_padded_nor_captured(cpu):
    with drive("tiny-text", CPU, max_batch=1, max_context=64) as driver:
        driver.engine.warm_up()
        for rows, replays in ((16, 2), (17, 1), (32, 1)):  # Sampling the first token is always one.
            before = driver.engine.stats().graph_replays
            driver.run(driver.request([rows] * rows, max_tokens=1))
            assert driver.engine.stats().graph_replays - before == replays
