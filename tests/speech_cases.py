"""The tiny Qwen3-TTS checkpoints, and what the official code computes from them."""

import json
from pathlib import Path

from safetensors.numpy import load_file

FOLDER = Path(__file__).parent / "data" / "qwen3-tts"
CUSTOM_VOICE = FOLDER / "checkpoints" / "custom-voice"
INDEX = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))
TOLERANCES = INDEX["tolerances"]
CASES = {case["name"]: case for case in INDEX["cases"] if case["task"] == "custom_voice"}


def golden(entry):
    return load_file(FOLDER / entry["golden"])


def options(case):
    """The arguments of `speak` for a case."""
    inputs, generation = case["inputs"], case["generation"]
    return {
        "text": inputs["text"],
        "voice": inputs["speaker"],
        "language": inputs["language"],
        "instructions": inputs.get("instruct"),
        "non_streaming_mode": inputs["non_streaming_mode"],
        "temperature": 0,
        "repetition_penalty": generation["repetition_penalty"],
        "max_frames": generation["max_new_tokens"] - 1,
    }
