"""The rows of CI. The local runner and the GitHub workflow both read them from here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    commands: tuple[str, ...]
    """Run from the root, with no shell. `python` is the runner's interpreter."""
    needs: str | None = None
    """A command that fails where the row cannot run, and whose last line says why."""
    simulated: bool = False
    hardware: bool = False
    """On GitHub, the row needs a self-hosted runner that has its name as a label."""
    opt_in: bool = False


def _pytest(flags: str) -> str:
    # Rows run side by side, and would overwrite each other's cache.
    return f"python -m pytest -q -p no:cacheprovider {flags}"


def _check(flags: str) -> str:
    return f"python -m omnihal check --jobs 1 --device {flags}"


def _on_device(flags: str, selection: str = "") -> tuple[str, ...]:
    return _check(flags), _pytest(f"-m device --device {flags} {selection}".strip())


def _usable(platform: str) -> str:
    return f"python -m ci.needs platform {platform}"


_SERVER = "tests/omnihal/server"
_ON_CPU = "--device cpu -m 'not browser and not cluster'"

# The simulator and the interpreter are slow. What these leave out runs in the two opt-in "-all" rows.
_EVERY_GOLDEN = "-k 'not heavy or test_engine.py or a_golden or whole_clip or every_case'"
_SOME_GOLDENS = (
    "-k 'not heavy or test_engine.py or a_golden or (whole_clip and english_eos) or (every_case and base)'"
)
_ONE_MODEL = "-k 'not whole_clip and not random_checkpoints'"

# The longest come first, so that the last to finish is a short one.
ROWS = (
    Row("cpu", (_check("cpu"), _pytest(f"{_ON_CPU} --ignore {_SERVER}"))),
    Row("server", (_pytest(f"{_ON_CPU} {_SERVER}"),)),
    Row(
        "musa-simulated",
        _on_device("musa --simulate", _EVERY_GOLDEN),
        _usable("musa --simulate"),
        simulated=True,
    ),
    Row(
        "musa-simulated-2.1",
        _on_device("musa --simulate --simulate-options arch=2.1", _SOME_GOLDENS),
        _usable("musa --simulate"),
        simulated=True,
    ),
    Row("interpreter", (_pytest(f"-m device --device interpreter {_ONE_MODEL}"),), _usable("interpreter")),
    Row("sim", _on_device("sim", _SOME_GOLDENS), _usable("sim"), simulated=True),
    Row("cuda", _on_device("cuda"), _usable("cuda"), hardware=True),
    Row("musa", _on_device("musa"), _usable("musa"), hardware=True),
    Row("cluster", (_pytest("-m cluster"),)),
    Row("browser", (_pytest("-m browser"),), "python -m ci.needs program chromium"),
    Row("lint", ("ruff check", "ruff format --check", "mypy", "python -m ci.boundary")),
    Row("layers", ("lint-imports --no-cache",), "python -m ci.needs program lint-imports"),
    Row("workflow", ("actionlint",), "python -m ci.needs program actionlint"),
    Row(
        "musa-simulated-all",
        (_pytest("-m device --device musa --simulate"),),
        _usable("musa --simulate"),
        simulated=True,
        opt_in=True,
    ),
    Row("interpreter-all", (_pytest("-m device --device interpreter"),), _usable("interpreter"), opt_in=True),
    Row("oldest", ("python -m ci.oldest",), opt_in=True),
    Row("mojo", ("bash examples/mojo/run.sh",), opt_in=True),
    Row("reversions", ("python -m ci.reversions",), _usable("sim"), opt_in=True),
    Row("injection", ("python -m ci.injection --quick",), _usable("sim"), simulated=True, opt_in=True),
    Row("limits", ("python -m ci.limits",), opt_in=True),
    Row("soak", ("python -m ci.soak --minutes 10",), opt_in=True),
)
