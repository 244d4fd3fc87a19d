"""The simulator's rules for capture and replay."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
import torch

pytestmark = pytest.mark.usefixtures("new_graph")


@pytest.fixture
def x(platform):
    return torch.arange(4.0, device=platform.device)


def test_a_capture_computes_nothing(platform, x):
    with platform.capture() as graph:
        x.add_(1)
        x[1:].mul_(2)
        y, places = x * 10, x.argmax()
    assert x.tolist() == [0, 1, 2, 3]
    assert y.isnan().all() and places.item() > 2**60
    graph.replay()
    assert y.tolist() == [10, 40, 60, 80] and places.item() == 3


def test_a_capture_does_not_depend_on_the_values_in_its_buffers(platform, x):
    places = torch.empty(2, dtype=torch.int64, device=platform.device)
    with platform.capture() as graph:
        y = x.index_select(0, places)
        x.index_fill_(0, places, -1)
    places.copy_(torch.tensor([3, 1]))
    graph.replay()
    assert y.tolist() == [3, 1] and x.tolist() == [0, -1, 2, -1]


def test_a_capture_draws_no_random_numbers(platform):
    torch.manual_seed(5)
    expected = [torch.rand(3, device=platform.device).tolist() for _ in range(2)]
    torch.manual_seed(5)
    with platform.capture() as graph:
        noise = torch.rand(3, device=platform.device)
    for numbers in expected:
        graph.replay()
        assert noise.tolist() == numbers


def test_a_replay_sees_new_inputs_but_no_new_host_values(platform, x):
    length, scale = 2, torch.tensor(3.0)
    with platform.capture() as graph:
        y = x[:length].sum() * scale + length
    length = 4
    scale.fill_(100)
    x.add_(1)
    graph.replay()
    assert y.item() == 11


def test_a_replay_overwrites_the_output_that_was_kept(platform, x):
    with platform.capture() as graph:
        y = x + 1
    graph.replay()
    kept, snapshot = y[:2], y[:2].clone()
    x.zero_()
    graph.replay()
    assert kept.tolist() == [1, 1] and snapshot.tolist() == [1, 2]


def test_memory_from_empty_keeps_nothing_between_replays(platform, x):
    with platform.capture() as graph:
        scratch = torch.empty_like(x)
        before = scratch.clone()
        scratch.copy_(x)
    graph.replay()
    graph.replay()
    assert before.isnan().all()


def test_a_buffer_replaced_under_a_graph_fails_the_replay(platform, breaks):
    cache = torch.zeros(8, device=platform.device)
    with platform.capture() as graph:
        cache[:4].add_(1)
    view = cache[6:]
    cache = torch.zeros(16, device=platform.device)
    graph.replay()
    del view
    with breaks("graphs need their buffers", r"test_graphs.py:\d+ has been freed"):
        graph.replay()


def test_a_replay_spoils_the_outputs_of_later_graphs_in_its_pool(platform, x):
    with platform.capture() as first:
        early = x + 1
    with platform.capture() as second:
        late = x + 2
    first.replay()
    second.replay()
    assert early.tolist() == [1, 2, 3, 4] and late.tolist() == [2, 3, 4, 5]
    first.replay()
    assert late.isnan().all()


def test_graphs_with_outputs_outside_the_pool_replay_in_any_order(platform, x):
    outputs, graphs = torch.zeros(20, 4, device=platform.device), []
    for number in range(20):
        with platform.capture() as graph:
            outputs[number].copy_((x + number).cumsum(0) * 2 - x)
        graphs.append(graph)
    for graph in graphs[::-2] + graphs[::2]:
        graph.replay()
    assert torch.equal(outputs.cpu(), (x.cpu() + torch.arange(20)[:, None]).cumsum(1) * 2 - x.cpu())


def test_captures_reuse_the_memory_that_earlier_ones_freed(platform, x):
    graphs, addresses = [], set()
    for _ in range(10):
        with platform.capture() as graph:
            addresses.add((x + 1).data_ptr())
        graphs.append(graph)
    assert len(addresses) == 1


def test_two_streams_may_not_replay_from_one_pool_at_once(platform, simulated, x, breaks):
    graphs = []
    for _ in range(2):
        with platform.capture() as graph:
            x + 1
        graphs.append(graph)
    platform.synchronize()
    graphs[0].replay()
    with simulated.stream(simulated.Stream()), breaks("streams need waits"):
        graphs[1].replay()


SYNCS = {
    "item": lambda x, platform: x[0].item(),
    "bool": lambda x, platform: bool(x.any()),
    "cpu": lambda x, platform: x.cpu(),
    "tolist": lambda x, platform: x.tolist(),
    "equal": lambda x, platform: torch.equal(x, x),
    "mask": lambda x, platform: x[x > 0],
    "mask write": lambda x, platform: x.__setitem__(x > 0, 0.0),
    "list index": lambda x, platform: x[[0]],
    "host index": lambda x, platform: x[torch.tensor([0])],
    "tensor": lambda x, platform: torch.tensor([1.0], device=x.device),
    "pageable": lambda x, platform: x.copy_(torch.ones(4), non_blocking=True),
    "blocking": lambda x, platform: x.copy_(platform.allocate_pinned((4,), x.dtype)),
    "nonzero": lambda x, platform: x.nonzero(),
    "unique": lambda x, platform: x.unique(),
    "repeats": lambda x, platform: x.repeat_interleave(x.long()),
    "device": lambda x, platform: platform.synchronize(),
    "event": lambda x, platform: platform.event().synchronize(),
    "query": lambda x, platform: platform.event().query(),
}


@pytest.mark.parametrize("sync", SYNCS.values(), ids=SYNCS)
def test_a_sync_fails_the_capture_and_leaves_the_device_usable(platform, x, breaks, sync):
    with breaks("no sync in capture"), platform.capture():
        x.add_(1)
        sync(x, platform)
    with platform.capture() as graph:
        y = x + 1
    graph.replay()
    assert y.tolist() == [1, 2, 3, 4]


def test_a_swallowed_sync_still_fails_the_capture(platform, x, breaks):
    with breaks("no sync in capture"), platform.capture(), suppress(RuntimeError):
        x.tolist()


def test_indexing_and_repeats_of_known_size_can_be_captured(platform, x):
    counts = torch.tensor([2, 0, 1, 0], device=platform.device)
    with platform.capture() as graph:
        picked, repeated = x[counts], x.repeat_interleave(counts, output_size=3)
    graph.replay()
    assert picked.tolist() == [2, 0, 1, 0] and repeated.tolist() == [0, 0, 2]


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_another_threads_wait_breaks_only_a_global_capture(simulated, new_graph, x, breaks, mode):
    graph = new_graph()
    with simulated.stream(simulated.Stream()), ThreadPoolExecutor(1) as other:
        graph.capture_begin(capture_error_mode=mode)
        error = other.submit(lambda: x.tolist()).exception()
        with breaks("no sync in capture") if mode == "global" else nullcontext():
            graph.capture_end()
    assert (error is None) == (mode == "thread_local")


def test_a_capture_needs_a_stream_of_its_own(new_graph, breaks):
    with breaks("capture protocol", "default"):
        new_graph().capture_begin()


def test_a_released_graph_does_not_replay(platform, x, breaks):
    with platform.capture() as graph:
        x.add_(1)
    graph.release()
    with breaks("capture protocol", "released"):
        graph.replay()


def test_copies_in_a_graph_are_late_at_each_replay(platform, x):
    source, target = (platform.allocate_pinned((4,), x.dtype).zero_() for _ in range(2))
    with platform.capture() as graph:
        platform.current_stream().copy(x, source)
        platform.current_stream().copy(target, x * 2)
    assert target.tolist() == [0] * 4
    for value in (1, 2):
        source.fill_(value)
        graph.replay()
        assert target.isnan().all()
        platform.synchronize()
        assert target.tolist() == [2 * value] * 4


def test_graphs_begun_in_inference_mode_stay_in_it(platform, sim_rules, x, breaks):
    if not sim_rules.rng_inference_tensor:
        pytest.skip("the quirk is off")
    with platform.capture() as graph:
        y = x + 1
    with torch.inference_mode(False):
        with breaks("RNG inference tensor", "Inplace update to inference tensor outside InferenceMode"):
            graph.replay()
        with breaks("RNG inference tensor"), platform.capture():
            pass
    graph.replay()
    assert y.tolist() == [1, 2, 3, 4]


def test_a_first_graph_from_outside_inference_mode_allows_both_modes(simulated, new_graph, x):
    first, second = new_graph(), new_graph()
    with torch.inference_mode(False), simulated.graph(first):
        pass
    with simulated.graph(second):
        y = x + 1
    with torch.inference_mode(False):
        second.replay()
    assert y.tolist() == [1, 2, 3, 4]


def test_a_graph_draws_only_from_the_default_generator(platform, sim_rules, x, breaks):
    generator = torch.Generator(platform.device)
    refused = sim_rules.default_generator_only
    with breaks("default generator only") if refused else nullcontext(), platform.capture():
        x.uniform_(generator=generator)
    assert x.uniform_(generator=generator).max() < 1


def test_an_unreferenced_graph_returns_its_memory(platform, x):
    gc.collect()
    free = platform.memory().free
    with platform.capture() as graph:
        y = x.repeat(1000)
    assert platform.memory().free < free
    del graph, y
    gc.collect()
    assert platform.memory().free == free
