"""A worker's threads follow the cores that its process may use, and not those of the host."""

import os

import pytest
import torch

from omnihal.platforms import Platform, WorkerSettings, cgroups


@pytest.fixture
def threads(tmp_path, monkeypatch):
    """A worker's threads on a host of 64 cores, given the files of its control groups."""
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    cgroups.MEMBERSHIP.write_text("3:cpuset:/other\n2:cpu,cpuacct:/pod/box\n0::/pod/box\n")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    counts = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)

    def measure(files, affinity=64, **settings):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        with Platform().configure_worker(0, WorkerSettings(torch.float32, **settings)):
            inside = torch.get_num_threads()
        assert torch.get_num_threads() == 64
        return inside

    return measure


@pytest.mark.parametrize("own_process", [False, True])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "1000 100000"}, 1),
        ({"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "800000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000}, 2),
        ({"cpu/pod/box/cpu.cfs_quota_us": 500000, "cpu/pod/box/cpu.cfs_period_us": 100000}, 5),
    ],
)
def test_threads_follow_the_quota(threads, files, expected, own_process):
    assert threads(files, own_process=own_process) == expected


def test_threads_follow_the_affinity_and_ranks_divide_them(threads):
    assert threads({}, affinity=6) == 6
    assert threads({"cpu.max": "400000 100000"}, own_process=True, ranks=2) == 2


def test_a_count_that_the_user_gives_stands(threads, monkeypatch):
    quota = {"cpu.max": "200000 100000"}
    assert threads(quota, own_process=True, threads=8) == 8
    assert threads(quota, threads=8) == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert threads(quota) == 64
