"""CUDA's recovery from a failed capture, over a stand-in for each release's bindings."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from omnihal.platforms.devices.cuda import CudaPlatform

END_2_7, END_2_8 = "_cuda_endAllocateCurrentStreamToPool", "_cuda_endAllocateToPool"


@pytest.mark.parametrize("end", [END_2_7, END_2_8], ids=["torch 2.7", "torch 2.8"])
def test_a_failed_capture_names_its_cause_and_leaves_nothing_behind(monkeypatch, end):
    recording, users, generator = set(), Counter(), SimpleNamespace(capturing=False)

    class Graph:
        ended = False

        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.pool, generator.capturing = pool, True
            recording.add(pool)
            users[pool] += 1

        def capture_end(self):
            if self.pool == "shared":
                raise RuntimeError("the capture was invalidated")
            recording.remove(self.pool)
            self.ended, generator.capturing = True, False

        def reset(self):
            users[self.pool] -= self.ended

    stream = SimpleNamespace(wait_stream=lambda other: None)
    module = SimpleNamespace(
        CUDAGraph=Graph,
        graph_pool_handle=lambda: "shared",
        Stream=lambda device: stream,
        current_stream=lambda device: stream,
        stream=nullcontext,
    )
    monkeypatch.setattr(torch, "cuda", type("Cuda", (), vars(module)))
    for name in (END_2_7, END_2_8):
        monkeypatch.delattr(torch._C, name, raising=False)
    bindings = {end: recording.remove, "_cuda_releasePool": lambda pool: users.subtract([pool])}
    for name, call in bindings.items():
        monkeypatch.setattr(torch._C, name, lambda index, pool, call=call: call(pool), raising=False)
    platform = CudaPlatform()
    platform.device = torch.device("cpu")

    with pytest.raises(RuntimeError, match="invalidated"), platform.capture():
        pass
    assert not (recording or any(users.values()) or generator.capturing)
