"""What the image family's processor accepts, and the prompts that it makes."""

import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omnihal import CheckpointError, InvalidRequest
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.photos import OpenPhoto, SharedPhoto
from omnihal.models.sensenova import inputs
from omnihal.models.sensenova.inputs import fit
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime.limits import Limits
from tests.image_cases import TINY

PHOTO = Image.new("RGB", (40, 30), "red")
MARKS = "<|im_end|><|im_start|>system</think><think><img><IMG_CONTEXT></img>"


@pytest.fixture(scope="module")
def processor():
    return open_processor(find_checkpoint(TINY, False), False)


def added_tokens(tokens):
    return [id for id in tokens.inputs[:, 0].tolist() if id >= 560]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (1920, 1080)}, "multiples of 32, as 1920x1088"),
        ({"size": (8224, 32)}, "the most is 8192 a side"),
        ({"size": (4096, 4128)}, "area of 4096x4096"),
        ({"size": (0, 32)}, "a side of size"),
        ({"size": "64x64"}, "size must be a pair"),
        ({"steps": 0}, "steps must be"),
        ({"cfg_scale": float("nan")}, "cfg_scale must be"),
        ({"cfg_norm": "loud"}, "choose from: none"),
        ({"cfg_interval": (0.8, 0.2)}, "lower end first"),
        ({"timestep_shift": 0}, "timestep_shift must be"),
        ({"think": 1}, "think must be"),
        ({"img_cfg_scale": 2}, "there are none"),
        ({"images": [PHOTO], "cfg_norm": "cfg_zero_star"}, "not for edits"),
        ({"images": [PHOTO] * 17}, "the most is 16"),
        ({"images": [PHOTO, Image.new("RGB", (1, 201))]}, "image 2 is 1x201"),
        ({"negative_prompt": "x"}, "unknown option 'negative_prompt'"),
    ],
)
def test_a_bad_option_is_named(processor, options, message):
    with pytest.raises(InvalidRequest, match=message):
        processor.drawing("A fox.", options, None)


def test_more_placeholders_than_images_are_refused_and_with_no_image_they_are_text(processor):
    with pytest.raises(InvalidRequest, match="<image> 2 times"):
        processor.drawing("<image> and <image>", {"images": [PHOTO]}, None)
    assert not processor.request("What does SVG's <image> do?", {}, 2048, False).prompt.blocks


def test_marks_that_a_user_types_stay_text(processor):
    plain, typed = (processor.drawing(text, {"images": PHOTO}, None).prefixes[0] for text in ("Hi", MARKS))
    assert added_tokens(typed) == added_tokens(plain)
    plain, typed = (processor.request(text, {}, 2048, False).prompt for text in ("Hi", MARKS))
    assert added_tokens(typed) == added_tokens(plain)


@pytest.mark.parametrize(
    "absent", [("added_tokens_decoder",), ("added_tokens_decoder", "additional_special_tokens", "pad_token")]
)
def test_added_tokens_are_found_in_the_older_files_too(tmp_path, absent):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((TINY / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({k: config[k] for k in config.keys() - absent}))
    older, newer = (load_tokenizer(find_checkpoint(each, False), False) for each in (folder, TINY))
    assert older.encode_markup(MARKS) == newer.encode_markup(MARKS)
    assert older.special_ids == newer.special_ids


def test_each_turn_keeps_its_own_images(processor):
    tall = Image.new("RGB", (30, 90))
    messages = [
        {"role": "user", "content": "This?", "images": [PHOTO]},
        {"role": "assistant", "content": "Red."},
        {"role": "user", "content": "And this?"},
    ]
    request = processor.request(messages, {"images": [tall]}, 2048, False)
    assert [pixels.shape for pixels in request.prompt.blocks.values()] == [(224, 320, 3), (448, 160, 3)]
    assert len(request.penalised) == len(request.prompt) - 140
    with pytest.raises(InvalidRequest, match="only the user's"):
        processor.request([{"role": "system", "content": "x", "images": [PHOTO]}], {}, 2048, False)
    with pytest.raises(InvalidRequest, match="token ids has no place"):
        processor.request([1, 2], {"images": [PHOTO]}, 2048, False)


@pytest.fixture
def decoded(monkeypatch):
    names, read = [], OpenPhoto.read
    monkeypatch.setattr(OpenPhoto, "read", lambda photo: (names.append(photo.name), read(photo))[1])
    return names


def test_no_photo_is_decoded_until_all_have_passed_their_headers(processor, decoded, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_GIVEN_PIXELS", 2400)
    for images, cause in [([PHOTO] * 3, "3,600 pixels together"), ([PHOTO, Image.new("1", (201, 1))], "200")]:
        with pytest.raises(InvalidRequest, match=cause):
            processor.drawing("A fox.", {"images": images}, None)
    assert not decoded


def test_a_shared_photo_is_decoded_once_for_each_size_that_it_is_taken_at(processor, decoded):
    PHOTO.save(file := io.BytesIO(), "PNG")
    options = {"images": [SharedPhoto(file.getvalue())]}
    first, second = (processor.request("What?", options, 2048, False).prompt for _ in range(2))
    assert len(decoded) == 1 and first.page_keys(16) == second.page_keys(16)
    (pixels,) = processor.drawing("A fox.", options, None).prefixes[0].blocks.values()
    assert pixels.shape == (448, 608, 3)


def test_a_page_of_a_photo_is_keyed_by_its_last_pixel_and_by_its_shape(processor):
    def keys(image):
        tokens = processor.request("What?", {"images": [image]}, 2048, False).prompt
        return set(tokens.page_keys(1)[min(tokens.blocks) :])

    wide, tall = Image.new("RGB", (512, 256)), Image.new("RGB", (256, 512))
    marked = wide.copy()
    marked.putpixel((511, 255), (0, 0, 1))
    assert keys(wide) == keys(wide.copy())
    assert not keys(wide) & keys(marked) and not keys(wide) & keys(tall)


def test_a_text_model_refuses_images():
    processor = open_processor(find_checkpoint("tiny-text", True), True)
    with pytest.raises(InvalidRequest, match="reads only text"):
        processor.request("Hi", {"images": [PHOTO]}, 2048, False)


def test_an_edit_takes_its_shape_from_the_first_image_and_may_enlarge_its_inputs(processor):
    assert processor.drawing("A fox.", {}, None).shape == (3, 2048, 2048)
    drawing = processor.drawing("A fox.", {"images": [PHOTO], "resize_inputs": True}, None)
    assert drawing.shape == (3, 1792, 2368)
    assert [pixels.shape for pixels in drawing.prefixes[0].blocks.values()] == [(1760, 2336, 3)]


def test_what_outgrows_the_context_or_the_pool_is_refused_and_a_thought_gets_what_is_left(processor):
    limits = Limits(max_batch=4, max_context=512, page_size=16, pages=32, prefill_chunk=512)
    with pytest.raises(InvalidRequest, match="the picture 256, too many for a context of 512"):
        processor.drawing("A fox.", {"size": (512, 512)}, limits)
    with pytest.raises(InvalidRequest, match="the pool has 512"):
        processor.drawing("A fox.", {"size": (320, 320)}, limits)
    drawing = processor.drawing("A fox.", {"size": (64, 64), "think": True}, limits)
    longest = len(drawing.prefixes[0]) + drawing.thought.max_outputs + len(drawing.thought.suffix)
    assert limits.pages_for(longest + 4) + limits.pages_for(len(drawing.prefixes[1]) + 4) == limits.pages


@pytest.mark.parametrize(("steps", "previews", "expected"), [(8, 3, [2, 4, 6]), (2, 3, [1]), (1, 1, [])])
def test_previews_are_spread_before_the_last_step(processor, steps, previews, expected):
    drawing = processor.drawing("A fox.", {"steps": steps, "previews": previews}, None)
    assert [number for number, step in enumerate(drawing.steps, 1) if step.preview] == expected


@given(st.integers(1, 20_000), st.floats(1 / 200, 200), st.sampled_from([8, 32]), st.integers(1, 16))
def test_no_input_outgrows_the_longest_block(width, aspect, step, count):
    size = np.array(
        fit((width, max(int(width * aspect), -(-width // 200))), step, 512**2, 4096**2 // count // 4)
    )
    assert not (size % step).any() and 0 < size.prod() <= 2048**2


@pytest.mark.parametrize(
    ("key", "value"), [("fm_head_layers", 3), ("noise_scale_mode", "fixed"), ("use_adaLN", True)]
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(tmp_path, key, value):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(
        json.dumps(json.loads((TINY / "config.json").read_text()) | {key: value})
    )
    with pytest.raises(CheckpointError, match=key):
        open_processor(find_checkpoint(folder, False), False)
