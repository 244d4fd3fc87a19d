import json

from benchmarks.runner import LATE, Budget, Runner
from benchmarks.turn import Options, Part


def part(name, function, gib=1, **arguments):
    return Part(name, f"tests.benchmarks.stand_ins:{function}", gib, 60, arguments)


def run(folder, parts, gib=10, seconds=600):
    Runner(Options("cpu", True), Budget(gib, seconds, 600), folder).run(parts)
    return json.loads((folder / "results.json").read_text())["parts"]


def test_parts_that_fit_warm_together_and_are_timed_alone(tmp_path):
    diary = tmp_path / "diary"
    results = run(tmp_path, [part(n, "noting", 4, diary=diary, label=n) for n in "abc"])
    lines = diary.read_text().splitlines()
    assert sorted(lines[:2]) == ["a warms", "b warms"]
    assert lines[2:] == ["a begins", "a ends", "b begins", "b ends", "c warms", "c begins", "c ends"]
    assert results == {n: {"error": None, "label": n} for n in "abc"}


def test_a_failure_keeps_its_figures_and_stops_no_other_part(tmp_path):
    parts = [part("a", "crashing"), part("b", "failing"), part("c", "crowded_once", marker=tmp_path / "c")]
    assert run(tmp_path, parts) == {
        "a": {"error": "its process ended with status 7"},
        "b": {"error": "ValueError: no luck", "kept": 1},
        "c": {"error": None},
    }
    assert "no luck" in (tmp_path / "log.txt").read_text()


def test_the_deadline_ends_a_part_that_is_stuck(tmp_path):
    results = run(tmp_path, [part("a", "stuck"), part("b", "stuck")], gib=1, seconds=0.5)
    assert results["a"]["error"] in (LATE, results["b"]["error"])
    assert results["b"]["error"] == "the run ended before its turn"
