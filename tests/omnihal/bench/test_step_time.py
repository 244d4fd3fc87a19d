"""A step's time is a difference of two measurements."""

from types import SimpleNamespace

import numpy as np
import pytest

from omnihal.bench.benchmark import time_step
from omnihal.runtime.messages import Output, Request


@pytest.mark.parametrize(("prompt_alone", "step"), [(0.6, 0.1), (1.0, 0.25), (1.2, 0.25)])
def test_noise_that_hides_the_steps_gives_an_upper_bound(monkeypatch, prompt_alone, step):
    spent = []

    def submit(request):
        spent.append(prompt_alone if request.max_outputs == 1 else 1.0)
        return SimpleNamespace(outputs=lambda: [Output(0, np.zeros((1, 1), int))], close=lambda: None)

    monkeypatch.setattr("omnihal.bench.benchmark.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    client = SimpleNamespace(submit=submit)
    seconds = time_step(client, lambda outputs: Request(None, outputs), batch=1, steps=4, repeats=1)
    assert seconds == pytest.approx(step)
