"""Ever new shapes do not grow a worker that computes on the CPU."""

import pytest

from tests.platforms.simulated import Children


@pytest.mark.slow
def test_a_worker_keeps_code_for_few_shapes(tmp_path, monkeypatch):
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        monkeypatch.delenv(variable, raising=False)  # A worker of an earlier test has set them.
    script = """
    import psutil
    import torch.nn.functional as F

    def resident_after(counts):
        for tokens in counts:
            F.gelu(torch.ones(tokens, 64))
            F.gelu(F.linear(torch.ones(tokens, 64).bfloat16(), torch.ones(64, 64).bfloat16()))
        return psutil.Process().memory_info().rss

    with open_platform("cpu").configure_worker(0, WorkerSettings(torch.bfloat16)):
        before = resident_after(range(600, 500, -1))
        print((resident_after(range(500, 100, -1)) - before) // 2**20)
    """
    (megabytes,) = Children(tmp_path).run(script)
    assert int(megabytes) < 8
