"""omnihal works when it is installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ("models", "platforms", "runtime")

# Runs the installed script, and then names the file behind each of omnihal's modules.
PROGRAM = """
import pathlib, runpy, sys
del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "omnihal"]
    pathlib.Path("imported").write_text("\\n".join(files))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, with its uncommitted changes, as a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy"]):
        run(*git, *arguments, cwd=copy)
    return copy


def wheel_from_sdist(repository, folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


def package_files(repository):
    tracked = run("git", "ls-files", "-z", "omnihal", *LAYERS, cwd=repository).rstrip("\0").split("\0")
    files = [name for name in tracked if not (repository / name).is_symlink()]
    return {name.removeprefix("omnihal/") for name in files}


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
@pytest.mark.slow
def test_an_installed_copy_is_complete_and_answers(source, repository, tmp_path):
    target, package = tmp_path / "target", tmp_path / "target" / "omnihal"
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *flags, "--target", target, source(repository, tmp_path))

    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "omnihal"}
    installed = {path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file()}
    assert installed == package_files(repository)

    arguments = ["generate", "tiny-text", "Hello", "--random-weights", "--max-tokens", "4", "--device", "cpu"]
    arguments += ["--seed", "0", "--ignore-eos"]
    environment = {**os.environ, "PYTHONPATH": str(target), "OMP_NUM_THREADS": "1"}
    answer = run(
        sys.executable, "-c", PROGRAM, target / "bin" / "omnihal", *arguments, cwd=tmp_path, env=environment
    )
    assert answer.strip()
    imported = [Path(line) for line in (tmp_path / "imported").read_text().splitlines()]
    assert [path for path in imported if not path.is_relative_to(package)] == []
    assert {package / layer / "__init__.py" for layer in LAYERS} <= set(imported)
