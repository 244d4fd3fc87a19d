"""Tensors on the simulator compute as the CPU's do, within its rules for mixing, memory and dtypes."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.usefixtures("simulated")

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
PLACES = torch.tensor([2, 0, 3])


@torch.library.custom_op("omnihal_test::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


CALLS = {
    "numbers": lambda x, i: [2 - x, x * 0.1, x.half() * 0.1, x > 0.1, i * 0.5, i % 2, (i ^ 5) >> 1, 2**i],
    "indexing": lambda x, i: [
        x[i],
        x[:, i],
        F.embedding(i, x),
        x.index_select(0, i),
        x.gather(0, i[:, None]),
    ],
    "index writes": lambda x, i: [x.clone().index_copy_(0, i, x[:3]), x.clone().index_fill_(1, i, 3)],
    "selection": lambda x, i: [*x.sort(-1), *x.topk(2), *x.max(1), x.cumsum(1), torch.where(x > 0, x, 0)],
    "layers": lambda x, i: [F.linear(x[None], x, x[:, 0]), F.layer_norm(x, (8,), x[0], x[1]), F.gelu(x)],
    "convolution": lambda x, i: [F.conv1d(F.pad(x[None], (2, 2), mode="reflect"), x.view(2, 4, 4))],
    "attention": lambda x, i: [F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)],
    "views": lambda x, i: [x.view(-1).view(torch.uint8)[4:12].view(torch.float32) * 2, x.clone().t_() + 0],
    "complex": lambda x, i: [
        torch.fft.rfft(x).conj() @ torch.fft.rfft(x).T,
        torch.fft.rfft(x).conj().imag + 0,
    ],
    "growing": lambda x, i: [torch.cat([x, x], out=x.new_empty(0)), x.clone().resize_(40)[:32]],
    "factories": lambda x, i: [torch.arange(2, 9, 2, device=x.device), x.new_full((2,), 3), x[:0].sum()],
    "host scalar": lambda x, i: [x * torch.tensor(2.0)],
    "custom op": lambda x, i: [twice(x)],
}


def assert_same(results, expected, device):
    assert {result.device for result in results} == {device}
    torch.testing.assert_close([result.cpu() for result in results], expected, rtol=0, atol=0)


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ops_give_the_cpus_results(platform, call, inference):
    with torch.inference_mode(inference):
        assert_same(call(X.to(platform.device), PLACES.to(platform.device)), call(X, PLACES), platform.device)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_replayed_ops_give_the_cpus_results(platform, new_graph, call):
    x, places = X.to(platform.device), PLACES.to(platform.device)
    with platform.capture() as graph:
        results = call(x, places)
    x.mul_(2)
    graph.replay()
    assert_same(results, call(X * 2, PLACES), platform.device)


def test_modules_move_copy_and_print(platform):
    with torch.inference_mode(False):
        layer = torch.nn.Linear(8, 2)
        moved = copy.deepcopy(copy.deepcopy(layer).to(platform.device))
    assert_same([moved(X.to(platform.device))], [layer(X)], platform.device)
    assert f"device='{platform.device}'" in repr(moved.half().weight)


def test_the_device_context_reaches_the_factories_that_can_pin(platform):
    with platform.device:
        assert torch.zeros(1).device == torch.tensor([1]).device == platform.device
    assert torch.ones(1, pin_memory=True).is_pinned() and X.pin_memory()[1:].is_pinned()
    assert not X.is_pinned()


def test_a_device_generator_follows_its_seed(platform):
    generators = [torch.Generator(platform.device).manual_seed(seed) for seed in (1, 1, 2)]
    first, same, other = (torch.rand(4, device=platform.device, generator=g).tolist() for g in generators)
    assert first == same != other
    assert generators[0].device == platform.device and isinstance(torch.default_generator, torch.Generator)


def test_empty_memory_is_poison(platform):
    assert torch.empty(3, device=platform.device).isnan().all()
    assert (torch.empty(3, dtype=torch.int32, device=platform.device) > 2**30).all()


MIX_UPS = {
    "add": lambda x: x + X,
    "in place": lambda x: X.clone().add_(x),
    "product": lambda x: X @ x.T,
    "cat": lambda x: torch.cat([x, X]),
    "out": lambda x: torch.sum(x, (0, 1), out=torch.zeros(())),
    "index_select": lambda x: x.index_select(0, PLACES),
    "embedding": lambda x: F.embedding(PLACES, x),
    "generator": lambda x: x.normal_(generator=torch.Generator()),
    "second device": lambda x: x.to(f"{x.device.type}:1"),
}


@pytest.mark.parametrize("mix", MIX_UPS.values(), ids=MIX_UPS)
def test_host_and_device_do_not_mix(platform, breaks, mix):
    with breaks("no mixing"):
        mix(X.to(platform.device))


def test_a_host_tensor_may_index(platform):
    assert_same([X.to(platform.device)[PLACES]], [X[PLACES]], platform.device)


def test_a_view_keeps_its_base_charged(platform):
    gc.collect()
    free = platform.memory().free
    view = torch.zeros(1000, device=platform.device)[:1]
    assert platform.memory().free == free - 4000
    del view
    assert platform.memory().free == free


def test_an_allocation_past_the_budget_is_torchs_own_error(platform, breaks):
    gc.collect()
    before = platform.memory()
    with breaks("memory budget") as caught:
        torch.empty(before.free + 1, dtype=torch.uint8, device=platform.device)
    assert isinstance(caught.value, torch.OutOfMemoryError) and platform.memory() == before


@pytest.mark.parametrize(
    "make", [lambda x: x.double(), lambda x: X.double().to(x.device), lambda x: x.sum(dtype=torch.float64)]
)
def test_float64_stays_on_the_host(platform, sim_rules, breaks, make):
    x = X.to(platform.device)
    with nullcontext() if sim_rules.float64 else breaks("unsupported dtype", "float64"):
        make(x)
    assert torch.equal(x.to("cpu", torch.float64), X.double())


TRIPS = {
    "mul": lambda x: x * (x > 0),
    "div": lambda x: (x > 0) / x,
    "isfinite": lambda x: x.isfinite(),
    "multinomial": lambda x: x.abs().multinomial(1),
    "stft": lambda x: torch.stft(x, 4, window=x[0, :4], return_complex=True),
}


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_a_hidden_host_trip_is_refused_or_waits(platform, sim_rules, breaks, trip):
    from omnihal.platforms.sim import forbid_waits

    x = X.to(platform.device)
    rule = {"refuse": "no hidden host trips", "wait": "no sync in launch"}.get(sim_rules.host_trips)
    with forbid_waits(), breaks(rule) if rule else nullcontext():
        trip(x)
    if sim_rules.host_trips != "refuse":
        assert trip(x).shape == trip(X).shape


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_a_hidden_host_trip_cannot_be_captured(platform, new_graph, sim_rules, breaks, trip):
    x = X.to(platform.device)
    with nullcontext() if sim_rules.host_trips == "off" else breaks("no sync in capture"), platform.capture():
        trip(x)
