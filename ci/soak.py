"""Soaks `omnihal serve` in mixed traffic, and prints a table. Flags after `--` go to the server."""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from ci import ROOT
from omnihal.models.families import BUILT_IN_SIZES, built_in_size
from omnihal.platforms import open_platform
from tests.stress.soak import images, speech, text
from tests.stress.soak.growth import JUDGED_FROM_MINUTES, changes
from tests.stress.soak.judge import PATIENCE_SECONDS, Judge
from tests.stress.soak.server import Server
from tests.stress.soak.traffic import MAX_BATCH, MAX_QUEUED, Traffic
from tests.stress.soak.wire import Wire, probes


@dataclass(frozen=True)
class Subject:
    model: str
    kv_tokens: int
    """Enough for the largest request, and too few for a full batch."""


SUBJECTS = {
    "speech": Subject(str(ROOT / "tests/data/qwen3-tts/checkpoints/base"), 768),
    "text": Subject("tiny-text", 768),
    "images": Subject(str(ROOT / "tests/data/sensenova-u1/tiny-u1.5"), 2560),
}
COUNTS = {
    "compared": "Answers that match the one given alone",
    "new": "Answers to new inputs, checked for form",
    "slow": "Slow readers",
    "hang-up": "Hang-ups",
    "mistake": "Bad requests refused",
    "overload": "Refused in a burst (429)",
    "sleep": "Refused around a sleep (503)",
    "level 1": "Sleeps at level 1",
    "level 2": "Sleeps at level 2",
    "preemption": "Preemptions",
}
DRAFT_COUNTS = {"accepted": "Drafts accepted", "rejected": "Drafts rejected"}
_TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant: "


def _counted(kind: str, options: argparse.Namespace) -> dict[str, str]:
    restored = {"restored": "Tokens restored from the host"} if options.host_tier else {}
    return COUNTS | (DRAFT_COUNTS if options.draft and kind == "text" else {}) | restored


def _model_arguments(kind: str, model: str, folder: Path) -> list[str]:
    if not (name := built_in_size(model)):
        return [os.path.abspath(model) if os.path.isdir(model) else model]
    if kind != "text":
        return [name, "--random-weights"]
    # A built-in text model has no chat template.
    (folder / "config.json").write_text(json.dumps(BUILT_IN_SIZES[name]["config.json"]))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return [str(folder), "--random-weights"]


async def _drive(kind: str, server: Server, judge: Judge, options: argparse.Namespace) -> dict[str, str]:
    port, kinds = server.wait_ready(), text.REQUESTS if kind == "text" else images.REQUESTS
    if kind == "speech":
        async with aclosing(Wire(port)) as wire:
            kinds = await asyncio.wait_for(speech.requests(wire), PATIENCE_SECONDS)
    traffic = Traffic(server, port, kinds | {"probes": probes}, judge, options.seed)
    await traffic.run(60 * options.minutes)
    if not judge.faults:
        missed = [row for key, row in _counted(kind, options).items() if not judge.counts[key]]
        judge.faults += [f"the run had none of these, so make it longer: {row}" for row in missed]
    judge.faults += server.stop()
    found = changes(traffic.awake, traffic.asleep)
    if options.minutes >= JUDGED_FROM_MINUTES:
        if len(traffic.awake) < 60:
            judge.faults.append("the model was not awake for long enough to judge its growth")
        judge.faults += [f"{x.gauge}: grew from {x.before:.0f} to {x.after:.0f}" for x in found if x.grew]
    return {x.gauge: f"{x.before:,.0f} → {x.after:,.0f}" for x in found}


def soak(kind: str, model: str, options: argparse.Namespace, flags: Sequence[str]) -> dict[str, str]:
    """Prints the server's log and any faults, and returns a column of the table."""
    judge, gauges, pool = Judge(exact=options.dtype == "float32"), {}, SUBJECTS[kind].kv_tokens
    with tempfile.TemporaryDirectory() as folder:
        settings = (
            f"--device {options.device} --dtype {options.dtype} --kv-tokens {pool} --max-context {pool} "
            f"--max-batch {MAX_BATCH} --max-queued-requests {MAX_QUEUED} --prefill-chunk 128"
        )
        arguments = [*_model_arguments(kind, model, Path(folder)), *settings.split()]
        arguments += ["--voices-dir", f"{folder}/voices", *["--simulate"] * options.simulate, *flags]
        arguments += ["--draft", options.draft] if options.draft and kind == "text" else []
        arguments += ["--host-kv-tokens", str(4 * pool)] * options.host_tier
        server = Server(arguments, Path(folder, "log"), open_platform(options.device, options.simulate))
        try:
            gauges = asyncio.run(_drive(kind, server, judge, options))
        except Exception as error:
            judge.faults.append(repr(error))
        finally:
            server.kill()
        if "Traceback" in (log := server.log()):
            judge.faults.append("the server's log has a traceback")
    print(log[:20_000], *(f"FAULT, {kind}: {x}\n" for x in judge.faults), sep="", file=sys.stderr, flush=True)
    counts = {row: f"{judge.counts[key]:,}" for key, row in _counted(kind, options).items()}
    return {"": kind, "Model": Path(model).name, "Faults": str(len(judge.faults)), **counts, **gauges}


def table(columns: Sequence[dict[str, str]]) -> str:
    rows = dict.fromkeys(row for column in columns for row in column)
    head, *body = (f"| {' | '.join([row, *(each.get(row, '') for each in columns)])} |" for row in rows)
    return "\n".join([head, "| --- " * (len(columns) + 1) + "|", *body])


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.soak", description=__doc__)
    parser.add_argument("kinds", nargs="*", help="speech, text or images (default: each in turn)")
    parser.add_argument("--minutes", type=float, default=15, help="of traffic, for each kind (default: 15)")
    parser.add_argument("--model", nargs="+", help="one for each kind; a built-in size gets random weights")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--simulate", action="store_true", help="run that platform over the simulator")
    parser.add_argument("--dtype", default="float32", help="in 16 bits, only form and length are checked")
    parser.add_argument("--draft", help="for the text model: ngram, or a model such as tiny-text")
    parser.add_argument("--host-tier", action="store_true", help="of four times the KV pool")
    parser.add_argument("--seed", type=int, default=0)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:cut])
    kinds = options.kinds or list(SUBJECTS)
    if unknown := set(kinds) - set(SUBJECTS):
        parser.error(f"unknown kind {min(unknown)!r}; choose from: {', '.join(SUBJECTS)}")
    if len(models := options.model or [SUBJECTS[kind].model for kind in kinds]) != len(kinds):
        parser.error(f"--model needs one model for each of: {', '.join(kinds)}")
    columns = [soak(*pair, options, arguments[cut + 1 :]) for pair in zip(kinds, models, strict=True)]
    where = options.device + " (simulated)" * options.simulate
    print(f"{options.minutes:g} min of traffic each, on {where} in {options.dtype}, seed {options.seed}.")
    if options.dtype != "float32":
        print("Answers were checked for form and length only, since in 16 bits they depend on the batch.")
    if options.minutes < JUDGED_FROM_MINUTES:
        print(f"Growth is shown but not judged, since a run under {JUDGED_FROM_MINUTES} min is all warm-up.")
    print(f"\n{table(columns)}")
    return int(any(column["Faults"] != "0" for column in columns))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
