"""Runs the model and the test that docs/adding-a-model.md gives."""

import re
from pathlib import Path

from omnihal.models import families

PAGE = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text(encoding="utf-8")


def test_the_pages_model_passes_the_pages_test(tmp_path, monkeypatch):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    (line,) = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.setattr(families, "_FRONT_ENDS", families._FRONT_ENDS | eval(f"{{{line}}}", names))
    names["test_greedy_tokens_match_past_the_window"]({"device": "cpu"}, tmp_path)
