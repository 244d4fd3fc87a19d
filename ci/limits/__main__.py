"""Feeds each limit in docs/limits.md an input past it, under caps on memory and time. Needs Linux."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ci.limits.checkpoints import Checkpoints
from ci.limits.library import Images, Speech, Text
from ci.limits.servers import ChatServer, SpeechServer
from ci.limits.subject import MIB, Subject
from ci.limits.trial import MOST_BYTES, MOST_SECONDS, Result, Trial

SUBJECTS = (Checkpoints, Text, Images, Speech, ChatServer, SpeechServer)


def results_of(kind: type[Subject], only: str) -> Iterator[Result]:
    left = [i for i, case in enumerate(kind.cases) if only.lower() in f"{kind.title}: {case.input}".lower()]
    while left:
        with tempfile.TemporaryDirectory() as folder, closing(Trial(kind, Path(folder))) as trial:
            while left:
                yield (result := trial.run(left.pop(0)))
                if result.fault:
                    break


def row(result: Result, width: int) -> str:
    said = f"FAULT, {result.fault}. {result.refusal}" if result.fault else result.refusal
    said = said if len(said) <= width or result.fault else f"{said[: width - 3]}..."
    return f"| {result.case.input} | {said} | {result.seconds:.2f} | {result.growth / MIB:.0f} |"


def main(arguments: Sequence[str] | None = None, subjects: Sequence[type[Subject]] = SUBJECTS) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.limits", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="only the cases whose title or input has this text"
    )
    parser.add_argument("--width", type=int, default=100, help="characters of each refusal to show")
    options = parser.parse_args(arguments)
    results: dict[str, list[Result]] = {}
    for kind in subjects:
        for result in results_of(kind, options.only):
            if kind.title not in results:
                print(f"\n| {kind.title} | Refusal | CPU s | MiB more |\n| --- | --- | --- | --- |")
            results.setdefault(kind.title, []).append(result)
            print(row(result, options.width), flush=True)
    if not results:
        parser.error(f"no case has {options.only!r}")
    print("\n| Inputs to | Refused | In under 0.5 s and 128 MiB | Most CPU s | Most MiB more |")
    print("| --- | --- | --- | --- | --- |")
    for title, own in results.items():
        refused = [each for each in own if not each.fault]
        cheap = sum(each.seconds < 0.5 and each.growth < 128 * MIB for each in refused)
        seconds, growth = max(each.seconds for each in own), max(each.growth for each in own)
        print(f"| {title} | {len(refused)} of {len(own)} | {cheap} | {seconds:.1f} | {growth / MIB:.0f} |")
    faults = sum(bool(each.fault) for own in results.values() for each in own)
    print(f"\n{faults} faults, with caps of {MOST_SECONDS} s and {MOST_BYTES // MIB} MiB on each input.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
