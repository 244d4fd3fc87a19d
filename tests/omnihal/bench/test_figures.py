"""The load generator's arithmetic, on times that are given and not measured."""

import itertools
import statistics

import pytest

from omnihal.bench import traffic
from omnihal.bench.figures import Percentiles, Trace, Underruns, gaps, percentiles, summarise


def test_arrivals_are_a_seeded_poisson_process():
    times = traffic.arrivals(50, 0, 5000, None)
    waits = [later - earlier for earlier, later in itertools.pairwise([0, *times])]
    assert statistics.mean(waits) == pytest.approx(1 / 50, rel=0.05)
    assert statistics.stdev(waits) == pytest.approx(1 / 50, rel=0.05)
    assert traffic.arrivals(50, 0, None, 2) == [time for time in times if time < 2]
    assert traffic.arrivals(50, 0, 3, 2) == times[:3] != traffic.arrivals(50, 1, 3, 2)


def test_texts_part_within_their_first_two_words_and_between_runs():
    runs = [list(itertools.islice(traffic.texts(0), 2000)) for _ in range(3)]
    assert len({text.split(",")[0] for text in runs[0]}) == 2000
    assert len({run[0] for run in runs}) > 1
    assert len({run[0].split(",", 1)[1] for run in runs}) == 1


def test_percentiles_are_by_nearest_rank():
    assert percentiles(range(200, 0, -1)) == Percentiles(100, 190, 198)
    assert percentiles([7]) == Percentiles(7, 7, 7)
    assert percentiles([]) is None


def test_a_player_runs_dry_only_when_all_that_came_has_been_played():
    assert gaps([(5, 1), (5.5, 1), (6.9, 1)]) == []
    assert gaps([(5, 1), (6.5, 1), (7.25, 1), (9.5, 1)]) == [0.5, 1]


def test_a_row_counts_from_the_scheduled_time_and_keeps_refusals_and_failures_apart():
    traces = [
        Trace(1, ((1.25, 1), (3.25, 3)), 3.5, 200, None),
        Trace(2, ((2.5, 6),), 5, 200, None),
        Trace(3, ((4, 9),), 4.5, 200, "cut"),
        Trace(4, (), 4.1, 429, "full"),
        Trace(4, (), 4.1, 500, "broken"),
    ]
    row = summarise(1, traces, speech=True, lag=0.001)
    assert (row.sent, row.completed, row.requests_per_second, row.audio_seconds_per_second) == (5, 2, 0.4, 2)
    assert row.first_output_ms == Percentiles(500, 1000, 1000)
    assert row.underruns == Underruns(count=1, requests=1, seconds=1)
    assert (row.refusals, row.failures) == ({"full": 1}, {"cut": 1, "broken": 1})
    assert not row.generator_fell_behind
