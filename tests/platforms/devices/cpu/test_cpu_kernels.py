"""What the C kernels promise beyond agreeing with the references on their samples."""

import logging
import platform as host
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.nn.functional as F

from omnihal.platforms import open_platform
from omnihal.platforms.devices.cpu import attention, narrow_weights, projection, sampling
from omnihal.platforms.devices.cpu.narrow_weights import narrowest
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PAGED_ATTENTION, ROPE_STORE, PagedSpec
from omnihal.platforms.ops.comparison import compare
from omnihal.platforms.ops.convolution import Snake
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.sampling import SAMPLE, SampleSpec
from omnihal.platforms.ops.selection import reason_to_decline
from omnihal.platforms.ops.verify import verify

F32 = torch.float32


@pytest.fixture(autouse=True)
def cpu():
    platform = open_platform("cpu")
    if not platform.info.graphs:
        pytest.skip("this machine has no native kernels")
    with platform.execution_mode():
        yield platform


@pytest.fixture
def make():
    return RandomTensors("cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def product(x, weight):
    return projection.project(x, weight, None, None, False, None)


@pytest.mark.parametrize(
    "op",
    ["project", "quantised_project", "experts", "paged_attention", "rope_store", "causal_conv", "sample"],
)
def test_the_number_of_threads_changes_no_bit(cpu, set_threads, op):
    op, kernel = OPS[op], cpu.kernels(op)[0]
    for spec in (spec for spec in op.examples[:5] if not reason_to_decline(kernel, spec, False)):
        results = []
        for threads in (1, 3):
            arguments = op.sample(spec, RandomTensors("cpu"))
            set_threads(threads)
            results.append([kernel.run(*arguments), *op.writes(*arguments)])
            set_threads(1)
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_callers_on_several_threads_keep_apart(make, set_threads):
    weight, inputs = make.normal((512, 256), F32), [make.normal((3, 256), F32) for _ in range(12)]
    expected = [product(x, weight) for x in inputs]
    set_threads(2)
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda x: product(x, weight), inputs), expected))


def test_a_rows_product_does_not_depend_on_its_batch(make):
    x, weight = make.normal((109, 200), F32), make.normal((77, 200), F32)
    together = product(x, weight)
    compare(together, F.linear(x, weight), 1e-6)
    assert torch.equal(torch.cat([product(part, weight) for part in x.split([1, 2, 5, 7, 94])]), together)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_copy_changes_no_bit(make, monkeypatch, dtype):
    x, weight = make.normal((7, 300), F32), make.normal((301, 300), dtype, std=0.02).float()
    assert narrowest(weight).dtype == dtype
    assert narrowest(weight[:]) is narrowest(weight)
    narrow = product(x, weight)
    monkeypatch.setattr(narrow_weights, "SMALLEST", 2**30)
    assert torch.equal(narrow, product(x, weight))


def test_one_value_that_needs_float32_rules_a_copy_out(make):
    weight = make.normal((301, 300), torch.bfloat16).float()
    weight[-1, -1] = 1 + 2**-23
    assert narrowest(weight) is weight


def test_a_copy_dies_with_its_weight(make):
    weight = make.normal((256, 256), torch.bfloat16).float()
    copy = weakref.ref(narrowest(weight))
    assert copy() is not None
    del weight
    assert copy() is None


def test_release_memory_frees_a_copy_unless_a_graph_reads_it(cpu, make):
    x, weight = make.normal((1, 256), F32), make.normal((256, 256), torch.bfloat16).float()
    with cpu.capture() as graph:
        product(x, weight)
    cpu.release_memory()
    copy = weakref.ref(narrowest(weight))
    cpu.release_memory()
    assert copy() is not None
    graph.release()
    assert copy() is None
    assert narrowest(weight).dtype == torch.bfloat16


@pytest.mark.skipif(host.libc_ver()[0] != "glibc", reason="other allocators have no such call")
def test_release_memory_gives_freed_tensors_pages_back(cpu):
    tensors = [torch.ones(25_000) for _ in range(1000)]  # Too small for a mapping each.
    tensors, before = tensors[::50], psutil.Process().memory_info().rss
    cpu.release_memory()
    assert before - psutil.Process().memory_info().rss > 50 * 10**6


def test_a_weight_that_a_graph_computes_is_not_copied(cpu, make):
    x, source = make.normal((1, 256), F32), torch.zeros(256, 256)
    with cpu.capture() as graph:
        result = product(x, source * 2)
    source.fill_(1)
    graph.replay()
    compare(result, F.linear(x, source * 2), 1e-5)


def test_short_memory_gives_no_copy_and_a_warning(make, monkeypatch, caplog):
    monkeypatch.setattr(narrow_weights, "host_memory", lambda: (300_000, 2**30))
    narrow_weights.warn_once.cache_clear()
    weight = make.normal((256, 256), torch.bfloat16).float()
    with caplog.at_level(logging.WARNING, "omnihal"):
        assert narrowest(weight) is weight
    assert ["memory is too short" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("rows", "window"), [(1, None), (1, 5000), (5, None), (5, 3)])
def test_attention_over_a_long_context(make, rows, window):
    lengths, pages = [32_768, 20_001], 2048
    keys, values = (make.normal((pages, 16, 1, 32), F32) for _ in range(2))
    table = torch.stack([torch.arange(pages), torch.arange(pages).flip(0)]).int()
    batch = PagedBatch(table, torch.tensor(lengths).int(), torch.zeros(2 * rows).long(), lengths)
    arguments = make.normal((2 * rows, 3, 32), F32, std=3), KVCache(keys, values, window), batch
    expected = PAGED_ATTENTION.reference(*arguments)
    compare(attention.paged_attention(*arguments), expected, PAGED_ATTENTION.tolerance(F32))


@pytest.mark.parametrize(
    "spec", [PagedSpec(F32, 2, 32, 6, 2, 48, causal=False), PagedSpec(F32, 1, 1024, 3, 1, 80, page_size=3)]
)
def test_attention_over_blocks_and_long_chunks_at_awkward_head_sizes(cpu, spec):
    verdict = verify(cpu, PAGED_ATTENTION, cpu.kernels("paged_attention")[0], spec, capture=True)
    assert (verdict.failure, verdict.capture_failure) == (None, None)


def test_only_many_rows_with_no_mask_are_left_to_torch(cpu):
    kernel, many = (
        cpu.kernels("paged_attention")[0],
        PagedSpec(F32, 1, 512, 4, 1, 16, causal=False, whole=True),
    )
    specs = (many, many._replace(rows=256), many._replace(whole=False))
    assert [kernel.declines(spec) is None for spec in specs] == [False, True, True]


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("part", ["keys", "values"])
def test_nan_in_the_cache_reaches_the_result(make, dtype, part):
    q, cache, batch = PAGED_ATTENTION.sample(PagedSpec(dtype, 1, 1, 2, 1, 16), make)
    getattr(cache, part)[batch.table[0, 7], 3] = torch.nan
    assert attention.paged_attention(q, cache, batch).isnan().all()


def test_the_activations_hold_far_from_zero():
    x = torch.linspace(-3000, 3000, 40_000).view(1, -1, 1)
    snake = Snake(torch.ones(1), torch.full((1,), 1e4))
    result = projection.causal_conv(x, torch.ones(1, 1, 1), torch.zeros(1), 1, None, snake, None)
    torch.testing.assert_close(result, x + 1e4 * x.sin() ** 2, rtol=0, atol=0.01)
    gates = torch.cat([torch.linspace(-200, 200, 4001), torch.tensor([-3e38, 3e38, torch.nan])])
    weight = torch.cat([gates, torch.ones_like(gates)])[:, None]
    gated = projection.project(torch.ones(1, 1), weight, None, None, True, None)
    torch.testing.assert_close(gated[0], F.silu(gates), rtol=1e-6, atol=1e-30, equal_nan=True)


def test_an_index_out_of_range_is_an_error(make):
    with pytest.raises(IndexError):
        projection.embed(torch.ones(1, 4, 8), torch.tensor([[4]]))
    qkv, norms, rope, cache, batch = ROPE_STORE.sample(PagedSpec(F32, 1, 1, 2, 1, 16), make)
    with pytest.raises(IndexError):
        attention.rope_store(qkv, norms, rope, cache, batch._replace(write_at=batch.write_at + 10**6))
    for broken in (batch._replace(table=batch.table - 10**6), batch._replace(lengths=batch.lengths + 10**6)):
        with pytest.raises(IndexError):
            attention.paged_attention(torch.ones(1, 2, 16), cache, broken)
    logits, draw, _, penalty, _ = SAMPLE.sample(SampleSpec(F32, 1, 9, penalty=True), make)
    with pytest.raises(IndexError):
        sampling.sample(logits, draw, 0, penalty._replace(slots=penalty.slots + 99), None)
