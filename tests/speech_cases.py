"""The tiny Qwen3-TTS checkpoints, and what the official code computes from them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

FOLDER = Path(__file__).parent / "data" / "qwen3-tts"
CUSTOM_VOICE = FOLDER / "checkpoints" / "custom-voice"
VOICE_DESIGN = FOLDER / "checkpoints" / "voice-design"
BASE = FOLDER / "checkpoints" / "base"
SHORT_CLIP, LONG_CLIP = FOLDER / "audio" / "ref_short.wav", FOLDER / "audio" / "ref_long.wav"
INDEX = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))
TOLERANCES = INDEX["tolerances"]
ALL_CASES = {case["name"]: case for case in INDEX["cases"]}
CASES = {name: case for name, case in ALL_CASES.items() if case["task"] == "custom_voice"}


def golden(entry):
    return load_file(FOLDER / entry["golden"])


def options(case):
    """The arguments of `speak` for a case."""
    inputs, generation = case["inputs"], case["generation"]
    return {
        "text": inputs["text"],
        "voice": inputs.get("speaker"),
        "ref_audio": FOLDER / inputs["ref_audio"] if "ref_audio" in inputs else None,
        "ref_text": inputs.get("ref_text"),
        "x_vector_only_mode": inputs.get("x_vector_only_mode"),
        "language": inputs["language"],
        "instructions": inputs.get("instruct"),
        "non_streaming_mode": inputs["non_streaming_mode"],
        "temperature": 0,
        "repetition_penalty": generation["repetition_penalty"],
        "min_frames": 2,  # The official rule.
        "max_frames": generation["max_new_tokens"] - 1,
    }


def assert_matches(case, codes, audio, finish_reason):
    expected = golden(case)
    np.testing.assert_array_equal(codes, expected["codes"])
    np.testing.assert_allclose(audio, expected["waveform"], rtol=0, atol=TOLERANCES["waveform"])
    assert audio.dtype == np.float32
    assert finish_reason == {"eos": "stop", "max_new_tokens": "length"}[case["expect"]["stop"]]
