"""What the ops' own samples leave out: padding, strides, long contexts, ties, and kernels in a chain."""

import pytest
import torch

from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.comparison import compare
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch, Rope
from omnihal.platforms.ops.projection import Norm, ProjectSpec
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.sampling import Draw

F32, F16 = torch.float32, torch.float16


@pytest.fixture
def run(platform):
    """Calls an op's Triton kernel."""
    kernels = {name: k for name in OPS for k in platform.kernels(name) if k.provider == "triton" and k.native}
    if not kernels or platform.info.simulated:
        pytest.skip("this platform runs no Triton kernel")
    return lambda name, *arguments: kernels[name].run(*arguments)


@pytest.fixture
def make(platform):
    return RandomTensors(platform.device)


def assert_agree(name, actual, expected):
    compare(actual.cpu(), expected.cpu(), OPS[name].tolerance(expected.dtype))


@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_project_reads_rows_that_lie_apart(run, make, tokens):
    spec = ProjectSpec(F16, 16, 64, 48, norm=True, residual=True)
    x, *rest, residual = OPS["project"].sample(spec, make)
    arguments = (x[1::3][:tokens], *rest, residual[::2][:tokens])
    assert_agree("project", run("project", *arguments), OPS["project"].reference(*arguments))


@pytest.mark.parametrize("rows", [2, 4, 32])
def test_padding_rows_leave_the_real_rows_alone(run, make, rows):
    """One real row after a cached prefix, one with no prefix, and a sequence that is all padding."""
    lengths, spare = [41, 1, 1], 5 * 16

    def arguments():
        fresh = RandomTensors(make.device)
        keys, values = (fresh.normal((6, 16, 1, 16), F32) for _ in range(2))
        for pages in (keys, values):
            pages.view(-1, 16)[40:] = torch.nan
        write_at = [at for real in (40, 3 * 16, spare) for at in [spare] * (rows - 1) + [real]]
        table = fresh.tensor([[0, 1, 2], [3, 5, 5], [5, 5, 5]], torch.int32)
        batch = PagedBatch(
            table, fresh.tensor(lengths, torch.int32), fresh.tensor(write_at, torch.int64), lengths
        )
        angles = fresh.normal((3 * rows, 8), F32)
        rope = Rope(angles.cos(), angles.sin(), (16,))
        return fresh.normal((3 * rows, 4 * 16), F32), None, rope, KVCache(keys, values), batch

    actual, expected = run("self_attention", *arguments()), OPS["self_attention"].reference(*arguments())
    real = [rows - 1, 2 * rows - 1]
    assert_agree("self_attention", actual[real], expected[real])
    assert actual.isfinite().all()


@pytest.mark.parametrize(("rows", "length", "window"), [(1, 3, None), (1, 2500, None), (20, 2500, 2100)])
def test_attention_follows_the_length_under_a_wide_table(run, make, rows, length, window):
    pages = -(-length // 16)
    keys, values = (make.normal((pages + 1, 16, 1, 16), F16) for _ in range(2))
    for part in (keys, values):
        part.view(-1, 16)[length:] = torch.nan
    table = torch.arange(4096, dtype=torch.int32, device=make.device).clamp(max=pages)[None]
    batch = PagedBatch(table, make.tensor([length], torch.int32), make.integers((rows,), 1), [length])
    q, cache = make.normal((rows, 2, 16), F16, std=1.5), KVCache(keys, values, window)
    expected = OPS["paged_attention"].reference(q, cache, batch._replace(table=table[:, :pages]))
    assert_agree("paged_attention", run("paged_attention", q, cache, batch), expected)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_tiles_for_many_rows_agree(run, make, whole):
    """Enough rows and heads for attention's widest tile, and the rotation's."""
    spec = PagedSpec(F16, 2, 256, 32, 1, 16, causal=not whole, norms=2, slices=(8, 4, 4), whole=whole)
    ours, theirs = (OPS["self_attention"].sample(spec, RandomTensors(make.device)) for _ in range(2))
    assert_agree("self_attention", run("self_attention", *ours), OPS["self_attention"].reference(*theirs))


SETTINGS = [
    (0.0, 0, 1.0),
    (1.0, 0, 1.0),
    (0.9, 1, 1.0),
    (0.9, 50, 1.0),
    (0.7, 20, 0.8),
    (3.0, 200, 1.0),
    (3.0, 200, 0.5),
    (1.0, 0, 0.3),
    (1.0, 0, 0.0),
    (1e-6, 10**9, 1.0),
]


def draw_for(make, settings):
    temperature, top_k, top_p = zip(*settings, strict=True)
    rows = (len(settings),)
    return Draw(
        make.tensor(temperature, F32),
        make.tensor(top_k, torch.int64),
        make.tensor(top_p, F32),
        make.integers(rows, 2**32),
        make.integers(rows, 10_000),
        make.integers(rows, 1),
    )


@pytest.mark.parametrize("vocabulary", [3000, 9000, pytest.param(151_936, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("kind", ["distinct", "tied", "equal", "few allowed"])
def test_every_sampling_path_gives_the_references_token(run, make, vocabulary, kind):
    logits = make.normal((len(SETTINGS), vocabulary), F32, std=2)
    allowed = make.normal(logits.shape, F32) > 2.7 if kind == "few allowed" else None
    logits = {"tied": logits.round(), "equal": logits * 0}.get(kind, logits)
    arguments = (logits, draw_for(make, SETTINGS), 1, None, allowed)
    assert run("sample", *arguments).tolist() == OPS["sample"].reference(*arguments).tolist()


@pytest.mark.parametrize("vocabulary", [100, 5000])
def test_sampling_ends_with_a_token_id_when_nothing_is_allowed(run, make, vocabulary):
    logits = make.normal((len(SETTINGS), vocabulary), F32)
    tokens = run("sample", logits, draw_for(make, SETTINGS), 0, None, logits > 100)
    assert all(0 <= token < vocabulary for token in tokens.tolist())


@pytest.mark.heavy
@pytest.mark.parametrize("sequences", [1, 2, 16])
def test_overlapping_kernels_give_what_they_give_one_at_a_time(platform, run, make, sequences):
    """Each result's memory is reused at once, so a kernel that reads or writes too early changes the end."""
    if not platform.info.graphs:
        pytest.skip("kernels overlap only in a graph")
    spec = PagedSpec(F16, sequences, 1, 8, 4, 128, norms=1)
    qkv, *attention = OPS["self_attention"].sample(spec, make)
    shapes = [(2048, 1024), (1024, 1024), (4096, 1024), (1024, 2048), (2048, 1024)]
    into, out, up, down, head = (make.normal(shape, F16, std=shape[1] ** -0.5) for shape in shapes)
    norm, table = Norm(make.normal((1024,), F16, std=0.1, mean=1), 1e-6), make.normal((1, 2048, 1024), F16)
    start, draw = make.normal((len(qkv), 1024), F16), draw_for(make, [(0.9, 50, 1.0)] * len(qkv))

    def chain(call):
        x = start
        for step in range(12):
            y = call("self_attention", call("project", x, into, None, norm, False, None), *attention)
            x = call("project", y, out, None, None, False, x)
            x = call("project", call("project", x, up, None, norm, True, None), down, None, None, False, x)
            if step % 3 == 1:
                logits = call("project", x, head, None, norm, False, None)
                x = call("embed", table, call("sample", logits, draw, step, None, None)[:, None])
        return x

    def alone(name, *arguments):
        result = run(name, *arguments)
        platform.synchronize()
        return result

    chain(run)
    with platform.capture() as graph:
        result = chain(run)
    for _ in range(10):
        start.copy_(make.normal(start.shape, F16))
        expected = chain(alone)
        graph.replay()
        assert torch.equal(result, expected)
    graph.release()
