"""A kernel that cannot be captured still serves the work that is no graph."""

import pytest
import torch

from omnihal.platforms import Kernel
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry

SWIGLU = OPS["swiglu"]


@pytest.mark.parametrize("says_so", [True, False])
def test_it_runs_in_eager_work_and_never_in_a_graph(platform, monkeypatch, says_so):
    if not platform.info.graphs:
        pytest.skip("needs graphs")
    calls = []

    def through_the_host(x):
        calls.append(x.flatten().tolist())
        return SWIGLU.reference(torch.tensor(calls[-1]).view(x.shape)).to(x.device)

    kernel = Kernel("host trip", through_the_host, capturable=not says_so)
    monkeypatch.setattr(platform, "kernels", lambda op: [kernel])
    fallbacks, x = Fallbacks(), torch.ones(1, 8).to(platform.device)
    ops = OpTable(Selector(platform, fallbacks))
    graphs = GraphRegistry(platform, ops, fallbacks, enabled=True)

    def work():
        return ops.run(SWIGLU, x)

    graphs.capture("small", work)
    calls.clear()
    replayed = graphs.run("small", work)
    assert (replayed.replayed, calls) == (True, [])
    torch.testing.assert_close(replayed.left.cpu(), graphs.run("large", work).left.cpu())
    assert calls == [[1.0] * 8]
    assert [each.subject for each in fallbacks.all()] == ([] if says_so else ["host trip swiglu in float32"])
    graphs.release()
