"""`make compare`: runs a checkpoint in omnihal and in its makers' code, one after the other."""

import hashlib
import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import safe_open

from ci.compare import cases, verdicts
from ci.compare.cases import Case
from ci.compare.environments import (
    SENSENOVA,
    SENSENOVA_COMMIT,
    SENSENOVA_COPY,
    fetch_source,
    install_official,
)
from ci.compare.media import save_media
from ci.compare.probe import Device, variables_for
from ci.compare.report import Report, Status, commit_of
from ci.compare.side import OFFICIAL, OURS, Side
from ci.compare.steps import StepFailed, Steps, tail
from ci.compare.word_errors import report_word_errors

_FAMILIES = {"qwen3_tts": "speech", "neo_chat": "image"}


@dataclass(frozen=True)
class Order:
    """The command line."""

    model: str
    device: str
    simulate: bool
    dtype: str | None
    clip: Sequence[str] | None
    transcriber: str
    official_device: str | None
    official_python: str | None
    official_source: Path | None

    @property
    def title(self) -> str:
        """Without the folders above it, which are the user's business."""
        return Path(os.path.abspath(os.path.expanduser(self.model))).name


def compare_checkpoint(order: Order, steps: Steps, report: Report) -> None:
    device = official_device = Device.find(order.device, order.simulate, steps)
    report.simulated, report.facts["Device"] = device.simulated, device.description
    if order.official_device or device.simulated:
        official_device = Device.find(order.official_device or "cpu", False, steps)
    folder, config = _download(order.model)
    family, parameters = _FAMILIES.get(config.get("model_type", ""), "text"), _parameters(folder)
    digest = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()[:12]
    revision = f", revision {folder.name[:12]}" * (folder.parent.name == "snapshots")
    report.facts["Checkpoint"] = f"{parameters:,} parameters, config.json {digest}{revision}"
    requests = _cases(family, config, order, device.on_host or official_device.on_host)

    def side(name: str, on: Device, simulate: bool, dtype: str | None) -> Side:
        dtype = dtype or ("float32" if _fits_in_float32(parameters, on) else on.half)
        return Side(name, family, str(folder), on.name, simulate, dtype, str(steps.work), requests)

    ours, official = (
        side(OURS, device, order.simulate, order.dtype),
        side(OFFICIAL, official_device, False, None),
    )
    report.facts["omnihal"] = f"{ours.dtype} on {ours.device}"
    run_side(
        ours,
        [sys.executable, "-m", "ci.compare.ours"],
        variables_for(ours.device, ours.simulate),
        steps,
        report,
    )
    try:
        _run_official(official, order, steps, report)
    except StepFailed as failure:
        report.add(failure.step, Status.FAILED, failure.cause, tail(failure.output))
    judge_sides(ours, official, steps.folder, report)
    report_word_errors(order.transcriber, steps, report)


def _download(model: str) -> tuple[Path, Mapping[str, Any]]:
    """What omnihal would refuse is refused before the weights are fetched."""
    from omnihal import Error
    from omnihal.models.families import find_checkpoint, open_processor
    from omnihal.runtime.loading.weight_files import download_weights

    try:
        checkpoint = find_checkpoint(model, random_weights=False)
        open_processor(checkpoint, random_weights=False)
        download_weights(checkpoint)
        for folder in checkpoint.weight_folders:  # The official code reads these too.
            checkpoint.has(str(PurePosixPath(folder, "preprocessor_config.json")))
        return checkpoint.path("config.json").parent, checkpoint.json("config.json")
    except Error as error:
        raise StepFailed("reading the checkpoint", str(error)) from None


def _parameters(folder: Path) -> int:
    count = 0
    for path in [*folder.glob("[!.]*.safetensors"), *folder.glob("speech_tokenizer/[!.]*.safetensors")]:
        try:
            with safe_open(path, "np") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except Exception as error:  # The library raises its own type, as well as OSError.
            raise StepFailed("reading the checkpoint", f"{path.name} is unreadable: {error}") from None
    return count


def _fits_in_float32(parameters: int, device: Device) -> bool:
    """With room for the KV pool and the activations."""
    return 4 * parameters * 1.15 + 2**30 <= device.free


def _cases(family: str, config: Mapping[str, Any], order: Order, on_host: bool) -> list[Case]:
    if family == "speech":
        path, words = order.clip or cases.CLIP
        return cases.speech_cases(config, (os.path.abspath(os.path.expanduser(path)), words))
    if family == "image":
        side = round(config["vision_config"]["patch_size"] / config["downsample_ratio"])
        return cases.image_cases(side, on_host)
    return cases.text_cases()


def _run_official(side: Side, order: Order, steps: Steps, report: Report) -> None:
    variables, source = {"HF_HUB_OFFLINE": "1"}, ""
    if order.official_python:
        python = os.path.abspath(shutil.which(order.official_python) or order.official_python)
    else:
        python = str(install_official(side.family, steps))
    if side.family == "image":
        copy = order.official_source or fetch_source(SENSENOVA, SENSENOVA_COMMIT, SENSENOVA_COPY, steps)
        package = copy.expanduser().absolute() / "src"
        if not (package / "sensenova_u1").is_dir():
            raise StepFailed("finding SenseNova's code", "--official-source has no src/sensenova_u1")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
        source = f", SenseNova-U1 {commit_of(package.parent)}"
    run_side(side, [python, "-m", "ci.compare.official"], variables, steps, report)
    versions = side.versions_file.read_text() if side.versions_file.exists() else "it did not start"
    report.facts["Official code"] = f"{side.dtype} on {side.device}; {versions}{source}"


def run_side(
    side: Side, command: Sequence[str], variables: Mapping[str, str], steps: Steps, report: Report
) -> None:
    """After a crash in one case, a new process takes the rest."""
    while untried := side.untried:
        step = f"{side.name}, from {untried[0].name} on"
        try:
            steps.run(step, [*command, side.save()], variables)
        except StepFailed as failure:
            report.add(step, Status.FAILED, failure.cause, tail(failure.output))
        if side.untried == untried:
            return


def judge_sides(ours: Side, official: Side, folder: Path, report: Report) -> None:
    exact = ours.dtype == official.dtype == "float32"
    for case in ours.cases:
        results = {side.name: result for side in (ours, official) if (result := side.result(case))}
        files = [save_media(result, folder, f"{case.name}-{name}") for name, result in results.items()]
        for side in (ours, official):
            if side.name not in results:
                error = side.file(case, "error")
                output = tail(error.read_text(encoding="utf-8")) if error.exists() else ""
                cause = output.splitlines()[-1] if output else "no result"
                report.add(f"{case.name}: {side.name}", Status.FAILED, cause, output)
        if OURS in results and (fallbacks := str(results[OURS]["fallbacks"])):
            report.facts["Fallbacks"] = fallbacks
        if len(results) == 2 and case.judged:
            tolerance = verdicts.FLOAT32 if exact else verdicts.SIXTEEN_BITS
            report.findings += verdicts.judge(case.name, results[OURS], results[OFFICIAL], tolerance)
        elif len(results) == 2:
            report.add(case.name, Status.NOT_JUDGED, "compare " + " with ".join(map(str, files)))
