"""The Markdown of docs/performance.md's figures, from a run's results. What was not measured is a dash."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

NARI_P95_MS = {1: 27, 10: 34, 12: 62, 20: 77}
"""As Nari Qwen3-TTS publishes them for an H100, by requests a second."""
TARGET_P95_MS = {10: 20, 40: 40}

_FASTER, _LOOP = "faster-qwen3-tts", "compiled transformers"
_OFFICIAL = "official code, in another run"
# The work, our figure, the peer's name, its figure, and the target in ms. A figure is `part/name`.
_ROWS: Sequence[tuple[str, str, str, str | float | None, float | None]] = (
    ("Qwen3-TTS 1.7B, a frame", "speech-1.7B/frame", _FASTER, "peer-speech-1.7B/frame", 2.9),
    ("Qwen3-TTS 0.6B, a frame", "speech-0.6B/frame", _FASTER, "peer-speech-0.6B/frame", 2.2),
    ("Qwen3-TTS 1.7B, first audio", "speech-1.7B/first_audio", _FASTER, "peer-speech-1.7B/first_audio", 10),
    ("Qwen3-TTS 0.6B, first audio", "speech-0.6B/first_audio", _FASTER, "peer-speech-0.6B/first_audio", None),
    ("Qwen3-0.6B, a step at batch 1", "text-0.6B/step_1", _LOOP, "peer-text-0.6B-1/step", 0.8),
    ("Qwen3-0.6B, a step at batch 32", "text-0.6B/step_32", _LOOP, "peer-text-0.6B-32/step", 1.6),
    ("Qwen3-8B, a step at batch 1", "text-8B/step_1", _LOOP, "peer-text-8B-1/step", 5.5),
    ("Qwen3-8B, a step at batch 32", "text-8B/step_32", _LOOP, "peer-text-8B-32/step", 7),
    ("SenseNova 1024x1024, 8 steps", "image/picture", _OFFICIAL, 1240, 300),
    ("SenseNova 1024x1024, 50 guided steps", "image/guided", _OFFICIAL, 13_800, 3300),
    ("SenseNova, a token of thought", "image/think", _OFFICIAL, 108, 6.3),
    ("Qwen3-TTS 1.7B, ready to serve", "server/ready", "", None, 20_000),
)
# What grows, the usual figure, the large one, and the measure of their work.
_GROWTH = (
    ("Qwen3-0.6B prompt, 128 to 1,280 tokens", "scaling/prefill", "scaling/long_prefill", "operations"),
    ("Its context at batch 1, 128 to 1,280", "scaling/step_1", "scaling/long_step_1", "bytes"),
    ("Its context at batch 32, 128 to 1,280", "scaling/step_32", "scaling/long_step_32", "bytes"),
    ("Its batch, 32 to 320", "scaling/step_32", "scaling/step_320", "outputs"),
    (
        "Qwen3-TTS 1.7B text, 30 to 300 tokens",
        "speech-1.7B/utterance",
        "speech-1.7B/long_utterance",
        "outputs",
    ),
    (
        "Qwen3-TTS 0.6B text, 30 to 300 tokens",
        "speech-0.6B/utterance",
        "speech-0.6B/long_utterance",
        "outputs",
    ),
    ("SenseNova, 1024x1024 to 2048x2048", "image/picture", "image/large", "operations"),
)
_PICTURES = {
    "picture": "1024x1024, 8 steps",
    "guided": "1024x1024, 50 guided steps",
    "large": "2048x2048, 8 steps",
}

Parts = Mapping[str, Mapping[str, Any]]


def markdown(results: Mapping[str, Any]) -> str:
    parts = results["parts"]
    blocks = [
        "**A rehearsal at tiny sizes: these figures mean nothing.**" * results["options"]["tiny"],
        _conditions(parts),
        _table("Work | Measured | Floor | Share of floor | Peer | Target", _speeds(parts)),
        _table(
            "Requests/s | Sent | First audio, p50 | p95 | Underruns | Failed | Nari's p95 | Target p95",
            map(_load, load_rows(parts)),
        ),
        "![First audio against load](load.svg)" if load_rows(parts) else "",
        _table("SenseNova | Prefill | Denoise | The picture | Then to PNG", _stages(parts)),
        _memory(parts),
        _table("Sleep | Memory returned | Falling asleep | Waking | Pixels after", _sleeps(parts)),
        _table("What grows | Usual | Large | Time | Work | Time over work", _growth(parts)),
        "\n".join(_notes(parts)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def load_rows(parts: Parts) -> list[Mapping[str, Any]]:
    return sorted(_find(parts, "server/load") or (), key=lambda row: row["rate"])


def _find(parts: Parts, path: str) -> Any:
    part, name = path.split("/")
    return parts.get(part, {}).get(name)


def _table(header: str, rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(row) for row in rows]
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in [header, rule, *lines]) if lines else ""


def _time(ms: float | None) -> str:
    return "-" if ms is None else f"{ms / 1e3:.3g} s" if ms >= 999.5 else f"{ms:.3g} ms"


def _target(target: float | None, ms: float | None, sound: bool = True) -> str:
    if target is None or ms is None:
        return _time(target)
    return f"{_time(target)}, {'met' if sound and ms <= target else '**missed**'}"


def _conditions(parts: Parts) -> str:
    if not _find(parts, "hardware/bandwidth"):
        return ""
    hardware = parts["hardware"]
    versions = {
        name: version for part in parts.values() for name, version in part.get("versions", {}).items()
    }
    return (
        f"Measured on {hardware['name']}, with random {hardware['dtype']} weights. It read "
        f"{hardware['bandwidth'] / 1e12:.3g} TB/s,\nand multiplied at "
        f"{hardware['product_rate'] / 1e12:.3g} TFLOP/s. "
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}."
    )


def _floor_ms(parts: Parts, figure: Mapping[str, float]) -> float | None:
    for work, speed in (("bytes", "hardware/bandwidth"), ("operations", "hardware/product_rate")):
        if work in figure and (rate := _find(parts, speed)):
            return figure[work] / rate * 1e3
    return None


def _speeds(parts: Parts) -> Iterator[Sequence[str]]:
    for work, path, peer, theirs, target in _ROWS:
        if path.split("/")[0] not in parts and str(theirs).split("/")[0] not in parts:
            continue
        figure = _find(parts, path) or {}
        ms, floor = figure.get("ms"), _floor_ms(parts, figure)
        peer_ms = (_find(parts, theirs) or {}).get("ms") if isinstance(theirs, str) else theirs
        share = f"{floor / ms:.0%}" if floor and ms else "-"
        beside = f"{_time(peer_ms)} ({peer})" if peer_ms else "-"
        yield work, _time(ms), _time(floor), share, beside, _target(target, ms)


def _load(row: Mapping[str, Any]) -> Sequence[str]:
    rate, first, underruns = row["rate"], row["first_output_ms"] or {}, row["underruns"]["count"]
    lost = row["sent"] - row["completed"]
    return (
        f"{rate:g}",
        str(row["sent"]),
        _time(first.get("p50")),
        _time(first.get("p95")),
        str(underruns),
        str(lost),
        f"{_time(NARI_P95_MS[rate])} (published)" if rate in NARI_P95_MS else "-",
        _target(TARGET_P95_MS.get(rate), first.get("p95"), sound=not underruns and not lost),
    )


def _stages(parts: Parts) -> Iterator[Sequence[str]]:
    for name, work in _PICTURES.items():
        if figure := _find(parts, f"image/{name}"):
            yield work, *(_time(figure["stages_ms"][s]) for s in ("prefill", "denoise", "picture", "encode"))


def _memory(parts: Parts) -> str:
    if not (memory := _find(parts, "image/memory")):
        return ""
    allocated, reserved, pool = (
        f"{memory[name] / 2**30:.2f} GiB" for name in ("allocated", "reserved", "pool")
    )
    return (
        f"At 1024x1024 the peak is {allocated} allocated and {reserved} reserved, beside a KV pool of {pool}."
    )


def _sleeps(parts: Parts) -> Iterator[Sequence[str]]:
    for level in (1, 2):
        if sleep := _find(parts, f"image/sleep_{level}"):
            awake = sleep["awake_bytes"]
            share = f"{1 - sleep['asleep_bytes'] / awake:.1%} of {awake / 2**30:.1f} GiB" if awake else "-"
            times = (_time(sleep[name] * 1e3) for name in ("sleep_s", "wake_s"))
            yield f"SenseNova, level {level}", share, *times, "equal" if sleep["equal"] else "**different**"


def _growth(parts: Parts) -> Iterator[Sequence[str]]:
    for what, usual_path, large_path, unit in _GROWTH:
        if (usual := _find(parts, usual_path)) and (large := _find(parts, large_path)):
            time, work = large["ms"] / usual["ms"], large[unit] / usual[unit]
            ratios = f"{time:.2f}x", f"{work:.2f}x the {unit}", f"{time / work:.2f}"
            yield what, _time(usual["ms"]), _time(large["ms"]), *ratios


def _notes(parts: Parts) -> Iterator[str]:
    for name, part in parts.items():
        if part["error"]:
            yield f"- {name} did not finish: {_brief(part['error'])}"
        if fallbacks := part.get("fallbacks"):
            yield f"- {name} fell back (1 of {len(fallbacks)}): {_brief(fallbacks[0])}"
    for row in load_rows(parts):
        if row["generator_fell_behind"]:
            lag = _time(row["generator_lag_ms"])
            yield f"- At {row['rate']:g} requests/s the sender itself was up to {lag} late."


def _brief(text: str) -> str:
    return " ".join(text.split())[:200]
