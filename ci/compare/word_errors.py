"""How much of each side's speech a transcriber gets wrong, which tells whether it is intelligible."""

import re
import sys
from collections.abc import Sequence

from ci.compare.cases import PASSAGE
from ci.compare.report import Report, Status
from ci.compare.side import OFFICIAL, OURS
from ci.compare.steps import StepFailed, Steps, tail

TRANSCRIBER = "openai/whisper-small"


def word_errors(said: str, heard: str) -> tuple[int, int]:
    """The fewest words to replace, add or drop, and how many were said. Case and punctuation do not count."""
    spoken, written = (re.findall(r"\w+", text.casefold()) for text in (said, heard))
    return _distance(spoken, written), len(spoken)


def _distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        above, row = row, [count]
        for at, other in enumerate(second):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def report_word_errors(transcriber: str, steps: Steps, report: Report) -> None:
    """It runs on the CPU, so that a fault of the device is not blamed on the speech."""
    for side in (OURS, OFFICIAL):
        name, audio = f"word error rate: {side}", steps.folder / f"sample-{side}.wav"
        if not audio.exists():
            continue
        text = steps.work / f"sample-{side}.txt"
        command = [sys.executable, "-m", "omnihal", "transcribe", transcriber, str(audio), "-o", str(text)]
        try:
            steps.run(f"transcribing {audio.name}", [*command, "--language", "en", "--device", "cpu"])
        except StepFailed as failure:
            report.add(
                name, Status.NOT_RUN, f"{failure.cause}; --transcriber names another", tail(failure.output)
            )
            return
        heard = text.read_text(encoding="utf-8").strip()
        wrong, words = word_errors(PASSAGE, heard)
        detail = f"{wrong / words:.1%}, or {wrong} in {words} words. {transcriber} heard `{heard[:500]!r}`"
        report.add(name, Status.NOT_JUDGED, detail)
