"""Several models in one worker: whose turn it is, and that sharing changes no result."""

import math
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import omnihal
from omnihal.plan import Plan
from omnihal.platforms import simulation
from omnihal.runtime.engine import turns
from omnihal.runtime.engine.loop import Loop
from omnihal.runtime.engine.turns import Shares
from omnihal.runtime.settings import Settings
from omnihal.runtime.stages.stage import Need
from tests.speech_cases import CUSTOM_VOICE

FRAME = 0.08
SPEECH, OTHER = 0, 1


def play(frame_takes, other_takes, need, listening=True):
    """A minute of a busy device. Gives each model's share of it, and the times that the listener ran dry."""
    shares, now, dry_at, underruns, used = Shares(2), 0.0, None, 0, Counter()
    while now < 60:
        in_hand = (dry_at or now) - now if listening else math.inf
        model = shares.choose({SPEECH: [Need.USUAL], OTHER: [need]}, {SPEECH: in_hand, OTHER: math.inf})
        took = frame_takes if model == SPEECH else other_takes
        now, used[model] = now + took, used[model] + took
        shares.charge(model, Need.USUAL if model == SPEECH else need, took)
        if model == SPEECH:
            underruns += dry_at is not None and now > dry_at
            dry_at = max(dry_at or now, now) + FRAME
    return used[OTHER] / now, underruns


@pytest.mark.parametrize("frame_takes", [0.005, 0.05])
@pytest.mark.parametrize(("takes", "need"), [(0.007, Need.USUAL), (0.1, Need.FIRST), (0.6, Need.LENGTHY)])
def test_audio_that_plays_never_runs_dry_for_another_models_sake(frame_takes, takes, need):
    share, underruns = play(frame_takes, takes, need)
    assert underruns == 0 and share > 0.3


def test_speech_that_cannot_keep_up_starves_no_other_model():
    assert play(0.2, 0.03, Need.USUAL)[0] == pytest.approx(1 / 9, abs=0.02)


def test_speech_that_is_far_ahead_of_its_listener_gives_way_and_still_gets_on():
    assert play(0.005, 0.007, Need.USUAL) == (pytest.approx(0.8, abs=0.02), 0)


@pytest.mark.parametrize(("in_hand", "took"), [(0.8, 0.25), (1.5, 0.5), (3, 1), (5, 2)])
def test_a_long_launch_of_speech_that_is_ahead_does_not_lose_it_the_device_until_too_late(in_hand, took):
    shares, needs = Shares(2), {SPEECH: [Need.USUAL], OTHER: [Need.USUAL]}
    assert shares.choose(needs, {SPEECH: in_hand, OTHER: math.inf}) == SPEECH
    shares.charge(SPEECH, Need.USUAL, took)
    in_hand -= took
    while shares.choose(needs, {SPEECH: in_hand, OTHER: math.inf}) == OTHER:
        shares.charge(OTHER, Need.USUAL, 0.01)
        in_hand -= 0.01
    assert in_hand > 0.1


def test_with_no_listener_the_time_is_shared_equally():
    assert play(0.005, 0.6, Need.LENGTHY, listening=False)[0] == pytest.approx(0.5, abs=0.02)


@pytest.fixture(scope="module")
def pair(target):
    """A text model and a speech model in one worker."""
    common = target | {"dtype": "float32", "max_batch": 2, "max_context": 256}
    plans = [
        Plan.make("tiny-text", Settings.parse(**common, random_weights=True, prefill_chunk=64)),
        Plan.make(CUSTOM_VOICE, Settings.parse(**common)),
    ]
    writer, speaker = (
        omnihal.Model(p, client=c) for p, c in zip(plans, Plan.start_together(plans), strict=True)
    )
    with writer:
        yield writer, speaker


def write(model, first=1):
    return model.generate(
        list(range(first, first + 100)), max_tokens=8, ignore_eos=True, temperature=0
    ).token_ids


@pytest.mark.heavy
def test_models_that_take_turns_give_what_each_gives_alone(pair):
    writer, speaker = pair

    def speak():
        chunks = speaker.stream_speech("Hello there.", voice="ryan", max_frames=6, ignore_eos=True, seed=0)
        return [frame for chunk in chunks for frame in chunk.codes.tolist()]

    with ThreadPoolExecutor() as pool:
        together = [pool.submit(speak), pool.submit(write, writer), pool.submit(write, writer, 2)]
        assert [each.result() for each in together] == [speak(), write(writer), write(writer, 2)]
    for stats in (writer.stats(), speaker.stats()):
        assert stats.free_pages == stats.total_pages


@pytest.mark.heavy
def test_a_prefill_waits_for_a_listener_who_has_little_in_hand(pair, monkeypatch):
    writer, speaker = pair
    monkeypatch.setattr(turns, "LEAD", math.inf)
    monkeypatch.setattr(turns, "HEAD_START", 1e6)
    launch, speaks = Loop.launch, []
    monkeypatch.setattr(
        Loop, "launch", lambda loop, *x: speaks.append(bool(loop.stages.codec)) or launch(loop, *x)
    )
    chunks = speaker.stream_speech("Hello there.", voice="ryan", max_frames=12, ignore_eos=True)
    next(chunks)
    write(writer, 3)
    assert sum(len(chunk.codes) for chunk in chunks) == 11
    assert speaks.index(False) >= 12  # The talker makes every frame first.


PROGRAM = """
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings

def start(**more):
    given = {"device": "sim", "simulate": "memory=96MiB", "random_weights": True, "dtype": "float32"} | more
    clients = Plan.start_together([Plan.make("tiny-text", Settings.parse(**given, max_batch=64))] * 2)
    clients[0].close()
    return [client.ready.limits for client in clients]

pools = start()
assert [each.max_context for each in pools] == [32_768] * 2, pools
assert max(each.pages for each in pools) < 1.5 * min(each.pages for each in pools), pools
assert 0.3 < sum(each.pool_bytes for each in start(memory_fraction=0.75)) / (96 << 20) < 0.75
"""


@pytest.mark.slow
def test_with_default_settings_the_memory_is_shared_out_and_memory_fraction_bounds_them_all():
    if obstacle := simulation.obstacle("sim"):
        pytest.skip(obstacle)
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=300)
