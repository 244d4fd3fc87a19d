"""A step's time is a difference of two measurements."""

import pytest

from omnihal.bench import benchmark


@pytest.mark.parametrize(("prompt_alone", "step"), [(0.6, 0.1), (1.0, 0.25), (1.2, 0.25)])
def test_noise_that_hides_the_steps_gives_an_upper_bound(monkeypatch, prompt_alone, step):
    times = iter([1.0, prompt_alone])
    monkeypatch.setattr(benchmark, "_median", lambda measure, repeats: next(times))
    assert benchmark.time_step(None, None, batch=1, steps=4, repeats=1) == pytest.approx(step)
