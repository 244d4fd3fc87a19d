"""The sampler follows the distribution that its settings describe, with noise that is a pure hash."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal.platforms.devices.cpu import CpuPlatform
from omnihal.platforms.ops.sampling import (
    TOKEN_STEP,
    Draw,
    Penalty,
    final_scores,
    gumbel_noise,
    noise_keys,
    sample,
)

LOGITS = [1.0, -0.5, 2.0, 0.0, 1.5, -2.0, 0.5, 1.0]
QUARTERS = [math.log(share) for share in (0.125, 0.5, 0.125, 0.25)]
each = pytest.mark.parametrize("sampler", ["reference", "cpu", "native"], indirect=True)


def samplers():
    kernels = CpuPlatform().kernels("sample")
    return {"reference": sample} | {k.provider: k.run for k in kernels if not k.declines(None)}


@pytest.fixture
def sampler(request):
    return samplers().get(request.param) or pytest.skip("this machine has no native kernels")


def make_draw(rows, temperature=1.0, top_k=0, top_p=1.0, seed=7, step=None):
    """By default each row is the next step of one request."""
    values = (float(temperature), top_k, float(top_p), seed, range(rows) if step is None else step, 0)
    return Draw(*(torch.tensor(value).expand(rows).clone() for value in values))


def sample_tokens(sampler, logits, rows=200, **chosen):
    return sampler(torch.tensor(logits).expand(rows, -1), make_draw(rows, **chosen), 0, None, None)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    if top_k:
        weights = [w if sum(other > w for other in weights) < top_k else 0 for w in weights]
    weights = [
        w if sum(other for other in weights if other > w) < top_p * sum(weights) else 0 for w in weights
    ]
    return torch.tensor(weights, dtype=torch.float64) / sum(weights)


def assert_follows(tokens, shares):
    """A chi-square test, at about six standard deviations."""
    counts, possible = torch.bincount(tokens, minlength=len(shares)), shares > 0
    assert not counts[~possible].any()
    expected, freedom = shares[possible] * len(tokens), int(possible.sum()) - 1
    assert ((counts[possible] - expected) ** 2 / expected).sum() < freedom + 6 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("varying", ["step", "seed"])
@pytest.mark.parametrize(
    "chosen",
    [{}, {"temperature": 2.5}, {"top_k": 3}, {"temperature": 0.7, "top_k": 6, "top_p": 0.8}],
    ids=str,
)
def test_samples_follow_the_softmax_of_the_final_scores(chosen, varying):
    shares = probabilities(LOGITS, **chosen)
    scores = final_scores(torch.tensor([LOGITS]), make_draw(1, **chosen))
    torch.testing.assert_close(scores[0].softmax(0), shares.float())
    counters = {"seed": 7, "step": 0, varying: range(20_000)}
    assert_follows(sample_tokens(sample, LOGITS, 20_000, **chosen, **counters), shares)


@pytest.mark.parametrize(("seed", "later", "codebook"), [(8, 0, 0), (7, 1, 0), (7, 0, 1)])
def test_neighbouring_seeds_steps_and_codebooks_sample_independently(seed, later, codebook):
    rows = 10_000
    logits, steps = torch.zeros(rows, 6), range(later, rows + later)
    first = sample(logits, make_draw(rows), 0, None, None)
    second = sample(logits, make_draw(rows, seed=seed, step=steps), codebook, None, None)
    assert_follows(first * 6 + second, torch.full((36,), 1 / 36))


@each
def test_a_sample_depends_on_neither_its_row_its_batch_nor_the_global_generator(sampler):
    logits = torch.randn(12, 300, generator=torch.Generator().manual_seed(0))
    draw, state = make_draw(12, seed=range(100, 112)), torch.get_rng_state()
    together = sampler(logits, draw, 2, None, None)
    for rows in ([5], [11, 0, 5], list(range(11, -1, -1))):
        part = Draw(*(column[rows] for column in draw))
        assert torch.equal(sampler(logits[rows], part, 2, None, None), together[rows])
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tokens_noise_does_not_depend_on_the_other_tokens():
    keys, ids = noise_keys(make_draw(3), 1), torch.tensor([900, 3, 41])
    torch.testing.assert_close(gumbel_noise(keys, ids), gumbel_noise(keys, torch.arange(1000))[:, ids])


def test_the_hash_keeps_its_values():
    """Every kernel repeats this hash, and users rely on their seeds."""
    keys = noise_keys(make_draw(3, seed=[0, 1234, 2**32 - 1], step=[0, 56, 10**6]), 15)
    assert keys.tolist() == [1408877060, 1826501781, 1897677185]
    noise = gumbel_noise(keys, torch.tensor([0, 151935]))
    assert noise.flatten().tolist() == pytest.approx(
        [1.79198, -0.589068, -0.336438, -0.823886, 1.713101, 0.184618], abs=1e-5
    )


def test_the_noise_is_finite_at_both_ends_of_the_hash():
    # These keys make token 1 hash to 0 and to 2**32 - 1.
    noise = gumbel_noise(torch.tensor([0, 3593024876]) - TOKEN_STEP, torch.tensor([1]))
    ends = [-math.log(-math.log(uniform)) for uniform in (2**-24, 1 - 2**-24)]
    assert noise.flatten().tolist() == pytest.approx(ends, rel=1e-5)


@each
@pytest.mark.parametrize(
    ("logits", "chosen", "possible"),
    [
        (QUARTERS, {"top_k": 1}, {1}),
        (QUARTERS, {"top_k": 2}, {1, 3}),
        (QUARTERS, {"top_k": 3}, {0, 1, 2, 3}),
        (QUARTERS, {"top_k": 99}, {0, 1, 2, 3}),
        (QUARTERS, {"top_p": 0}, {1}),
        (QUARTERS, {"top_p": 0.49}, {1}),
        (QUARTERS, {"top_p": 0.51}, {1, 3}),
        (QUARTERS, {"top_p": 0.76}, {0, 1, 2, 3}),
        (QUARTERS, {"top_k": 2, "top_p": 0.6}, {1}),
        (QUARTERS, {"temperature": 0.25, "top_p": 0.9}, {1}),
        ([0.0, 0.0, 0.0], {"top_p": 0.01}, {0, 1, 2}),
        ([1.0, 3.0, 3.0], {"temperature": 0}, {1}),
        ([1.0, 3.0, 3.0], {"top_k": 1}, {1, 2}),
        ([29.0, 30.0, -30.0], {"temperature": 1e-6}, {1}),
        ([29.0, 30.0, 30.0], {"temperature": 1e-38, "top_p": 0.9}, {1, 2}),
        ([29.0, 30.0, -30.0], {"temperature": 1e-44, "top_k": 2}, {1}),
        ([-3e38, 3e38, 0.0], {"top_p": 0.5}, {1}),
    ],
)
def test_limits_ties_and_tiny_temperatures_keep_the_right_tokens(sampler, logits, chosen, possible):
    assert set(sample_tokens(sampler, logits, 60, **chosen).tolist()) == possible


@each
def test_logits_that_are_not_finite_are_counted_and_read_as_zero(sampler):
    logits = torch.tensor([[torch.nan, torch.inf, 50.0], [-50.0, -torch.inf, -50.0], [50.0, 0.0, 0.0]])
    draw = make_draw(3, top_p=0.9)
    for _ in range(2):
        assert sampler(logits, draw, 0, None, None).tolist() == [2, 1, 0]
    assert draw.faults.tolist() == [4, 2, 0]


@each
def test_a_penalty_lowers_seen_tokens_of_either_sign_and_marks_the_new_one(sampler):
    logits = torch.tensor([[3.0, 2.0, -9.0], [-2.0, -9.0, -3.0], [3.0, 2.0, -9.0]])
    seen = torch.tensor([[True, False, False]] * 4)
    penalty = Penalty(torch.tensor([2.0, 2.0, 1.0]), seen, torch.tensor([3, 0, 1]))
    assert sampler(logits, make_draw(3, temperature=0), 0, penalty, None).tolist() == [1, 2, 0]
    assert seen.int().tolist() == [[1, 0, 1], [1, 0, 0], [1, 0, 0], [1, 1, 0]]


@each
def test_top_k_counts_only_allowed_tokens(sampler):
    logits, allowed = (
        torch.tensor([[9.0, 1.0, 1.1, 0.9]] * 60),
        torch.tensor([[False, True, True, True]] * 60),
    )
    assert set(sampler(logits, make_draw(60, top_k=2), 0, None, allowed).tolist()) == {1, 2}


@settings(max_examples=60)
@given(
    logits=st.lists(st.integers(-12, 12).map(lambda n: n / 4), min_size=1, max_size=30),
    temperature=st.sampled_from([0, 1e-30, 0.3, 1, 40]),
    top_k=st.integers(0, 32),
    top_p=st.sampled_from([1, 0.937, 0.613, 1e-6]),
)
def test_the_cpu_kernels_equal_the_reference_among_ties(logits, temperature, top_k, top_p):
    chosen = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    expected = sample_tokens(sample, logits, 8, **chosen)
    for sampler in samplers().values():
        assert torch.equal(sample_tokens(sampler, logits, 8, **chosen), expected)
