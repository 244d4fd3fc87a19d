"""Installs over a borrowed torch: `python -m ci.compare.environments tests|speech|image|text|sensenova`."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ci import ROOT
from ci.environment import Environment, install_project, provide_torch

SENSENOVA = "https://github.com/OpenSenseNova/SenseNova-U1"
SENSENOVA_COMMIT = "b4d3484d738741fdf570c3b2e7ff57c890304371"


@dataclass(frozen=True)
class _Packages:
    whole: tuple[str, ...]
    bare: tuple[str, ...] = ()
    """These ask for torch, so pip gets them without their requirements."""


_OFFICIAL = {
    "speech": _Packages(
        ("transformers==4.57.3", "librosa", "soundfile", "einops", "psutil"),
        ("qwen-tts==0.1.1", "accelerate==1.12.0"),
    ),
    "image": _Packages(("transformers==4.57.1", "sentencepiece", "psutil"), ("accelerate==1.10.1",)),
    "text": _Packages(("transformers>=4.57",)),
}


def official_environment(family: str) -> Environment:
    return Environment(ROOT / f".venv-official-{family}")


def sensenova_copy() -> Path:
    return official_environment("image").folder / "SenseNova-U1"


def _install_official(family: str) -> None:
    environment, packages = official_environment(family), _OFFICIAL[family]
    ready = environment.folder / "ready"
    if ready.exists() and ready.read_text() == repr(packages):
        return
    environment.create()
    provide_torch(environment)
    environment.install(*packages.whole, f"numpy=={environment.version('numpy')}")
    if packages.bare:
        environment.install("--no-deps", *packages.bare)
    if family == "image" and not environment.has("torchvision"):
        _, minor, patch = environment.version("torch").split(".")[:3]
        environment.install("--no-deps", f"torchvision==0.{int(minor) + 15}.{patch[0]}")
    ready.write_text(repr(packages))


def fetch_source(repository: str, commit: str, folder: Path) -> None:
    """Only the package: the repository has half a gigabyte of pictures."""

    def git(*arguments: str) -> None:
        subprocess.run(["git", "-C", str(folder), *arguments], check=True)

    folder.mkdir(parents=True, exist_ok=True)
    git("init", "--quiet")
    git("config", "remote.origin.url", repository)
    git("sparse-checkout", "set", "src/sensenova_u1")
    if (folder / ".git" / "HEAD").read_text().strip() != commit:
        git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit)
        git("checkout", "--quiet", commit)


def main(purpose: str) -> None:
    try:
        if purpose == "tests":  # Not those of `make test`, which would add a Triton to a machine with none.
            install_project(Environment(ROOT / ".venv"), ("test", "serve"))
        elif purpose == "sensenova":
            fetch_source(SENSENOVA, SENSENOVA_COMMIT, sensenova_copy())
        else:
            _install_official(purpose)
    except subprocess.CalledProcessError as error:
        sys.exit(f"set-up failed at: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main(sys.argv[1])
