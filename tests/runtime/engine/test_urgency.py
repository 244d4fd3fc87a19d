from types import SimpleNamespace

from omnihal.runtime.engine.urgency import PATIENCE, Urgency
from omnihal.runtime.stages.stage import Need

REST, FIRST, PLAYING, SMALL = (
    SimpleNamespace(ids=[id], need=need)
    for id, need in enumerate([Need.USUAL, Need.FIRST, Need.USUAL, Need.LATER], 1)
)
CANDIDATES = [REST, FIRST, PLAYING]


def test_a_first_output_comes_before_a_stream_that_has_audio_in_hand():
    urgency = Urgency()
    urgency.delivered(3, now=0, seconds=0.5)
    urgency.delivered(3, now=0.1, seconds=0.5)
    assert urgency.choose(CANDIDATES, now=0.9) is FIRST
    assert urgency.choose([REST, PLAYING], now=0.9) is REST
    assert urgency.choose(CANDIDATES, now=0.99) is PLAYING


def test_a_stream_that_is_always_dry_cannot_starve_a_newcomer():
    urgency = Urgency()
    urgency.delivered(3, now=0, seconds=0.08)
    chosen = [urgency.choose(CANDIDATES, now=9) for _ in range(PATIENCE + 2)]
    assert chosen == [*[PLAYING] * PATIENCE, FIRST, PLAYING]


def test_a_small_batch_waits_for_company_only_while_its_listeners_have_audio():
    urgency = Urgency()
    urgency.delivered(4, now=0, seconds=1)
    assert [urgency.choose([SMALL, REST], now) for now in (0.5, 0.99)] == [REST, SMALL]
