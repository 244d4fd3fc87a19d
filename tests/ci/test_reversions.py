import ast

import pytest

from ci import ROOT
from ci.reversions.__main__ import main
from ci.reversions.fix import Fix
from ci.reversions.fixes import FIXES
from ci.reversions.kinds import KINDS


@pytest.mark.parametrize("fix", FIXES, ids=lambda fix: f"{fix.kind}-{fix.name}")
def test_a_fix_and_its_test_are_where_the_table_says(fix):
    reverted = fix.reverted((ROOT / fix.path).read_text(encoding="utf-8"))
    if fix.path.endswith(".py"):
        ast.parse(reverted)
    file, *_, test = fix.test.partition("[")[0].split("::")
    assert f"def {test}(" in (ROOT / file).read_text(encoding="utf-8")


def test_every_known_kind_has_a_fix():
    assert {fix.kind for fix in FIXES} == set(KINDS)


def test_only_a_test_that_fails_without_its_fix_counts(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    source = "LIMIT = 3\nUNUSED = 4\n"
    (tmp_path / "limit.py").write_text(source)
    (tmp_path / "test_it.py").write_text("import limit\ndef test_it():\n    assert limit.LIMIT == 3\n")
    changes = {"bites": ("3", "9"), "is untested": ("4", "9"), "breaks the import": ("3", "nine")}
    fixes = [Fix(1, name, "limit.py", *change, "test_it.py::test_it") for name, change in changes.items()]
    assert main([], fixes, tmp_path) == 1
    said = capsys.readouterr().out
    assert "bites: caught" in said
    assert "is untested: NOT CAUGHT: test_it.py::test_it passed" in said
    assert "breaks the import: NOT CAUGHT: test_it.py::test_it did not run" in said
    assert (tmp_path / "limit.py").read_text() == source
