"""Ranks that a launcher starts, each machine being a network namespace that leads nowhere else."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

import omnihal
from tests.text_cases import save_random

TINY = {"random_weights": True, "dtype": "float32", "device": "cpu"}
WRITE = {"max_tokens": 8, "temperature": 1, "seed": 3, "ignore_eos": True}
ADDRESSES = ("192.0.2.1", "192.0.2.2")
PROGRAM = f"""
import json, sys, omnihal
try:
    with omnihal.load(**dict(model="tiny-moe", **{TINY}) | json.loads(sys.argv[1]), launched=True) as model:
        for _ in sys.stdin:
            print(model.generate([7, 8], **{WRITE}).token_ids, flush=True)
except omnihal.Error as error:
    print(error, flush=True)
    sys.exit(1)
"""


@pytest.fixture(scope="module")
def alone():
    with omnihal.load("tiny-moe", **TINY) as model:
        return str(model.generate([7, 8], **WRITE).token_ids)


class Machines:
    """Two, joined by a cable. A process that waits for its input keeps each in being."""

    def __init__(self, stack):
        self._stack = stack
        self._pids = [self._hold(["unshare", "--map-root-user", "--net"])]
        self._pids.append(self._hold([*self._on(0), "unshare", "--net"]))
        self.ip(0, f"link add cable type veth peer name cable netns {self._pids[1]}")
        for machine, address in enumerate(ADDRESSES):
            for command in ("link set lo up", f"address add {address}/24 dev cable", "link set cable up"):
                self.ip(machine, command)

    def ip(self, machine, command):
        subprocess.run([*self._on(machine), "ip", *command.split()], check=True, capture_output=True)

    def listening(self, machine):
        lines = subprocess.check_output([*self._on(machine), "ss", "-Hltn"], text=True).splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

    def start(self, machine, *arguments, **variables):
        return self._start([*self._on(machine), sys.executable, *arguments], variables)

    def start_ranks(self, *settings):
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        return [
            self.start(rank, "-c", PROGRAM, json.dumps(own), RANK=str(rank), **shared)
            for rank, own in enumerate(settings)
        ]

    def _on(self, machine):
        return ["nsenter", f"--target={self._pids[machine]}", "--user", "--net", "--preserve-credentials"]

    def _hold(self, command):
        holder = self._start([*command, "sh", "-c", "echo; read line"], {})
        if not holder.stdout.readline():
            pytest.skip("this machine does not let a user make network namespaces")
        return holder.pid

    def _start(self, command, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self._stack.enter_context(_ended(psutil.Popen(command, env=os.environ | variables, **pipes)))


@contextmanager
def _ended(process):
    with process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    each.kill()


@pytest.fixture
def machines():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))):
        pytest.skip("network namespaces need Linux's util-linux and iproute2")
    with ExitStack() as stack:
        yield Machines(stack)


def write(leader):
    print(file=leader.stdin, flush=True)
    return leader.stdout.readline().strip()


@pytest.mark.slow
def test_two_machines_write_what_one_does_and_both_end_with_a_ranks_cause(machines, alone):
    leader, follower = machines.start_ranks(*[{"pipeline_parallel": 2}] * 2)
    assert write(leader) == alone
    assert [machines.listening(machine) for machine in (0, 1)] == [{address} for address in ADDRESSES]
    follower.children()[0].kill()
    cause = "rank 1: the worker process ended unexpectedly, with status -9"
    assert (follower.stdout.read().strip(), follower.wait()) == (cause, 1)
    assert (write(leader), leader.wait()) == (cause, 1)


@pytest.mark.ranks
def test_both_machines_stop_when_the_cable_is_cut(machines, alone):
    leader, follower = machines.start_ranks(*[{"expert_parallel": 2, "rank_timeout": 4}] * 2)
    assert write(leader) == alone
    machines.ip(1, "link set cable down")
    assert write(leader).startswith("rank 1 made no progress for 4 s")
    assert follower.stdout.read().startswith("rank 1: it has lost touch with rank 0's machine")
    assert [leader.wait(), follower.wait()] == [1, 1]


@pytest.mark.ranks
def test_ranks_with_different_settings_say_so(machines):
    ranks = machines.start_ranks({"tensor_parallel": 2}, {"tensor_parallel": 2, "max_batch": 3})
    assert [rank.stdout.read() for rank in ranks] == [
        "rank 1 differs from rank 0 in max_batch; give all the same\n"
    ] * 2


@pytest.mark.ranks
def test_ranks_with_different_weights_of_one_size_say_so(machines, tmp_path):
    model = save_random(tmp_path / "base")
    model.model.layers[1].mlp.up_proj.weight.mul_(1.01)
    model.save_pretrained(tmp_path / "tuned")
    settings = {"tensor_parallel": 2, "random_weights": False}
    ranks = machines.start_ranks(*(settings | {"model": str(tmp_path / name)} for name in ("base", "tuned")))
    assert {rank.stdout.read() for rank in ranks} == {
        "rank 1 differs from rank 0 in its weights; give all the same\n"
    }


@pytest.mark.ranks
def test_torchrun_runs_a_command_on_two_machines(machines):
    launcher = f"-m torch.distributed.run --nnodes 2 --master-addr {ADDRESSES[0]} --node-rank"
    command = "-m omnihal generate tiny-moe Hi --device cpu --random-weights --max-tokens 8 --temperature 0"
    ranks = [
        machines.start(node, *f"{launcher} {node} {command} --tensor-parallel 2 --launched".split())
        for node in (0, 1)
    ]
    expected = subprocess.check_output([sys.executable, *command.split()], text=True)
    assert [(rank.stdout.read(), rank.wait()) for rank in ranks] == [(expected, 0), ("", 0)]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "launched needs the variable WORLD_SIZE; start with torchrun"),
        ({"WORLD_SIZE": "4"}, "the launcher started 4 ranks, and the settings make 2"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK must be an integer from 0 to 1"),
    ],
)
def test_a_launch_that_does_not_fit_the_settings_is_refused(monkeypatch, variables, cause):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        omnihal.load("tiny-text", **TINY, tensor_parallel=2, launched=True)
