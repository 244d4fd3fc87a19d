"""`omnihal bench`."""

import json
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated

import typer

from omnihal.cli.bench_server import TrafficFlags, print_report
from omnihal.cli.flags import JsonFlag, LoadFlags
from omnihal.cli.progress import progress

if TYPE_CHECKING:
    from omnihal.bench.benchmark import Result

_MODEL_HELP = (
    "A folder or a Hugging Face id. These have their sizes built in, and get random weights unless you "
    "pass --no-random-weights: Qwen3-TTS-12Hz-1.7B-CustomVoice and its four siblings, Qwen3-0.6B, Qwen3-8B, "
    "tiny-speech, tiny-cloning, tiny-text. With --url, the served name (the first listed)."
)
_STEPS, _REPEATS = 60, 3


def bench(
    traffic: TrafficFlags,
    load: LoadFlags,
    model: Annotated[str | None, typer.Argument(help=_MODEL_HELP)] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Requests at once. Repeatable.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Tokens or frames to time in each request.")] = _STEPS,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="128 for text, 30 for speech.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs that each median is taken from.")] = _REPEATS,
    as_json: JsonFlag = False,
) -> None:
    """Measure latency and throughput: of the engine against the hardware's floor, or of a server."""
    if traffic.url is not None:
        own = {
            "batch": batch,
            "steps": steps != _STEPS,
            "prompt_tokens": prompt_tokens,
            "repeats": repeats != _REPEATS,
        }
        _refuse([*_changed(load), *filter(own.get, own)], "does not apply with --url")
        _bench_server(traffic, model, as_json)
        return
    _refuse(_changed(traffic), "needs --url")
    if model is None:
        raise typer.BadParameter("name a model, or a server with --url", param_hint="MODEL")

    from omnihal.bench.benchmark import Workload, run_benchmark

    with progress() as show:
        workload = Workload(tuple(batch or [1]), steps, prompt_tokens, repeats)
        result = run_benchmark(model, load.settings(), workload, show)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print(result)


def _changed(flags: LoadFlags | TrafficFlags) -> list[str]:
    return [field.name for field in fields(flags) if getattr(flags, field.name) not in (field.default, [])]


def _refuse(names: list[str], reason: str) -> None:
    if names:
        raise typer.BadParameter(f"it {reason}", param_hint="--" + names[0].replace("_", "-"))


def _bench_server(traffic: TrafficFlags, model: str | None, as_json: bool) -> None:
    from omnihal.bench.load import run_load

    with progress() as show:
        report = run_load(traffic.load(model), show)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_report(report)


def _print(result: "Result") -> None:
    where = result.hardware + ", simulated: these times say nothing about the hardware" * result.simulated
    print(f"{result.model}, {result.weights} {result.dtype} weights, on {result.device} ({where})")
    print(f"floor: {result.floor_ms:.2f} ms a step, reading the weights at {result.bandwidth_gb_s:.0f} GB/s")
    print(f"first {'audio' if result.unit == 'frame' else 'token'}: {result.first_output_ms:.1f} ms")
    for row in result.batches:
        line = (
            f"batch {row.batch}: {row.step_ms:.2f} ms a step (floor: {row.share_of_floor:.0%} of that), "
            f"{row.per_second:.0f} {result.unit}s/s"
        )
        if row.times_real_time:
            line += f" without the codec; {row.times_real_time:.1f} times real time with it"
        print(line)
    stats = result.stats
    print(f"graph replays: {stats.graph_replays}; eager decode steps: {stats.eager_decode_steps}")
