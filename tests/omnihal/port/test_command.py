"""`omnihal port`: what it writes, and what it refuses."""

import ast
import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from omnihal.cli import run


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return Path()


def contents(folder):
    return {path.as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def refusal(capsys, name):
    assert run(["port", "--", name]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    (line,) = output.err.splitlines()
    return line


@pytest.mark.parametrize(("name", "platform"), [("acme", "AcmePlatform"), ("my_npu", "MyNpuPlatform")])
def test_the_plugin_is_small_and_complete(here, name, platform):
    assert run(["port", name]) == 0
    files = contents(here)
    folder = f"omnihal-{name}"
    assert {f"{folder}/tests/test_{name}.py", f"{folder}/.github/workflows/ci.yml"} <= set(files)
    assert f'{name} = "omnihal_{name}:PLUGIN"' in files[f"{folder}/pyproject.toml"]
    assert f"class {platform}(" in files[f"{folder}/omnihal_{name}/__init__.py"]
    assert not re.search(r"@\w+@", "".join(files.values()))
    code = "\n".join(text for path, text in files.items() if path.endswith(".py"))
    assert ast.parse(code, feature_version=(3, 10)).body
    assert len(code.splitlines()) <= 150


@pytest.mark.parametrize("name", ["rocm", "hpu"])
def test_a_plugin_for_one_of_torchs_own_devices_runs_its_kernel(children, monkeypatch, name):
    monkeypatch.chdir(children.folder)
    assert run(["port", name]) == 0
    Path(f"omnihal-{name}/omnihal_{name}").rename(f"omnihal_{name}")
    children.entry_point("omnihal.platforms", name, f"omnihal_{name}:PLUGIN")
    script = f"""
    from omnihal.platforms.fallbacks import Fallbacks
    from omnihal.platforms.ops import OPS
    from omnihal.platforms.ops.selection import Selector

    print("torch_{name}" in registry.probe("{name}").reason)
    platform, op = open_platform("{name}", simulate=True), OPS["rms_norm"]
    with platform.execution_mode():
        choice = Selector(platform, Fallbacks(strict=True)).choose(op, op.examples[0])
    print(platform.info.name, platform.info.graphs, choice.provider)
    """
    assert children.run(script) == ["False", f"{name} True {name}"]


def test_the_workflow_runs_the_device_tests_in_simulation_and_on_a_runner_that_no_fork_reaches(here):
    run(["port", "acme"])
    workflow = yaml.safe_load((here / "omnihal-acme/.github/workflows/ci.yml").read_text())
    simulated, hardware = workflow["jobs"].values()
    for job, name in ((simulated, "acme-simulated"), (hardware, "acme")):
        assert any(step.get("run", "").endswith(f"PLUGIN=../plugin ROWS={name}") for step in job["steps"])
    assert "self-hosted" in hardware["runs-on"] and "!= 'pull_request'" in hardware["if"]


def test_nothing_asks_pip_for_a_package_called_omnihal(here):
    run(["port", "acme"])
    files = contents(here)
    assert "\ndependencies = []\n" in files["omnihal-acme/pyproject.toml"]
    installs = re.findall(r"pip install (.*)", "\n".join(files.values()))
    targets = [word.strip('"') for line in installs for word in line.split() if not word.startswith("-")]
    assert targets
    assert all(target.startswith(".") for target in targets)


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["", "../acme", "a/b", "/acme", ".", "Acme", "a-b", "a b", "acme\n", "npu2", "é"], "lower-case"),
        (["_acme", "acme_", "-acme", "acme:0", "a" * 300], "lower-case"),
        (["auto", "generic", "cpu", "cuda", "musa", "sim", "interpreter"], "built in"),
        (["meta", "privateuseone"], "other than an accelerator"),
        (["nn", "tensor", "to", "train"], "torch uses that name"),
        (["class"], "keyword"),
    ],
)
def test_a_bad_name_is_one_line_and_writes_nothing(here, capsys, names, reason):
    for name in names:
        assert reason in refusal(capsys, name)
    assert [path.name for path in here.resolve().parent.rglob("*")] == ["here"]


@pytest.mark.slow
def test_the_name_of_a_loaded_vendor_backend_is_accepted(here):
    script = (
        "import sys, torch, types; from omnihal.cli import run;"
        "torch.utils.rename_privateuse1_backend('npu'); torch.npu = types.ModuleType('npu');"
        "sys.exit(run(['port', 'npu']))"
    )
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
    assert (here / "omnihal-npu/pyproject.toml").is_file()


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_whatever_has_the_name_is_left_alone(here, capsys, make):
    make(here / "omnihal-acme")
    assert "omnihal-acme already exists" in refusal(capsys, "acme")
    assert os.listdir() == ["omnihal-acme"]
    assert not any(contents(here).values())


def test_a_second_run_keeps_the_edits_to_the_first(here, capsys):
    run(["port", "acme"])
    capsys.readouterr()
    (here / "omnihal-acme/pyproject.toml").write_text("edited")
    before = contents(here)
    assert "already exists" in refusal(capsys, "acme")
    assert contents(here) == before


def test_a_full_disk_leaves_no_half_written_folder(here, capsys, monkeypatch):
    write_text = Path.write_text

    def fail_late(path, text, **options):
        if path.name == "kernels.py":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_text(path, text, **options)

    monkeypatch.setattr(Path, "write_text", fail_late)
    assert "cannot write omnihal-acme: No space left" in refusal(capsys, "acme")
    assert os.listdir() == []
