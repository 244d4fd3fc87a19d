import ctypes
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from omnihal.platforms import cgroups, host_memory

V2 = ("memory.max", "memory.stat", "anon 1000\nfile 3000\n", "max")
V1 = ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss 7\ntotal_rss 1000\n", 2**63 - 4096)


@pytest.mark.parametrize("group", ["", "service"], ids=["a container", "a group below the root"])
@pytest.mark.parametrize(("limit", "stat", "counters", "unlimited"), [V2, V1], ids=["v2", "v1"])
def test_a_groups_limit_bounds_the_figures(tmp_path, monkeypatch, limit, stat, counters, unlimited, group):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    cgroups.MEMBERSHIP.write_text("4:memory:/service/worker\n0::/service/worker\n")
    limit, stat = (Path(name).parent / group / Path(name).name for name in (limit, stat))
    (tmp_path / limit).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / stat).write_text(counters)
    (tmp_path / limit).write_text("5000\n")
    assert host_memory.host_memory() == (4000, 5000)
    (tmp_path / limit).write_text(f"{unlimited}\n")
    assert 5000 < host_memory.host_memory()[0] < 2**60


def test_windows_is_asked_through_its_own_call(monkeypatch):
    def fill(status):
        assert struct.unpack_from("<I", status) == (64,)  # The call refuses any other length.
        struct.pack_into("<QQ", status, 8, 16 * 2**30, 5 * 2**30)

    monkeypatch.setattr(host_memory, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(host_memory, "os", SimpleNamespace())  # It has no sysconf.
    libraries = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill))
    monkeypatch.setattr(ctypes, "windll", libraries, raising=False)
    assert host_memory.host_memory() == (5 * 2**30, 16 * 2**30)
