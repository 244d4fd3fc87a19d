"""`omnihal bench --url`: its flags and its table."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

if TYPE_CHECKING:
    from omnihal.bench.figures import Row
    from omnihal.bench.load import Load, Report

_REQUESTS = 100
_CAUSES_SHOWN = 5
_DEEPEST_JSON = 64


@dataclass(frozen=True)
class TrafficFlags:
    url: Annotated[str | None, Option(help="Load this OpenAI-compatible server, with the next flags.")] = None
    rate: Annotated[list[float] | None, Option(help="Requests a second (1). Repeatable.")] = None
    requests: Annotated[int | None, Option(min=1, max=10**6, help=f"At each rate ({_REQUESTS}).")] = None
    duration: Annotated[float | None, Option(help="Seconds of arrivals at each rate.")] = None
    route: Annotated[str | None, Option(help="speech or chat (the first that the server answers).")] = None
    voice: Annotated[str | None, Option(help="The voice (the first that the server lists).")] = None
    extra: Annotated[str, Option(help="A JSON object of fields for each body; null removes one.")] = "{}"
    api_key: Annotated[str | None, Option(help="The server's key.")] = None
    timeout: Annotated[float, Option(help="Seconds for one whole request.")] = 120.0
    seed: Annotated[int, Option(help="Of the arrival times and the texts.")] = 0

    def load(self, model: str | None) -> "Load":
        from omnihal.bench.load import Load

        rates = tuple(self.rate or [1.0])
        numbers = [("--rate", rate) for rate in rates]
        for flag, value in [*numbers, ("--duration", self.duration), ("--timeout", self.timeout)]:
            if value is not None and not 0.001 <= value <= 10**6:
                raise BadParameter(f"{value:g} is not from 0.001 to 1,000,000", param_hint=flag)
        if self.route not in (None, "speech", "chat"):
            raise BadParameter("choose speech or chat", param_hint="--route")
        if self.route == "chat" and self.voice:
            raise BadParameter("chat has no voice", param_hint="--voice")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise BadParameter("a key is printable ASCII", param_hint="--api-key")
        return Load(
            url=self.url or "",
            model=model,
            route=self.route,
            rates=rates,
            requests=self.requests or (None if self.duration else _REQUESTS),
            duration=self.duration,
            voice=self.voice,
            extra=_json_object(self.extra),
            api_key=self.api_key and self.api_key.strip(),
            timeout=self.timeout,
            seed=self.seed,
        )


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # As it will be sent.
        too_deep = _depth(value) > _DEEPEST_JSON
    except ValueError:
        value, too_deep = None, False
    except RecursionError:
        too_deep = True
    if too_deep:
        raise BadParameter(f"it nests more than {_DEEPEST_JSON} levels", param_hint="--extra")
    if not isinstance(value, dict):
        raise BadParameter("give a JSON object, such as '{\"max_frames\": 60}'", param_hint="--extra")
    return value


def _depth(value: object) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


def print_report(report: "Report") -> None:
    voice = f", voice {report.voice}" if report.voice else ""
    print(f"{report.model} at {report.url}: {report.route}{voice}")
    print(f"p50, p95 and p99 are ms to first {'audio' if report.route == 'speech' else 'token'}")
    rows = [_cells(row) for row in report.rows]
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    for cells in [{name: name for name in widths}, *rows]:
        print("  ".join(cells[name].rjust(width) for name, width in widths.items()))
    for row in report.rows:
        for note in _notes(row):
            print(f"at rate {row.rate:g}: {note}")


def _cells(row: "Row") -> dict[str, str]:
    cells = {
        "rate": f"{row.rate:g}",
        "sent": str(row.sent),
        "refused": str(sum(row.refusals.values())),
        "failed": str(sum(row.failures.values())),
    }
    for name in ("p50", "p95", "p99"):
        cells[name] = f"{getattr(row.first_output_ms, name):.1f}" if row.first_output_ms else "-"
    cells["requests/s"] = f"{row.requests_per_second:.2f}"
    if row.underruns is None:
        return cells | {"tokens/s": f"{row.tokens_per_second:.1f}"}
    return cells | {"audio s/s": f"{row.audio_seconds_per_second:.2f}", "underruns": str(row.underruns.count)}


def _notes(row: "Row") -> list[str]:
    notes = []
    if row.underruns and row.underruns.count:
        notes.append(f"{row.underruns.requests} ran dry, for {row.underruns.seconds:.2f} s in all")
    for verb, causes in (("refused", row.refusals), ("failed", row.failures)):
        notes += [f"{count} {verb}: {cause}" for cause, count in list(causes.items())[:_CAUSES_SHOWN]]
        if rest := list(causes.values())[_CAUSES_SHOWN:]:
            notes.append(f"{sum(rest)} {verb} for other causes, which --json lists")
    if row.generator_fell_behind:
        notes.append(
            f"the generator itself fell behind, by up to {row.generator_lag_ms:.0f} ms, and the figures "
            "include that; give it a core of its own"
        )
    return notes
