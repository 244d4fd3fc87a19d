"""The soak's judgement, with no server."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("websockets")

from tests.stress.soak.answers import Part, difference, logprobs, words
from tests.stress.soak.growth import changes
from tests.stress.soak.judge import Case, Judge
from tests.stress.soak.wire import Refused

ONE, OTHER = Case("chat", 1), Case("chat", 2)
ANSWERS = {ONE: [words("gulls", "text"), logprobs([-1.0])], OTHER: [words("pears", "text"), logprobs([-2.0])]}


async def giving(outcome):
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def hear(judge, outcome):
    asyncio.run(judge.hear(ONE, giving(outcome)))
    return judge.faults


def taught(answers=ANSWERS, exact=True):
    judge = Judge(exact)
    for case, answer in answers.items():
        asyncio.run(judge.learn(case, giving(answer)))
    judge.check_distinct()
    return judge


def test_a_crossed_answer_is_a_fault_that_names_its_owner():
    judge = taught()
    assert hear(judge, ANSWERS[ONE]) == []
    assert hear(judge, ANSWERS[OTHER]) == [f"{ONE}: got the answer of {OTHER}"]
    assert judge.counts["compared"] == 1


@pytest.mark.parametrize(("text", "logprob"), [("gull", -1.0), ("gulls", -1.001), ("gulls", np.nan)])
def test_a_short_or_slightly_wrong_answer_is_a_fault(text, logprob):
    assert hear(taught(), [words(text, "text"), logprobs([logprob])])


def test_a_lossy_answer_may_differ_a_little_and_no_more():
    signal, noise = np.random.default_rng(0).normal(size=(2, 1000))
    alone = Part("mp3", signal, None)
    assert difference([alone], [replace(alone, values=signal + 0.1 * noise)], exact=True) is None
    assert difference([alone], [replace(alone, values=noise)], exact=True)


def test_in_16_bits_only_the_form_counts():
    judge = taught(exact=False)
    assert hear(judge, ANSWERS[OTHER]) == []
    assert hear(judge, ANSWERS[ONE][:1])


def test_answers_that_differ_only_in_length_would_hide_a_crossing():
    (fault,) = taught({ONE: [words("gulls", "text")], OTHER: [words("gull", "text")]}).faults
    assert "cannot be told apart" in fault


def test_a_hang_is_a_fault_and_a_hang_up_is_not():
    judge = Judge(exact=True, deadline=0)
    asyncio.run(judge.hear(ONE, asyncio.sleep(3600, []), hang_up=0))
    assert (judge.faults, judge.counts["hang-up"]) == ([], 1)
    asyncio.run(judge.hear(ONE, asyncio.sleep(3600, [])))
    assert judge.faults == [f"{ONE}: no answer in 0 s"]


def test_a_refusal_passes_only_while_its_cause_holds():
    judge, full = taught(), Refused({"code": "queue_full", "message": "full"}, 429)
    with judge.excusing("overload"):
        assert hear(judge, full) == []
        assert len(hear(judge, Refused({"code": "asleep", "message": "asleep"}, 503))) == 1
    assert len(hear(judge, full)) == 2


def test_growth_is_found_awake_and_asleep_and_a_spike_is_not_growth():
    def grown(awake, asleep):
        return [change.gauge for change in changes(awake, asleep) if change.grew]

    flat = [{"Server MiB": 300 + i % 5, "Server files": 20} for i in range(60)]
    leaking = [{"Server MiB": 300 + i / 2, "Server files": 20} for i in range(60)]
    unclosed = [{"Server MiB": 300, "Server files": 20 + i} for i in range(60)]
    assert grown([*flat, {"Server MiB": 900, "Server files": 90}, flat[0]], flat) == []
    assert grown(leaking, flat) == ["Server MiB, awake"]
    assert grown(flat, leaking) == ["Server MiB, asleep"]
    assert grown(unclosed, flat) == ["Server files, awake"]
