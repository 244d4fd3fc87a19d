"""The experts op against a plain loop, under routings that its samples do not have."""

import pytest
import torch
import torch.nn.functional as F

from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.experts import EXPERTS, Routing
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable

COUNT, WIDTH, INNER = 5, 24, 16


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("ids", [[3, 3], [-1, 0], [-1, COUNT]], ids=["one twice", "one absent", "none"])
def test_only_the_chosen_experts_count(platform, monkeypatch, tokens, ids):
    monkeypatch.setattr("omnihal.platforms.ops.experts._MOST_TOKENS", 32)
    monkeypatch.setattr("omnihal.platforms.ops.experts._MOST_WEIGHTS", 4 * INNER * WIDTH)
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, WIDTH), (tokens, 2), (COUNT, 2 * INNER, WIDTH), (COUNT, WIDTH, INNER)
    x, shares, gate_up, down = (torch.randn(shape, generator=generator) / 2 for shape in shapes)
    expected = x.clone()
    for place, id in enumerate(ids):
        if 0 <= id < COUNT:
            gate, up = F.linear(F.rms_norm(x, [WIDTH], eps=1e-6), gate_up[id]).chunk(2, 1)
            expected += shares[:, place, None] * F.linear(F.silu(gate) * up, down[id])
    for id in set(range(COUNT)) - set(ids):
        gate_up[id] = down[id] = torch.nan

    tensors = (
        x,
        torch.ones(WIDTH),
        torch.tensor([ids] * tokens),
        shares,
        gate_up.flatten(0, 1),
        down.flatten(0, 1),
    )
    x, gain, routed, shares, *stacks = (tensor.to(platform.device) for tensor in tensors)
    for run in (OpTable(Selector(platform, Fallbacks(strict=True))).experts, EXPERTS.reference):
        result = run(x, Norm(gain, 1e-6), Routing(routed, shares), *stacks, x)
        torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_equal_logits_go_to_the_lower_id_and_nan_still_gives_valid_ids(platform):
    logits = torch.tensor([[0, 2, 1, 2, 1], [torch.nan] * 5]).to(platform.device)
    ids, shares = OpTable(Selector(platform, Fallbacks(strict=True))).route(logits, 3, False)
    assert ids.tolist()[0] == [1, 3, 2] and set(ids.tolist()[1]) < set(range(5))
    torch.testing.assert_close(shares.cpu()[0], logits.cpu()[0].softmax(0)[[1, 3, 2]])
