from types import SimpleNamespace

import pytest

from benchmarks import image, ours, throughput
from benchmarks.tables import markdown
from benchmarks.turn import Options

HARDWARE = {"error": None, "name": "card", "dtype": "bfloat16", "bandwidth": 3e12, "product_rate": 8e14}


def tables(parts):
    return markdown({"options": {"tiny": False}, "parts": {"hardware": HARDWARE, **parts}})


def measured(function):
    figures = {"error": None}
    function(SimpleNamespace(options=Options("cpu", True), wait=lambda: None, record=figures.update), "")
    return figures


def test_a_row_has_its_floor_and_its_peer():
    steps = {"step_1": {"ms": 5, "bytes": 12e9}, "step_32": {"ms": 7.5, "bytes": 15e9}}
    text = tables(
        {
            "text-8B": {"error": None, **steps},
            "peer-text-8B-1": {"error": None, "step": {"ms": 7.06}},
            "peer-text-8B-32": {"error": "ImportError: no\ntransformers"},
        }
    )
    assert "batch 1 | 5 ms | 4 ms | 80% | 7.06 ms (compiled transformers) |\n" in text
    assert "batch 32 | 7.5 ms | 5 ms | 67% | - |\n" in text
    assert "- peer-text-8B-32 did not finish: ImportError: no transformers" in text


def test_a_load_row_shows_its_underruns_and_the_published_peer():
    row = {"rate": 10, "sent": 9, "completed": 9, "first_output_ms": {"p50": 7, "p95": 9}}
    row |= {"underruns": {"count": 1}, "generator_fell_behind": False}
    text = tables({"server-speech": {"error": None, "load": [row]}})
    assert "| 10 | 9 | 7 ms | 9 ms | 1 | 0 | 34 ms (published) |\n" in text


@pytest.mark.slow
def test_the_throughput_parts_fill_their_rows():
    parts = {name: measured(getattr(throughput, name)) for name in ("mixed", "chat", "streams", "pictures")}
    rows = {row[0]: row[1:] for row in (line.strip("| ").split(" | ") for line in tables(parts).splitlines())}
    assert "-" not in rows["Qwen3-8B, 64 in and 16 out"] + rows["Qwen3-TTS 1.7B in process, times real time"]
    assert "-" not in rows["Qwen3-8B, first token after 30,000"][:3] + rows["The same, four at once"][:1]


@pytest.mark.slow
def test_the_tables_read_what_the_parts_record():
    text = tables({"image": measured(image.draw), "text-0.6B": measured(ours.text)})
    rows = [line.strip("| ").split(" | ") for line in text.splitlines()]
    speeds = [row for row in rows if row[0].startswith(("Qwen3-0.6B, ", "SenseNova 1024", "SenseNova, a"))]
    assert len(speeds) == 5 and all("-" not in row[1:4] for row in speeds)
    assert [row[-1] for row in rows if "level" in row[0]] == ["equal"] * 3
