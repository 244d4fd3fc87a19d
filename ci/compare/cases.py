"""The built-in requests. Options have omnihal's names, and each official side translates them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ci import ROOT

_DATA = ROOT / "tests" / "data"
CLIP = (str(_DATA / "qwen3-tts" / "audio" / "ref_long.wav"), "These are the words of the clip.")
_PHOTO = str(_DATA / "sensenova-u1" / "inputs" / "a.png")

# No apostrophe and no capital inside a word: the official speech loader splits those by Mistral's rule.
_ENGLISH = "The ferry leaves at nine, and returns at half past five."
_CHINESE = "渡轮九点出发，下午五点半返回。"
PASSAGE = (
    "The ferry leaves the town early in the morning, and returns before dark. Most of the passengers sit "
    "outside and watch the islands go by. When the weather is cold, they go below and drink hot tea."
)
"""It has no number, and no word with two spellings, for a transcriber to write otherwise."""
_FOX = "A red fox in the snow, beside a wooden sign that reads NORTH."


@dataclass(frozen=True)
class Case:
    name: str
    call: str
    """`speak`, `generate` or `image`."""
    prompt: Any
    options: dict[str, Any]
    judged: bool = True
    """Otherwise each side runs as its users would run it, for a person to judge."""


def speech_cases(config: Mapping[str, Any], clip: tuple[str, str]) -> list[Case]:
    task, talker = config["tts_model_type"], config["talker_config"]
    if task == "base":
        usual = {"ref_audio": clip[0], "ref_text": clip[1]}
        second, third = {"ref_audio": clip[0], "x_vector_only_mode": True}, usual
    elif task == "voice_design":
        usual = {"instructions": "A calm, low voice of an older woman."}
        second, third = {"instructions": "年轻男声，语速较快。"}, usual
    else:
        dialects = talker.get("spk_is_dialect", {})
        voices = sorted(talker["spk_id"], key=lambda voice: bool(dialects.get(voice)))
        usual, second = {"voice": voices[0]}, {"voice": voices[-1]}
        third = usual | ({} if config.get("tts_model_size") == "0b6" else {"instructions": "Speak slowly."})
    # The official code lets speech end from its second frame, even with text unread.
    greedy = {"temperature": 0, "min_frames": 2, "max_frames": 50}
    other_layout = {"non_streaming_mode": task == "base"}
    return [
        Case("english", "speak", _ENGLISH, usual | greedy | {"language": "english"}),
        Case("chinese", "speak", _CHINESE, second | greedy | {"language": "chinese"}),
        Case("other-layout", "speak", _ENGLISH, third | greedy | other_layout),
        Case("sample", "speak", PASSAGE, usual | {"max_frames": 375, "seed": 42}, judged=False),
    ]


def image_cases(token_side: int, on_host: bool) -> list[Case]:
    """Few steps, since each one magnifies the rounding of the last."""
    usual = {"steps": 50, "cfg_scale": 4.0, "timestep_shift": 3.0, "seed": 42}
    short = usual | {"steps": 4, "size": [20 * token_side, 12 * token_side]}
    full = usual | {"size": [(16 if on_host else 64) * token_side] * 2}
    greedy = {"temperature": 0, "max_tokens": 32}
    return [
        Case("drawing", "image", _FOX, short),
        Case("edit", "image", "Make it autumn.", short | {"images": [_PHOTO], "img_cfg_scale": 1.5}),
        Case("chat", "generate", "What is in this picture?", greedy | {"images": [_PHOTO]}),
        Case("sample", "image", _FOX, full, judged=False),
    ]


def text_cases() -> list[Case]:
    prompts = {
        "question": "What is the capital of France?",
        "code": "Write a Python function that adds 1234 and 56.\n\n\tUse  tabs.",
        "languages": "Traduis en anglais : « où est la bibliothèque ? » 你好 🙂",
        "long": "Summarise this. " + " ".join(f"Ferry {n} leaves at {n % 12 + 1}." for n in range(70)),
    }
    return [
        Case(name, "generate", text, {"temperature": 0, "max_tokens": 48}) for name, text in prompts.items()
    ]
