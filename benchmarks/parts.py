"""Every part. What matters most comes first, and the order fills an 80 GB card twice."""

from benchmarks.turn import Part

SPEECH = {size: f"Qwen3-TTS-12Hz-{size}-CustomVoice" for size in ("1.7B", "0.6B")}
_LOOP = "benchmarks.text_peer:decode"

PARTS = (
    Part("image", "benchmarks.image:draw", 40, 50, {"model": "SenseNova-U1.5-8B-MoT"}),
    Part("hardware", "benchmarks.ours:hardware", 1, 5),
    Part("speech-1.7B", "benchmarks.ours:speech", 7, 15, {"model": SPEECH["1.7B"]}),
    Part("text-0.6B", "benchmarks.ours:text", 5, 5, {"model": "Qwen3-0.6B"}),
    Part("server", "benchmarks.server:serve", 11, 65, {"model": SPEECH["1.7B"]}),
    Part("scaling", "benchmarks.ours:scaling", 11, 20, {"model": "Qwen3-0.6B"}),
    Part("text-8B", "benchmarks.ours:text", 20, 5, {"model": "Qwen3-8B"}),
    Part("speech-0.6B", "benchmarks.ours:speech", 5, 10, {"model": SPEECH["0.6B"]}),
    Part("peer-speech-1.7B", "benchmarks.speech_peer:speak", 6, 10, {"model": SPEECH["1.7B"]}),
    Part("peer-speech-0.6B", "benchmarks.speech_peer:speak", 4, 10, {"model": SPEECH["0.6B"]}),
    Part("peer-text-0.6B-1", _LOOP, 2, 3, {"model": "Qwen3-0.6B", "batch": 1}),
    Part("peer-text-0.6B-32", _LOOP, 3, 3, {"model": "Qwen3-0.6B", "batch": 32}),
    Part("peer-text-8B-1", _LOOP, 17, 3, {"model": "Qwen3-8B", "batch": 1}),
    Part("peer-text-8B-32", _LOOP, 18, 3, {"model": "Qwen3-8B", "batch": 32}),
)
