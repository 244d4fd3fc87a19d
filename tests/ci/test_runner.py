import re
import shlex

import pytest

from ci.__main__ import main
from ci.matrix import Job, Tier


def python(code):
    return f"python -c {shlex.quote(code)}"


PASSES, FAILS = python("print('3 passed, 1 skipped in 0.1s')"), python("raise SystemExit(1)")
MATRIX = {
    job.name: job
    for job in [
        Job("good", (PASSES,), "python -m ci.needs program sh"),
        Job("bad", (FAILS, PASSES)),
        Job("absent", (FAILS,), "python -m ci.needs program no-such-program"),
        Job("crashing", (PASSES,), python("import no_such_module")),
        Job("mistyped", ("no-such-program",)),
        Job("extra", (PASSES,), tier=Tier.OPT_IN),
        Job("quick", (PASSES,), tier=Tier.QUICK),
    ]
}


@pytest.fixture
def run(tmp_path, capsys):
    def run(jobs, *arguments):
        status = main([*arguments, "--reports", str(tmp_path)], [MATRIX[name] for name in jobs])
        table = capsys.readouterr().out.split("result   seconds\n")[1]
        return status, {job: tuple(rest) for job, *rest in re.findall(r"(\S+) +(\D+?) +\d+ *(.*)", table)}

    return run


def test_an_absent_job_is_not_run_and_says_why(run):
    assert run(["good", "absent", "extra"]) == (
        0,
        {
            "good": ("passed", "3 passed, 1 skipped"),
            "absent": ("not run", "no-such-program is not installed"),
        },
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"quick", "good"}),
        (["--quick"], {"quick"}),
        (["--rest"], {"good"}),
        (["--quick", "good"], {"good"}),
    ],
)
def test_the_quick_jobs_and_the_rest_make_up_the_default_matrix(run, arguments, expected):
    assert set(run(["quick", "good", "extra"], *arguments)[1]) == expected


def test_a_named_job_must_run(run):
    assert run(["absent"], "absent")[0] == 1


def test_an_opt_in_job_runs_when_named(run):
    assert run(["bad", "extra"], "extra") == (0, {"extra": ("passed", "3 passed, 1 skipped")})


def test_a_failure_hides_neither_later_commands_nor_other_jobs(run):
    status, table = run(["bad", "good"], "--jobs", "1")
    assert status == 1
    assert table["bad"] == ("FAILED", f"3 passed, 1 skipped; failed: {FAILS}")
    assert table["good"][0] == "passed"


@pytest.mark.parametrize("job", ["crashing", "mistyped"])
def test_a_broken_job_fails_and_is_not_excused(run, job):
    status, table = run([job])
    assert (status, table[job][0]) == (1, "FAILED")


def test_an_unknown_job_lists_the_known(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cdua"])
    assert re.search("unknown job 'cdua'; choose from: .*cuda", capsys.readouterr().err)
