"""Compares omnihal with a reference, and prints a report to send us."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ci import ROOT
from ci.compare.checkpoint import Order, compare_checkpoint
from ci.compare.device import examine_device
from ci.compare.report import Report, Status
from ci.compare.steps import StepFailed, Steps, tail
from ci.compare.word_errors import TRANSCRIBER


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ci.compare", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    model = commands.add_parser("model", help="a checkpoint, against its makers' code")
    model.add_argument("model", help="a folder or a Hugging Face id")
    device = commands.add_parser("device", help="a device, against the kit and the goldens")
    for command in (model, device):
        command.add_argument("--device", default="auto")
        command.add_argument("--simulate", action="store_true", help="run that platform over the simulator")
        command.add_argument("--timeout", type=int, default=3600, help="seconds for each step")
        command.add_argument("--reports", type=Path, default=ROOT / "reports", help="where the report goes")
    model.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="omnihal's")
    model.add_argument("--clip", nargs=2, metavar=("WAV", "WORDS"), help="the voice to clone")
    model.add_argument("--transcriber", default=TRANSCRIBER, help="the Whisper model that counts word errors")
    model.add_argument("--official-device", help="where the official code runs, if not on --device")
    model.add_argument("--official-python", help="an interpreter that has the official code's packages")
    model.add_argument("--official-source", type=Path, help="a copy of SenseNova's repository")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command, reports, timeout = options.pop("command"), options.pop("reports"), options.pop("timeout")
    if command == "model":
        order = Order(**options)
        report = Report(f"omnihal against the official code: {order.title}")
        steps = Steps(reports, f"compare-{order.title}", timeout)
    else:
        subject = options["device"] + "-simulated" * options["simulate"]
        report, steps = Report(f"omnihal on {subject}"), Steps(reports, f"device-{subject}", timeout)
    try:
        if command == "model":
            compare_checkpoint(order, steps, report)
        else:
            examine_device(options["device"], options["simulate"], steps, report)
    except StepFailed as failure:
        report.add(failure.step, Status.FAILED, failure.cause, tail(failure.output))
    except KeyboardInterrupt:
        report.add("the rest", Status.FAILED, "interrupted")
    text, path = report.markdown(), steps.folder / "report.md"
    path.write_text(text, encoding="utf-8")
    print(text)
    print(f"Please read {path}, and send it to us.", file=sys.stderr)
    return 0 if report.agrees else 1


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # A step has its own session, and would outlive us.
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
