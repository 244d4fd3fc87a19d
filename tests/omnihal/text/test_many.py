"""`model.generate_many`."""

import io
import sys

import pytest

import omnihal
from omnihal.runtime.engine.engine import Engine
from tests.image_cases import TINY

PROMPTS = ["Hi", [{"role": "user", "content": "Why?"}], *([5 + n] * (1 + n) for n in range(9))]


@pytest.fixture(scope="module")
def small():
    with omnihal.load(TINY, device="cpu", dtype="float32", max_batch=2, max_context=1024) as model:
        yield model


@pytest.fixture
def open_at_each_submit(monkeypatch):
    counts, submit = [], Engine.submit

    def counted(engine, *given):
        submit(engine, *given)
        counts.append((stats := engine.stats()).running + stats.waiting)

    monkeypatch.setattr(Engine, "submit", counted)
    return counts


@pytest.mark.parametrize("stop", [None, ["e", "a", "t"]])
def test_results_are_in_order_and_few_are_in_flight(small, open_at_each_submit, capsys, stop):
    options = {"max_tokens": 8, "stop": stop}
    assert small.generate_many(iter(PROMPTS), **options) == [small.generate(p, **options) for p in PROMPTS]
    assert 2 < max(open_at_each_submit) <= 4
    assert small.generate_many([]) == [] and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [([*PROMPTS, " "], r"prompts\[11\]: the prompt is empty"), ("Hi", "a list of prompts, not str")],
)
def test_bad_input_is_refused_before_any_work(small, open_at_each_submit, prompts, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        small.generate_many(prompts)
    assert small.stats().running == 0 and not open_at_each_submit


def test_a_failure_cancels_the_rest(small, monkeypatch):
    submit = Engine.submit
    monkeypatch.setattr(
        Engine, "submit", lambda self, id, r: submit(self, id, r) if len(r.prompt) > 1 else 1 / 0
    )
    with pytest.raises(omnihal.Error, match="ZeroDivisionError"):
        small.generate_many([[5, 6], [5], [5, 7]], max_tokens=900, ignore_eos=True)
    assert small.stats().running == 0


def test_a_terminal_shows_progress(small, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    small.generate_many(PROMPTS[:3], max_tokens=1)
    assert "3/3" in terminal.getvalue()
