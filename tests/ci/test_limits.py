"""The limits command notices each way in which a refusal can go wrong."""

import sys

import pytest

from ci.limits import trial
from ci.limits.__main__ import main
from ci.limits.subject import MIB
from tests.ci.careless import Careless

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_each_kind_of_fault_is_reported_and_the_later_cases_still_run(monkeypatch, capsys):
    monkeypatch.setattr(trial, "MOST_BYTES", 32 * MIB)
    monkeypatch.setattr(trial, "MOST_SECONDS", 0.3)
    assert main([], [Careless]) == 1
    said = dict(
        line.strip("| ").split(" | ")[:2] for line in capsys.readouterr().out.splitlines() if " | " in line
    )
    assert said["accepts"].startswith("FAULT, accepted")
    assert said["mumbles"].startswith("FAULT, the refusal does not say")
    assert said["crashes"].startswith("FAULT, BrokenProcessPool")
    assert said["spins"].startswith("FAULT, TimeoutError")
    assert said["grows"].startswith("FAULT, MemoryError: over 32 MiB")
    assert said["spoils"].startswith("FAULT, the next request")
    assert (said["refuses"], said["careless"]) == ("too long", "1 of 7")
    assert main(["refuses"], [Careless]) == 0
