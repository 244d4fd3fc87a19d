"""The jobs of CI. The local runner and the GitHub workflow both read them from here."""

from dataclasses import dataclass
from enum import Enum
from importlib import metadata


class Tier(Enum):
    QUICK = "make test"
    REST = "make test-all"
    """`make test-all` runs the quick jobs too."""
    OPT_IN = "opt-in"


@dataclass(frozen=True)
class Job:
    name: str
    commands: tuple[str, ...]
    """Run from the root, with no shell. `python` is the runner's interpreter."""
    needs: str | None = None
    """A command that fails where the job cannot run, and whose last line says why."""
    tier: Tier = Tier.REST
    simulated: bool = False
    hardware: bool = False
    """On GitHub, the job needs a self-hosted runner that has its name as a label."""
    runner: str = "ubuntu-latest"
    """GitHub's hosted runner for any other job."""
    never_run: bool = False
    """Nobody has seen it pass. On GitHub its name says so, and its failure does not fail the workflow."""


def _pytest(flags: str) -> str:
    # Jobs run side by side, and would overwrite each other's cache.
    return f"python -m pytest -q -p no:cacheprovider {flags}"


def _check(flags: str) -> str:
    return f"python -m omnihal check --jobs 1 --device {flags}"


def _on_device(flags: str, selection: str = "") -> tuple[str, ...]:
    return _check(flags), _pytest(f"-m device --device {flags} {selection}".strip())


def _usable(platform: str) -> str:
    return f"python -m ci.needs platform {platform}"


def _installed(program: str) -> str:
    return f"python -m ci.needs program {program}"


_API, _SERVER = "tests/omnihal", "tests/omnihal/server"
_NO_JOB_OF_THEIR_OWN = " and ".join(
    f"not {marker}" for marker in ("browser", "cluster", "limits", "large_download", "frameworks", "ranks")
)
_QUICK = f"-m 'not slow and {_NO_JOB_OF_THEIR_OWN}'"
_MUSA = "musa --simulate"
_STAND_INS = "tests/platforms/sim/test_stand_ins.py"

# The simulator and the interpreter are slow. What these leave out runs in the two opt-in "-all" jobs.
_EVERY_GOLDEN = "-k 'not heavy or test_engine.py or a_golden or whole_clip or every_case or real_speech'"
_SOME_GOLDENS = (
    "-k 'not heavy or test_engine.py or a_golden or (whole_clip and english_eos) or (every_case and base)'"
)
_ONE_GOLDEN_OF_EACH_FAMILY = " ".join(
    [
        "tests/models/text/test_text_decoders.py::test_random_checkpoints_match_alone_and_batched[qwen3]",
        "tests/models/qwen3_tts/test_speech_goldens.py::test_a_whole_clip_matches_the_golden[cv_english_eos]",
        "tests/models/sensenova/test_image_goldens.py::test_a_golden[t2i_cfg]",
    ]
)
_ONE_MODEL = "-k 'not whole_clip and not random_checkpoints and not test_architectures.py'"

_UNPROVEN = ("rocm", "xpu", "mps", "npu")


def _on_hardware(platform: str) -> Job:
    return Job(platform, _on_device(platform), _usable(platform), hardware=True)


def _simulated(platform: str, selection: str) -> Job:
    flags = f"{platform} --simulate"
    return Job(f"{platform}-simulated", _on_device(flags, selection), _usable(flags), simulated=True)


def _on_system(name: str, system: str, runner: str, device: str) -> Job:
    commands, needs = _on_device(device, _ONE_GOLDEN_OF_EACH_FAMILY), f"python -m ci.needs system {system}"
    return Job(name, commands, needs, runner=runner, never_run=True)


def _with_plugins(*jobs: Job) -> tuple[Job, ...]:
    """Adds the jobs of each installed plugin. They replace those of a built-in platform that it extends."""
    by_name = {job.name: job for job in jobs}
    for name in sorted(entry.name.lower() for entry in metadata.entry_points(group="omnihal.platforms")):
        for job in (_simulated(name, _SOME_GOLDENS), _on_hardware(name)):
            if name in _UNPROVEN or job.name not in by_name:
                by_name[job.name] = job
    return tuple(by_name.values())


# In each tier the longest come first, so that the last to finish is a short one.
JOBS = _with_plugins(
    Job("cpu", (_pytest(f"{_QUICK} --ignore {_API}"),), tier=Tier.QUICK),
    Job("api", (_pytest(f"{_QUICK} {_API} --ignore {_SERVER}"),), tier=Tier.QUICK),
    Job("server", (_pytest(f"{_QUICK} {_SERVER}"),), tier=Tier.QUICK),
    Job("lint", ("ruff check", "ruff format --check", "mypy", "python -m ci.boundary"), tier=Tier.QUICK),
    Job("layers", ("lint-imports --no-cache",), _installed("lint-imports"), Tier.QUICK),
    Job("cpu-slow", (_check("cpu"), _pytest(f"-m 'slow and {_NO_JOB_OF_THEIR_OWN}'"))),
    _simulated("musa", _EVERY_GOLDEN),
    Job(
        "musa-simulated-2.1",
        _on_device(f"{_MUSA} --simulate-options arch=2.1", _SOME_GOLDENS),
        _usable(_MUSA),
        simulated=True,
    ),
    Job("interpreter", (_pytest(f"-m device --device interpreter {_ONE_MODEL}"),), _usable("interpreter")),
    Job(
        "compile",
        tuple(f"python -m omnihal check --jobs 1 --compile-for {card}" for card in ("sm_120", "gfx942")),
        _usable("interpreter"),
    ),
    Job("sim", _on_device("sim", _SOME_GOLDENS), _usable("sim"), simulated=True),
    *map(_on_hardware, ("cuda", "musa", *_UNPROVEN, "generic")),
    Job("cluster", (_pytest("-m cluster"),)),
    Job("browser", (_pytest("-m browser"),), _installed("chromium")),
    *(_simulated(name, f"{_STAND_INS} {_ONE_GOLDEN_OF_EACH_FAMILY}") for name in _UNPROVEN),
    _on_system("macos-cpu", "darwin", "macos-latest", "cpu"),
    _on_system("macos-mps", "darwin", "macos-latest", "mps"),
    _on_system("windows-cpu", "win32", "windows-latest", "cpu"),
    Job("workflow", ("actionlint",), _installed("actionlint")),
    Job(
        "musa-simulated-all",
        (_pytest(f"-m device --device {_MUSA}"),),
        _usable(_MUSA),
        Tier.OPT_IN,
        simulated=True,
    ),
    Job("interpreter-all", (_pytest("-m device --device interpreter"),), _usable("interpreter"), Tier.OPT_IN),
    Job(
        "npu-source",
        (
            "python -m pip download --quiet --no-deps --dest reports/vendors torch_npu==2.13.0",
            _pytest(f"--device npu --simulate {_STAND_INS}"),
        ),
        _usable("npu --simulate"),
        Tier.OPT_IN,
        simulated=True,
    ),
    Job(
        "other-systems",
        tuple(f"mypy --platform {each} -p omnihal" for each in ("win32", "darwin")),
        tier=Tier.OPT_IN,
    ),
    Job("oldest", ("bash ci/oldest.sh",), tier=Tier.OPT_IN),
    Job("frameworks", ("bash ci/frameworks.sh",), tier=Tier.OPT_IN),
    Job("oracles", ("bash ci/oracles.sh",), tier=Tier.OPT_IN),
    Job("ranks", (_pytest("-m ranks"), _pytest(f"-m 'ranks and device' --device {_MUSA}")), tier=Tier.OPT_IN),
    Job("draft-model", (_pytest("-m large_download"),), tier=Tier.OPT_IN),
    Job("mojo", ("bash examples/mojo/run.sh",), tier=Tier.OPT_IN),
    Job("injection", ("python -m ci.injection --quick",), _usable("sim"), Tier.OPT_IN, simulated=True),
    Job("limits", ("python -m ci.limits",), tier=Tier.OPT_IN),
    Job("soak", ("python -m ci.soak --minutes 10",), tier=Tier.OPT_IN),
)
