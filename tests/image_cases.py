"""The image family's goldens, which the official code made from tiny checkpoints."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

DATA = Path(__file__).parent / "data" / "sensenova-u1"
TINY = DATA / "tiny-u1.5"
_FILE = json.loads((DATA / "cases.json").read_text("utf-8"))
TOLERANCE = _FILE["tolerance"]
CASES = {case["name"]: case for case in _FILE["cases"]}
SMALL = {"max_context": 2048, "kv_tokens": 4096}


def settings_of(case):
    """With the checkpoint, what the case's model is loaded with."""
    return SMALL | ({"lora": str(DATA / case["lora"])} if case["lora"] else {})


def draws(case):
    return case["task"] in ("t2i", "edit")


def call_of(case):
    """The prompt and options, for `image` or `generate`."""
    options = dict(case["request"])
    prompt = options.pop("prompt")
    options["images"] = [DATA / name for name in options.get("images", ())]
    if draws(case):
        options["size"], options["steps"] = (
            (options.pop("width"), options.pop("height")),
            options.pop("num_steps"),
        )
        return prompt, options
    texts = [text for turn in options.pop("history") for text in turn] + [prompt]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return messages, {"images": options["images"], "max_tokens": options["max_new_tokens"]}


def golden(case):
    return load_file(DATA / case["golden"])


def assert_picture(case, pixels):
    np.testing.assert_allclose(pixels, golden(case)["image"], rtol=0, atol=TOLERANCE["image_atol"])


def assert_golden(model, case):
    """Through the public calls of a loaded model."""
    (prompt, options), expected = call_of(case), case["expected"]
    if not draws(case):
        reply = model.generate(prompt, **options)
        assert (reply.token_ids, reply.text) == (expected["token_ids"], expected["text"])
        assert reply.finish_reason == ("stop" if expected["finish"] == "im_end" else "length")
        assert reply.prompt_tokens == expected["prompt_tokens"]
        return
    picture = model.image(prompt, **options)
    assert_picture(case, picture.pixels)
    assert (picture.thought or None) == expected.get("text")
    eight_bit = np.round(255 * np.clip(golden(case)["image"] / 2 + 0.5, 0, 1)).transpose(1, 2, 0)
    assert np.abs(np.asarray(picture.image) - eight_bit).max() <= TOLERANCE["uint8_max_diff"]
