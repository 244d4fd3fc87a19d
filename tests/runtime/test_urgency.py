from omnihal.runtime.stage import Offer
from omnihal.runtime.urgency import PATIENCE, Urgency

REST, FIRST, PLAYING = Offer([1], None), Offer([2], None, first=True), Offer([3], None)
OFFERS = [REST, FIRST, PLAYING]


def test_a_first_output_comes_before_a_stream_that_has_audio_in_hand():
    urgency = Urgency()
    urgency.delivered(3, now=0, seconds=0.5)
    urgency.delivered(3, now=0.1, seconds=0.5)
    assert urgency.choose(OFFERS, now=0.9) is FIRST
    assert urgency.choose([REST, PLAYING], now=0.9) is REST
    assert urgency.choose(OFFERS, now=0.99) is PLAYING


def test_a_stream_that_is_always_dry_cannot_starve_a_newcomer():
    urgency = Urgency()
    urgency.delivered(3, now=0, seconds=0.08)
    assert [urgency.choose(OFFERS, now=9) for _ in range(PATIENCE + 2)] == [
        *[PLAYING] * PATIENCE,
        FIRST,
        PLAYING,
    ]
