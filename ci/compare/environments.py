"""Installs the official code, over a borrowed torch where the interpreter has one."""

import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ci import ROOT
from ci.compare.steps import Steps

SENSENOVA = "https://github.com/OpenSenseNova/SenseNova-U1"
SENSENOVA_COMMIT = "b4d3484d738741fdf570c3b2e7ff57c890304371"
SENSENOVA_COPY = ROOT / ".venv-official-image" / "SenseNova-U1"

_PACKAGES = {
    "speech": ["transformers==4.57.3", "librosa", "soundfile", "einops", "psutil"],
    "image": ["transformers==4.57.1", "sentencepiece", "psutil"],
    "text": ["transformers>=4.57"],
}
_ASK_FOR_TORCH = {"speech": ["qwen-tts==0.1.1", "accelerate==1.12.0"], "image": ["accelerate==1.10.1"]}
"""pip installs these without their requirements."""


def install_official(family: str, steps: Steps) -> Path:
    """Returns the environment's interpreter."""
    folder, bare = ROOT / f".venv-official-{family}", _ASK_FOR_TORCH.get(family, [])
    if family == "image" and not find_spec("torchvision"):
        _, minor, patch = metadata.version("torch").split(".")[:3]
        bare = [*bare, f"torchvision==0.{int(minor) + 15}.{patch[0]}"]
    step, install = "installing the official code's packages", (folder / "bin" / "pip", "install", "--quiet")
    steps.run(step, ["sh", "ci/venv.sh", sys.executable, folder])
    steps.run(step, [*install, *_PACKAGES[family], f"numpy=={metadata.version('numpy')}"])
    if bare:
        steps.run(step, [*install, "--no-deps", *bare])
    return folder / "bin" / "python"


def fetch_source(repository: str, commit: str, folder: Path, steps: Steps) -> Path:
    """Only the package: the repository has half a gigabyte of pictures."""

    def git(*arguments: str) -> None:
        steps.run("fetching SenseNova's code", ["git", "-C", folder, *arguments])

    folder.mkdir(parents=True, exist_ok=True)
    git("init", "--quiet")
    git("config", "remote.origin.url", repository)
    git("sparse-checkout", "set", "src/sensenova_u1")
    if (folder / ".git" / "HEAD").read_text().strip() != commit:
        git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit)
        git("checkout", "--quiet", commit)
    return folder
