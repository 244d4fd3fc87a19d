"""Every part, in an order that fills an 80 GB card as few times as it can."""

import math

from benchmarks.turn import Part

SPEECH = {size: f"Qwen3-TTS-12Hz-{size}-CustomVoice" for size in ("1.7B", "0.6B")}
_LOOP = "benchmarks.text_peer:decode"
_VOICE_AGENT = ("openai/whisper-large-v3-turbo", "Qwen3-8B", SPEECH["1.7B"])
_FP8_TEXT = {"model": "Qwen3-8B", "quantize": "fp8"}
_CAPPED_IMAGE = {"model": "SenseNova-U1.5-8B-MoT", "quantize": "fp8", "gib": 22}
_ALONE = math.inf
"""Default settings follow the free memory, so a part that keeps them has the device to itself."""

PARTS = (
    Part("image", "benchmarks.image:draw", 40, 50, {"model": "SenseNova-U1.5-8B-MoT"}),
    Part("hardware", "benchmarks.ours:hardware", 1, 5),
    Part("speech-1.7B", "benchmarks.ours:speech", 7, 15, {"model": SPEECH["1.7B"]}),
    Part("text-0.6B", "benchmarks.ours:text", 5, 5, {"model": "Qwen3-0.6B"}),
    Part("scaling", "benchmarks.ours:scaling", 11, 20, {"model": "Qwen3-0.6B"}),
    Part("text-8B", "benchmarks.ours:text", 20, 5, {"model": "Qwen3-8B"}),
    Part("speech-0.6B", "benchmarks.ours:speech", 5, 10, {"model": SPEECH["0.6B"]}),
    Part("peer-speech-1.7B", "benchmarks.speech_peer:speak", 6, 10, {"model": SPEECH["1.7B"]}),
    Part("peer-speech-0.6B", "benchmarks.speech_peer:speak", 4, 10, {"model": SPEECH["0.6B"]}),
    Part("peer-text-0.6B-1", _LOOP, 2, 3, {"model": "Qwen3-0.6B", "batch": 1}),
    Part("peer-text-0.6B-32", _LOOP, 3, 3, {"model": "Qwen3-0.6B", "batch": 32}),
    Part("peer-text-8B-1", _LOOP, 17, 3, {"model": "Qwen3-8B", "batch": 1}),
    Part("peer-text-8B-32", _LOOP, 18, 3, {"model": "Qwen3-8B", "batch": 32}),
    Part("graphed", "benchmarks.text_peer:graphed_loop", 2, 5, {"model": "Qwen3-0.6B"}),
    Part("whisper", "benchmarks.transcription:ours", 10, 10),
    Part("peer-whisper", "benchmarks.transcription:peer", 10, 20),
    Part("text-8B-fp8", "benchmarks.ours:text", 14, 5, _FP8_TEXT),
    Part("text-8B-int4", "benchmarks.ours:text", 10, 5, {"model": "Qwen3-8B", "quantize": "int4"}),
    Part("speech-1.7B-fp8", "benchmarks.ours:speech", 6, 15, {"model": SPEECH["1.7B"], "quantize": "fp8"}),
    Part("mixed", "benchmarks.throughput:mixed", _ALONE, 10, {"model": "Qwen3-0.6B"}),
    Part("chat", "benchmarks.throughput:chat", _ALONE, 25, {"model": "Qwen3-8B"}),
    Part("drafts", "benchmarks.drafts:check", 40, 10, {"model": "Qwen3-8B"}),
    Part("host-tier", "benchmarks.host_tier:restore", 42, 5, {"model": "Qwen3-8B"}),
    Part("experts", "benchmarks.experts:steps", 66, 15, {"model": "Qwen3-30B-A3B"}),
    Part("chat-fp8", "benchmarks.throughput:chat", _ALONE, 25, _FP8_TEXT),
    Part("chat-kv-fp8", "benchmarks.throughput:chat", _ALONE, 25, _FP8_TEXT | {"kv_dtype": "fp8"}),
    Part("image-fp8", "benchmarks.capped:draw", _ALONE, 5, _CAPPED_IMAGE),
    Part("streams", "benchmarks.throughput:streams", _ALONE, 10, {"model": SPEECH["1.7B"]}),
    Part("pictures", "benchmarks.throughput:pictures", _ALONE, 5, {"model": "SenseNova-U1.5-8B-MoT"}),
    Part("server-text", "benchmarks.server:text", _ALONE, 5, {"model": "Qwen3-0.6B"}),
    Part("conversation", "benchmarks.conversation:converse", _ALONE, 65, {"models": _VOICE_AGENT}),
    Part("server-speech", "benchmarks.server:speech", _ALONE, 130, {"model": SPEECH["1.7B"]}),
)
