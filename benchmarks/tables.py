"""The Markdown of docs/performance.md's figures, from a run's results. What was not measured is a dash."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

NARI_P95_MS = {1: 27, 10: 34, 12: 62, 20: 77}
"""As Nari Qwen3-TTS publishes them for an H100, by requests a second."""

_FASTER, _LOOP = "faster-qwen3-tts", "compiled transformers"
_OFFICIAL = "official code, in another run"
_UNQUANTISED = "in 16 bits"
# The work, our figure, the peer's name and its figure. A figure is `part/name`.
_ROWS: Sequence[tuple[str, str, str, str | float | None]] = (
    ("Qwen3-TTS 1.7B, a frame", "speech-1.7B/frame", _FASTER, "peer-speech-1.7B/frame"),
    ("Qwen3-TTS 0.6B, a frame", "speech-0.6B/frame", _FASTER, "peer-speech-0.6B/frame"),
    ("Qwen3-TTS 1.7B, a frame at batch 4", "speech-1.7B/frame_4", "", None),
    ("Qwen3-TTS 1.7B, first audio", "speech-1.7B/first_audio", _FASTER, "peer-speech-1.7B/first_audio"),
    ("Qwen3-TTS 0.6B, first audio", "speech-0.6B/first_audio", _FASTER, "peer-speech-0.6B/first_audio"),
    ("Qwen3-0.6B, a step at batch 1", "text-0.6B/step_1", _LOOP, "peer-text-0.6B-1/step"),
    ("Qwen3-0.6B, a step at batch 32", "text-0.6B/step_32", _LOOP, "peer-text-0.6B-32/step"),
    ("Qwen3-8B, a step at batch 1", "text-8B/step_1", _LOOP, "peer-text-8B-1/step"),
    ("Qwen3-8B, a step at batch 32", "text-8B/step_32", _LOOP, "peer-text-8B-32/step"),
    ("Qwen3-8B, a check of four drafts", "drafts/check", "a plain step", "drafts/step"),
    ("Qwen3-8B, 8,192 tokens from the host tier", "host-tier/restored", "computed", "host-tier/computed"),
    ("Qwen3-30B-A3B, a step at batch 1", "experts/step_1", "", None),
    ("Qwen3-30B-A3B, a step at batch 32", "experts/step_32", "", None),
    ("Qwen3-30B-A3B, first token after 4,096", "experts/prefill", "", None),
    ("Qwen3-0.6B in transformers, a step under `graphed`", "graphed/step", "eager", "graphed/eager_step"),
    ("Qwen3-8B, first token after 8,192", "chat/first_8192", "", None),
    ("Qwen3-8B, first token after 30,000", "chat/first_30000", "", None),
    ("Qwen3-8B, a stream's worst gap beside long prompts", "chat/gap", "", None),
    ("Whisper large-v3-turbo, 5 s to 20 tokens", "whisper/turn", "transformers", "peer-whisper/turn"),
    ("The same, 30 s to 100 tokens", "whisper/window", "transformers", "peer-whisper/window"),
    ("The same, 32 at once", "whisper/windows", "transformers", "peer-whisper/windows"),
    ("SenseNova 512x512, 8 steps", "pictures/pictures_1", "", None),
    ("The same, four at once", "pictures/pictures_4", "", None),
    ("SenseNova 1024x1024, 8 steps", "image/picture", _OFFICIAL, 1240),
    ("SenseNova 1024x1024, 50 guided steps", "image/guided", _OFFICIAL, 13_800),
    ("SenseNova, a token of thought", "image/think", _OFFICIAL, 108),
    ("Qwen3-8B in FP8, a step at batch 1", "text-8B-fp8/step_1", _UNQUANTISED, "text-8B/step_1"),
    ("Qwen3-8B in FP8, a step at batch 32", "text-8B-fp8/step_32", _UNQUANTISED, "text-8B/step_32"),
    ("Qwen3-8B in 4 bits, a step at batch 1", "text-8B-int4/step_1", _UNQUANTISED, "text-8B/step_1"),
    ("Qwen3-8B in 4 bits, a step at batch 32", "text-8B-int4/step_32", _UNQUANTISED, "text-8B/step_32"),
    ("Qwen3-8B in FP8, first token after 8,192", "chat-fp8/first_8192", _UNQUANTISED, "chat/first_8192"),
    ("Qwen3-TTS 1.7B in FP8, a frame", "speech-1.7B-fp8/frame", _UNQUANTISED, "speech-1.7B/frame"),
    ("SenseNova in FP8, 1024x1024, 8 steps", "image-fp8/picture", _UNQUANTISED, "image/picture"),
    ("Qwen3-TTS 1.7B, ready to serve", "server-speech/ready", "", None),
    ("The same, with empty caches", "server-speech/first_ready", "", None),
)
_BATCHES = {
    "mixed/mixed": "Qwen3-0.6B, 100 to 1,024 tokens in and out",
    "chat/long": "Qwen3-8B, 1,024 in and 256 out",
    "chat-fp8/long": "Qwen3-8B in FP8, 1,024 in and 256 out",
    "chat-kv-fp8/long": "Qwen3-8B and its KV pool in FP8, 1,024 in and 256 out",
    "chat/short": "Qwen3-8B, 64 in and 16 out",
}
_AT_ONCE = (1, 32, 128, 256, 512)
_STREAMS = {
    "server-text": "Qwen3-0.6B over HTTP, tokens/s",
    "streams": "Qwen3-TTS 1.7B in process, times real time",
    "server-speech": "Qwen3-TTS 1.7B over HTTP, times real time",
}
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
        _table("256 requests at once | Tokens/s | Floor | Share of floor", _batches(parts)),
        _table(" | ".join(["Streams at once", *map(str, _AT_ONCE)]), _streams(parts)),
        _sender(parts),
        _table("Work | Measured | Floor | Share of floor | Peer", _speeds(parts)),
        _table(
            "Requests/s | Sent | First audio, p50 | p95 | Underruns | Failed | Nari's p95",
            map(_load, load_rows(parts)),
        ),
        "![First audio against load](load.svg)" if load_rows(parts) else "",
        _table(
            "Conversations | Turns | Transcript | First token | First audio | Its p95 | Underruns",
            _talks(parts),
        ),
        _table("SenseNova | Prefill | Denoise | The picture | Then to PNG", _stages(parts)),
        _memory(parts),
        _capped_memory(parts),
        _table("Sleep | Memory returned | Falling asleep | Waking | Pixels after", _sleeps(parts)),
        _table("What grows | Usual | Large | Time | Work | Time over work", _growth(parts)),
        "\n".join(_notes(parts)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def load_rows(parts: Parts) -> list[Mapping[str, Any]]:
    return sorted(_find(parts, "server-speech/load") or (), key=lambda row: row["rate"])


def _find(parts: Parts, path: str) -> Any:
    part, name = path.split("/")
    return parts.get(part, {}).get(name)


def _table(header: str, rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(row) for row in rows]
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in [header, rule, *lines]) if lines else ""


def _time(ms: float | None) -> str:
    return "-" if ms is None else f"{ms / 1e3:.3g} s" if ms >= 999.5 else f"{ms:.3g} ms"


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
    rates = {"bytes": _find(parts, "hardware/bandwidth"), "operations": _find(parts, "hardware/product_rate")}
    return sum(figure[work] / rate * 1e3 for work, rate in rates.items() if rate and work in figure) or None


def _rate(outputs: float, ms: float | None) -> str:
    return f"{outputs / ms * 1e3:,.0f}" if ms else "-"


def _batches(parts: Parts) -> Iterator[Sequence[str]]:
    for path, work in _BATCHES.items():
        if figure := _find(parts, path):
            outputs, ms, floor = figure["outputs"], figure["ms"], _floor_ms(parts, figure)
            yield work, _rate(outputs, ms), _rate(outputs, floor), f"{floor / ms:.0%}" if floor else "-"


def _streams(parts: Parts) -> Iterator[Sequence[str]]:
    for part, work in _STREAMS.items():
        figures = [_find(parts, f"{part}/streams_{count}") or {} for count in _AT_ONCE]
        if any(figures):
            yield work, *(_rate(figure.get("outputs", 0), figure.get("ms")) for figure in figures)
        if any("underruns" in figure for figure in figures):
            yield "Its underruns", *(str(figure.get("underruns", "-")) for figure in figures)


def _sender(parts: Parts) -> str:
    figures = (_find(parts, f"{part}/streams_{count}") or {} for part in _STREAMS for count in _AT_ONCE)
    busy = max(figure.get("sender_busy", 0) for figure in figures)
    return f"The HTTP client was busy for at most {busy:.0%} of any of these runs." if busy else ""


def _speeds(parts: Parts) -> Iterator[Sequence[str]]:
    for work, path, peer, theirs in _ROWS:
        peer_ran = peer != _UNQUANTISED and str(theirs).split("/")[0] in parts
        if path.split("/")[0] not in parts and not peer_ran:
            continue
        figure = _find(parts, path) or {}
        ms, floor = figure.get("ms"), _floor_ms(parts, figure)
        peer_ms = (_find(parts, theirs) or {}).get("ms") if isinstance(theirs, str) else theirs
        share = f"{floor / ms:.0%}" if floor and ms else "-"
        beside = f"{_time(peer_ms)} ({peer})" if peer_ms else "-"
        yield work, _time(ms), _time(floor), share, beside


def _talks(parts: Parts) -> Iterator[Sequence[str]]:
    for name in ("alone", "crowd"):
        if row := _find(parts, f"conversation/{name}"):
            times = (_time(row[key]) for key in ("transcript", "first_token", "p50", "p95"))
            yield str(row["conversations"]), str(row["turns"]), *times, str(row["underruns"])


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


def _capped_memory(parts: Parts) -> str:
    if not (memory := _find(parts, "image-fp8/memory")):
        return ""
    cap, peak, pool = (f"{memory[name] / 2**30:.2f} GiB" for name in ("cap", "peak", "pool"))
    return f"In FP8 under a cap of {cap}, at most {peak} is reserved, with the load and a KV pool of {pool}."


def _sleeps(parts: Parts) -> Iterator[Sequence[str]]:
    for key, level in (("1", "1"), ("1_again", "1, again"), ("2", "2")):
        if sleep := _find(parts, f"image/sleep_{key}"):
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
