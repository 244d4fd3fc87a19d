"""`make report`: what the matrix runs on a device, as far as it needs no download, in one report."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from ci.compare.probe import Device, variables_for
from ci.compare.report import Finding, Report, Status
from ci.compare.steps import StepFailed, Steps, tail

TESTS = {
    "speech goldens": ("tests/models/qwen3_tts/test_speech_goldens.py",),
    "voice design and cloning goldens": (
        "tests/models/qwen3_tts/test_voice_goldens.py",
        "tests/models/qwen3_tts/test_voice_encoder.py",
    ),
    "image goldens": ("tests/models/sensenova/test_image_goldens.py",),
    "text decoders against transformers": ("tests/models/text/test_text_decoders.py",),
    "two ranks": ("tests/runtime/distributed/test_ranks.py",),
}
_MAY_SKIP = ("two ranks",)
_FAILURES_SHOWN = 8


def examine_device(name: str, simulate: bool, steps: Steps, report: Report) -> None:
    device = Device.find(name, simulate, steps)
    report.simulated, report.facts["Device"] = device.simulated, device.description
    flags = ["--device", device.name, *["--simulate"] * simulate]
    variables = {**variables_for(name, simulate), "HF_HUB_OFFLINE": "1", "COLUMNS": "160", "NO_COLOR": "1"}

    def omnihal(*arguments: str) -> None:
        report.findings.append(_command(steps, arguments, flags, variables))

    omnihal("platforms")
    omnihal("check")
    for step, files in TESTS.items():
        report.findings.append(_tests(steps, step, [*files, *flags], variables))
    size = "tiny-speech" if device.on_host else "Qwen3-TTS-12Hz-0.6B-CustomVoice"
    omnihal("bench", size, "--steps", "20", "--batch", "1", "--batch", "8")


def _command(
    steps: Steps, arguments: Sequence[str], flags: Sequence[str], variables: Mapping[str, str]
) -> Finding:
    step = f"omnihal {arguments[0]}"
    try:
        output = steps.run(step, [sys.executable, "-m", "omnihal", *arguments, *flags], variables)
    except StepFailed as failure:
        return Finding(step, Status.FAILED, failure.cause, tail(failure.output, 200))
    return Finding(step, Status.PASSED, "see below", tail(output, 200))


def _tests(steps: Steps, step: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Finding:
    results = steps.work / f"{step}.xml"
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "--tb=short", "-m", "device"]
    try:
        steps.run(step, [*pytest, f"--junitxml={results}", *arguments], variables)
    except StepFailed as failure:
        if results.exists() and (finding := read_results(step, results)).output:
            return finding
        return Finding(step, Status.FAILED, failure.cause, tail(failure.output, 80))
    return read_results(step, results)


def read_results(step: str, junit: Path) -> Finding:
    """A skip is no pass: a step in which nothing ran fails, unless it needs what a machine may lack."""
    passed, skips, failures = 0, Counter[str](), []
    for case in ElementTree.parse(junit).iter("testcase"):
        if faults := [*case.iter("failure"), *case.iter("error")]:
            failures.append(f"{case.get('name')}\n{tail(faults[0].text or '', 20)}")
        elif (skip := case.find("skipped")) is not None:
            skips[skip.get("message", "")] += 1
        else:
            passed += 1
    counts = [f"{len(failures)} failed"] * bool(failures) + [f"{passed} passed"]
    detail = ", ".join([*counts, *(f"{count} skipped ({reason})" for reason, count in skips.items())])
    if failures:
        names = [failure.splitlines()[0] for failure in failures[_FAILURES_SHOWN:]]
        return Finding(step, Status.FAILED, detail, "\n\n".join([*failures[:_FAILURES_SHOWN], *names]))
    if passed:
        return Finding(step, Status.PASSED, detail)
    return Finding(step, Status.NOT_RUN if step in _MAY_SKIP else Status.FAILED, detail)
