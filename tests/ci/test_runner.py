import re
import shlex

import pytest

from ci.__main__ import main
from ci.matrix import Row


def python(code):
    return f"python -c {shlex.quote(code)}"


PASSES, FAILS = python("print('3 passed, 1 skipped in 0.1s')"), python("raise SystemExit(1)")
MATRIX = {
    row.name: row
    for row in [
        Row("good", (PASSES,), "python -m ci.needs program sh"),
        Row("bad", (FAILS, PASSES)),
        Row("absent", (FAILS,), "python -m ci.needs program no-such-program"),
        Row("crashing", (PASSES,), python("import no_such_module")),
        Row("mistyped", ("no-such-program",)),
        Row("extra", (PASSES,), opt_in=True),
    ]
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(rows, *arguments):
        status = main([*arguments, "--reports", str(tmp_path)], [MATRIX[name] for name in rows])
        table = capsys.readouterr().out.split("result   seconds\n")[1]
        return status, {row: tuple(rest) for row, *rest in re.findall(r"(\S+) +(\D+?) +\d+ *(.*)", table)}

    return run


def test_an_absent_row_is_not_run_and_says_why(run):
    assert run(["good", "absent", "extra"]) == (
        0,
        {
            "good": ("passed", "3 passed, 1 skipped"),
            "absent": ("not run", "no-such-program is not installed"),
        },
    )


def test_a_named_row_must_run(run):
    assert run(["absent"], "absent")[0] == 1


def test_an_opt_in_row_runs_when_named(run):
    assert run(["bad", "extra"], "extra") == (0, {"extra": ("passed", "3 passed, 1 skipped")})


def test_a_failure_hides_neither_later_commands_nor_other_rows(run):
    status, table = run(["bad", "good"], "--jobs", "1")
    assert status == 1
    assert table["bad"] == ("FAILED", f"3 passed, 1 skipped; failed: {FAILS}")
    assert table["good"][0] == "passed"


@pytest.mark.parametrize("row", ["crashing", "mistyped"])
def test_a_broken_row_fails_and_is_not_excused(run, row):
    status, table = run([row])
    assert (status, table[row][0]) == (1, "FAILED")


def test_an_unknown_row_lists_the_known(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cdua"])
    assert re.search("unknown row 'cdua'; choose from: .*cuda", capsys.readouterr().err)
