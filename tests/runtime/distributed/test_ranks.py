"""Several ranks give what one gives, and a fault in one never leaves the others waiting."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import omnihal
from omnihal.platforms import Platform, PlatformInfo, Plugin, Probe, WorkerSettings, open_platform
from omnihal.platforms.collectives import passes_through_host
from omnihal.runtime.distributed.rank_status import State
from omnihal.runtime.distributed.watchdog import Watchdog
from omnihal.runtime.errors import NonFiniteLogits
from omnihal.runtime.messages import Output
from omnihal.runtime.worker import children
from tests.image_cases import CASES, DATA, assert_golden, settings_of
from tests.omnihal.text import conftest as text_fixtures
from tests.ranks import Faults, forked_ranks
from tests.servers import wait_until

TINY = {"model": "tiny-text", "random_weights": True, "dtype": "float32"}
small_checkpoint = text_fixtures.small_checkpoint


def write(model):
    return model.generate([7, 8], max_tokens=8, temperature=1, seed=3, ignore_eos=True).token_ids


@pytest.fixture(scope="module")
def alone():
    with omnihal.load(**TINY, device="cpu") as model:
        return write(model)


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Lists the ranks' folders."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("omnihal-ranks-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "split", [{}, pytest.param({"pipeline_parallel": 2}, marks=pytest.mark.ranks)], ids=str
)
def test_ranks_whose_draft_models_disagree_check_the_same_drafts(faults, alone, split):
    with forked_ranks(), faults("other_guess-1"), faults.load(draft="tiny-text", **split) as model:
        assert write(model) == alone
        assert model.stats().accepted_tokens


@pytest.mark.heavy
@pytest.mark.slow
def test_two_ranks_replay_graphs_and_agree_on_a_capture_that_one_fails(target, faults, alone):
    platform = open_platform(**target)
    info, graphs = platform.info, platform.info.graphs and not passes_through_host(platform)
    if not info.simulated and "memory" not in info.defaults and info.device_count < 2:
        pytest.skip("it needs two devices")
    with faults.load(**target, max_batch=1, max_context=64) as model:
        assert write(model) == alone
        stats = model.stats()
        assert stats.fallbacks == () and (stats.graph_replays > 0) == graphs
        if not graphs:
            return
        model.sleep()
        model.wake()
        with faults("capture-1"):
            assert write(model) == alone
        fallbacks = model.stats().fallbacks
        assert len(fallbacks) == 2 and all("rank 1: OutOfMemoryError: no room" in each for each in fallbacks)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists another process's sockets")
@pytest.mark.slow
def test_ranks_listen_only_on_loopback_and_end_with_a_killed_parent(leftovers):
    script = f"import omnihal; m = omnihal.load(**{TINY}, device='cpu', tensor_parallel=2); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as parent:
        parent.stdout.readline()
        ranks = psutil.Process(parent.pid).children()
        addresses = {socket.laddr.ip for rank in ranks for socket in rank.net_connections()}
        assert len(ranks) == 2 and addresses and addresses <= {"127.0.0.1", "::1"}
        assert [folder.stat().st_mode & 0o777 for folder in leftovers()] == [0o700]
        parent.kill()
    wait_until(lambda: all(map(has_ended, ranks)))
    assert leftovers() == []


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Cards(Platform):
    device_type = "meta"
    info = PlatformInfo("cards", "card", (), device_count=4)
    probe = classmethod(lambda cls: Probe(True))


def test_ranks_take_the_devices_from_the_named_one_on(monkeypatch):
    entry = SimpleNamespace(name="cards", load=lambda: Plugin(Cards, interface=1))
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [entry])
    assert [open_platform("cards:2", rank=rank, ranks=2).device.index for rank in (0, 1)] == [2, 3]
    with pytest.raises(
        omnihal.DeviceUnavailable, match="3 ranks need cards:2 to cards:4, and this machine has 4"
    ):
        open_platform("cards:2", ranks=3)


@pytest.mark.parametrize(("threads", "ranks", "each"), [(None, 2, 4), (None, 16, 1), (3, 2, 3)])
def test_ranks_share_the_cores(monkeypatch, threads, ranks, each):
    given = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    with Platform().configure_worker(1, WorkerSettings(torch.float32, False, threads, True, ranks)):
        assert given == [each]


def test_ranks_that_cannot_start_are_refused(monkeypatch):
    with pytest.raises(omnihal.InvalidRequest, match="several ranks is a process, so they need worker="):
        omnihal.load(**TINY, device="cpu", tensor_parallel=2, worker="thread")
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(omnihal.DeviceUnavailable, match=r"several ranks need torch\.distributed"):
        omnihal.load(**TINY, device="cpu", tensor_parallel=2)


def model_of(case):
    return case["checkpoint"], case["lora"] or ""


class TestForked:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def started():
        with forked_ranks() as started:
            yield started

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("model", "ranks"),
        [("tiny-text", {"tensor_parallel": 2, "pipeline_parallel": 2}), ("tiny-moe", {"expert_parallel": 2})],
    )
    def test_ranks_check_drafts_together(self, model, ranks):
        def write_both(model):
            options = {"max_tokens": 16, "temperature": 1, "seed": 3, "ignore_eos": True}
            return [model.generate([7, 8], **options, frequency_penalty=each).token_ids for each in (0, 1)]

        settings = TINY | {"model": model, "device": "cpu", "max_context": 64}
        with omnihal.load(**settings) as plain:
            expected = write_both(plain)
        with omnihal.load(**settings, **ranks, draft=model) as drafting:
            assert write_both(drafting) == expected
            assert drafting.stats().accepted_tokens > 5

    @pytest.mark.parametrize("kind", ["tensor_parallel", "cfg_parallel"])
    @pytest.mark.slow
    def test_two_ranks_draw_and_write_every_golden(self, kind, started):
        for (checkpoint, _), group in groupby(sorted(CASES.values(), key=model_of), model_of):
            cases = list(group)
            with omnihal.load(DATA / checkpoint, device="cpu", **settings_of(cases[0]), **{kind: 2}) as model:
                for case in cases:
                    assert_golden(model, case)
            assert [rank.poll() for rank in started[-2:]] == [0, 0]

    @pytest.mark.heavy
    @pytest.mark.parametrize("name", ["edit_think", "t2i_lora_8step"])
    def test_two_devices_draw_a_golden(self, target, name):
        info = open_platform(**target).info
        if not info.simulated and info.device_count < 2:
            pytest.skip("it needs two devices, or the simulator")
        settings = target | settings_of(CASES[name]) | {"dtype": "float32", "strict": True}
        with omnihal.load(DATA / CASES[name]["checkpoint"], **settings, tensor_parallel=2) as model:
            assert_golden(model, CASES[name])

    def test_both_kinds_together_draw_the_adapters_golden_after_a_deep_sleep(self):
        (case,) = (case for case in CASES.values() if case["lora"])
        settings = settings_of(case) | {"tensor_parallel": 2, "cfg_parallel": 2}
        with omnihal.load(DATA / case["checkpoint"], device="cpu", **settings) as model:
            model.sleep(2)
            model.wake()
            assert_golden(model, case)
            assert_golden(model, case)

    def test_ranks_with_their_own_timing_kernels_and_samples_write_what_one_does(
        self, small_checkpoint, faults
    ):
        calls = [{"seed": seed, "logprobs": 2, "ignore_eos": True} for seed in range(4)]
        calls[1] |= {"frequency_penalty": 0.5, "presence_penalty": 1, "logit_bias": {8: 9, 10: 9}}
        calls.append({"seed": 4, "regex": "[a-f]{30}"})

        def traffic(model):
            with faults("hold-0"):  # So that all of them meet in the pool.
                options = [call | {"temperature": 1.5, "max_tokens": 50} for call in calls]
                requests = [model._processor.request([9] * 20, each, 128, True) for each in options]
                cancelled, *handles = map(model._client.submit, requests)
            cancelled.receive()
            cancelled.close()
            return [Output.join(list(handle.outputs())) for handle in handles], model.stats()

        settings = {"kv_tokens": 128, "max_context": 128}
        with omnihal.load(small_checkpoint, device="cpu", random_weights=True, **settings) as model:
            expected, _ = traffic(model)
        with (
            faults("late-1", "other_kernel-1", "other_sample-1"),
            faults.load(small_checkpoint, **settings) as model,
        ):
            outputs, stats = traffic(model)
        assert [output.ids.tolist() for output in outputs] == [output.ids.tolist() for output in expected]
        text = model._processor.detokenizer().add(outputs[-1].ids[:, 0].tolist(), last=True)
        assert re.fullmatch("[a-f]{30}", text)
        for output, wanted in zip(outputs[:-1], expected, strict=False):
            logprobs = ([each.logprob for each in one.extras.logprobs] for one in (output, wanted))
            np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-4)
        assert stats.preemptions > 0 and stats.free_pages == stats.total_pages == 128 // 32
        assert stats.fallbacks == ("rank 1: a kernel: it is planted",)

    def test_the_pool_fits_the_rank_with_the_least_memory(self, faults):
        pages = []
        for small in (["small-1"], ["small-0", "small-1"], []):
            with faults(*small), faults.load() as model:
                pages.append(model.stats().total_pages)
        assert pages[0] == pages[1] < pages[2]

    def test_what_all_ranks_meet_alike_fails_only_its_request(self, faults, alone):
        with faults.load(graphs=False) as model:
            with faults("raise-0", "raise-1"), pytest.raises(omnihal.Error, match=r"^OutOfMemoryError: no"):
                write(model)
            with faults("nan-1"), pytest.raises(NonFiniteLogits):
                write(model)
            assert write(model) == alone
            assert (stats := model.stats()).free_pages == stats.total_pages

    @pytest.mark.parametrize("copies", [1, 2])
    def test_a_prompt_or_a_picture_that_is_too_large_for_one_shard_fails_alone(self, faults, copies):
        case = CASES["t2i_cfg"]
        settings = settings_of(case) | {"random_weights": False, "cfg_parallel": copies}
        with faults.load(DATA / case["checkpoint"], **settings) as model:
            for fault in ("raise-1", "raise_in_step-1"):
                with faults(fault), pytest.raises(omnihal.Error, match=r"^rank 1: OutOfMemoryError: no room"):
                    model.image("A fox.", size=(32, 32), cfg_scale=1)
            assert_golden(model, case)
            assert (stats := model.stats()).free_pages == stats.total_pages

    def test_a_picture_that_is_too_large_only_for_the_rank_with_its_branch_fails_alone(self, faults):
        case = CASES["t2i_cfg"]
        settings = settings_of(case) | {"random_weights": False, "tensor_parallel": 1, "cfg_parallel": 2}
        with faults.load(DATA / case["checkpoint"], **settings) as model:
            with faults("branch-0"), pytest.raises(omnihal.Error, match=r"^rank 0: OutOfMemoryError: no"):
                model.image("A fox.", size=(32, 32), cfg_scale=1)
            assert_golden(model, case)

    def test_a_sleep_or_a_wake_that_fails_on_one_rank_is_undone_on_all(self, faults, alone):
        with faults.load(max_batch=1, max_context=32) as model:
            with faults("no_host-1"), pytest.raises(omnihal.Error, match="rank 1: MemoryError"):
                model.sleep(1)
            assert write(model) == alone
            model.warm_up()
            model.sleep(1)
            for rank in (0, 1):  # In the warm-up, while the other rank is on its way to a collective.
                with faults(f"raise-{rank}"), pytest.raises(omnihal.Error, match=f"^rank {rank}: OutOfMem"):
                    model.wake()
            model.wake()
            assert write(model) == alone
            model.sleep(2)
            with faults("unreadable-1"), pytest.raises(omnihal.CheckpointError, match="rank 1: the disk"):
                model.wake()
            with pytest.raises(omnihal.Asleep):
                write(model)
            model.wake()
            assert write(model) == alone

    @pytest.mark.parametrize(
        ("fault", "cause"),
        [
            ("raise_in_decode-0", "rank 0: OutOfMemoryError: no room"),
            ("raise_in_decode-1", "rank 1: OutOfMemoryError: no room"),
            ("die-0", "rank 0: the worker process ended unexpectedly, with status -9"),
            ("die-1", "rank 1: the worker process ended unexpectedly, with status -9"),
            ("stall-1", "rank 1 made no progress for 3 s"),
            ("skip-1", "rank . is out of step: its collectives differ from those of rank ."),
            ("skip_last-0", "rank 0 is out of step: it skipped a collective of rank 1"),
            ("skip_last-1", "rank 1 is out of step: it skipped a collective of rank 0"),
            ("other_ids-1", "rank 1 is out of step: it differs from rank 0 in the results of a step"),
        ],
    )
    def test_a_fault_in_one_rank_stops_all_with_its_cause(self, faults, started, leftovers, fault, cause):
        with faults.load(graphs=False, rank_timeout=3 if "stall" in fault else None) as model:
            write(model)
            with faults(fault):
                for _ in range(2):
                    with pytest.raises(omnihal.Error, match=f"^{cause}"):
                        write(model)
            assert None not in [rank.poll() for rank in started[-2:]] and leftovers() == []

    def test_a_rank_that_freezes_while_idle_is_named_at_the_next_request(self, faults, started):
        with faults.load(rank_timeout=1) as model:
            time.sleep(1)  # Until a pulse says that it is idle, it has the time of a rank that loads.
            os.kill(started[-1].pid, signal.SIGSTOP)
            with pytest.raises(omnihal.Error, match=r"^rank 1 made no progress for 1 s"):
                model.stats()

    def test_neither_a_slow_load_nor_idleness_is_a_stall(self, faults, monkeypatch):
        watchdogs = []
        monkeypatch.setattr(
            children, "Watchdog", lambda each: watchdogs.append(Watchdog(each)) or watchdogs[0]
        )
        with faults("slow-1"), faults.load(rank_timeout=2) as model:
            ranks = watchdogs[0].statuses
            wait_until(lambda: [rank.state for rank in ranks] == [State.IDLE, State.WAITING])
            meetings = ranks[0].meetings
            time.sleep(2.5)
            assert ranks[0].meetings == meetings  # Nothing keeps idle ranks busy.
            assert model.stats().running == 0

    def test_one_ranks_load_error_keeps_its_type(self, faults, started, leftovers):
        with (
            faults("unreadable-1"),
            pytest.raises(omnihal.CheckpointError, match=r"^rank 1: the disk is gone"),
        ):
            faults.load()
        assert None not in [rank.poll() for rank in started[-2:]] and leftovers() == []

    def test_an_interrupted_load_ends_every_rank(self, faults, started, leftovers, monkeypatch):
        def interrupt(handle):
            wait_until(lambda: len(started) == before + 2)
            raise KeyboardInterrupt

        before = len(started)
        monkeypatch.setattr("omnihal.runtime.worker.request_handle.RequestHandle.receive", interrupt)
        with faults("slow-1"), pytest.raises(KeyboardInterrupt):
            faults.load()
        wait_until(lambda: leftovers() == [])
        assert [rank.poll() for rank in started[-2:]] == [-signal.SIGKILL] * 2
