from types import SimpleNamespace

from benchmarks import image, ours
from benchmarks.tables import markdown
from benchmarks.turn import Options

HARDWARE = {"error": None, "name": "card", "dtype": "bfloat16", "bandwidth": 3e12, "product_rate": 8e14}


def tables(parts):
    return markdown({"options": {"tiny": False}, "parts": {"hardware": HARDWARE, **parts}})


def measured(function):
    figures = {"error": None}
    function(SimpleNamespace(options=Options("cpu", True, 4), wait=lambda: None, record=figures.update), "")
    return figures


def test_a_row_has_its_floor_its_peer_and_its_verdict():
    steps = {"step_1": {"ms": 5, "bytes": 12e9}, "step_32": {"ms": 7.5, "bytes": 15e9}}
    text = tables(
        {
            "text-8B": {"error": None, **steps},
            "peer-text-8B-1": {"error": None, "step": {"ms": 7.06}},
            "peer-text-8B-32": {"error": "ImportError: no\ntransformers"},
        }
    )
    assert "batch 1 | 5 ms | 4 ms | 80% | 7.06 ms (compiled transformers) | 5.5 ms, met |" in text
    assert "batch 32 | 7.5 ms | 5 ms | 67% | - | 7 ms, **missed** |" in text
    assert "- peer-text-8B-32 did not finish: ImportError: no transformers" in text


def test_an_underrun_misses_the_target_however_quick_the_first_audio():
    row = {"rate": 10, "sent": 9, "completed": 9, "first_output_ms": {"p50": 7, "p95": 9}}
    row |= {"underruns": {"count": 1}, "generator_fell_behind": False}
    text = tables({"server": {"error": None, "load": [row]}})
    assert "| 10 | 9 | 7 ms | 9 ms | 1 | 0 | 34 ms (published) | 20 ms, **missed** |" in text


def test_the_tables_read_what_the_parts_record():
    text = tables({"image": measured(image.draw), "text-0.6B": measured(ours.text)})
    rows = [line.strip("| ").split(" | ") for line in text.splitlines()]
    speeds = [row for row in rows if row[0].startswith(("Qwen3-0.6B, ", "SenseNova 1024", "SenseNova, a"))]
    assert len(speeds) == 5 and all("-" not in row[1:4] for row in speeds)
    assert [row[-1] for row in rows if "level" in row[0]] == ["equal", "equal"]
