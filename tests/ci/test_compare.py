"""The verdicts of `make compare`, with real results where they cost little."""

import shutil
import wave
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from ci.compare import cases, official, ours
from ci.compare.checkpoint import judge_sides
from ci.compare.official.image import SameInputs
from ci.compare.report import Report, Status
from ci.compare.side import OFFICIAL, OURS, PHOTO_TOKEN, Side
from ci.compare.verdicts import FLOAT32, SIXTEEN_BITS, judge
from tests import image_cases, speech_cases
from tests.text_cases import save_random


def side(name, family, checkpoint, work, requests):
    work.mkdir(exist_ok=True)
    return Side(name, family, str(checkpoint), "cpu", False, "float32", str(work), requests)


def verdicts(mine, theirs, tolerance=FLOAT32):
    mine, theirs = ({key: np.asarray(value) for key, value in each.items()} for each in (mine, theirs))
    return {finding.name[3:]: finding for finding in judge("x", mine, theirs, tolerance)}


def statuses(*arguments):
    return {finding.status for finding in verdicts(*arguments).values()}


@pytest.mark.slow
def test_text_agrees_with_transformers_until_one_weight_is_changed(tmp_path):
    same, changed = tmp_path / "same", tmp_path / "changed"
    model = save_random(same, vocab_size=2048, eos_token_id=None)
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(speech_cases.CUSTOM_VOICE / name, same)
    shutil.copytree(same, changed)
    model.model.layers[0].mlp.down_proj.weight[0] *= -1
    model.save_pretrained(changed)
    mine = side(OURS, "text", same, tmp_path / "work", cases.text_cases()[:1])
    mine.run_cases(ours.open_model)

    def compared_with(checkpoint):
        theirs, report = replace(mine, name=OFFICIAL, checkpoint=str(checkpoint)), Report("")
        theirs.file(theirs.cases[0], "npz").unlink(missing_ok=True)
        theirs.run_cases(official.open_model)
        judge_sides(mine, theirs, tmp_path, report)
        return {finding.name.removeprefix("question: "): finding.status for finding in report.findings}

    passed = dict.fromkeys(["prompt", "choices", "logprobs", "text"], Status.PASSED)
    assert compared_with(same) == passed
    assert compared_with(changed) == passed | dict.fromkeys(["choices", "logprobs"], Status.DIFFERS)


def test_our_side_gives_what_the_official_code_gave_for_a_clone(tmp_path):
    case = speech_cases.ALL_CASES["base_icl_text_longer"]
    options, golden = speech_cases.options(case), speech_cases.golden(case)
    request = cases.Case("clone", "speak", options.pop("text"), options)
    mine = side(OURS, "speech", speech_cases.BASE, tmp_path, [request])
    mine.run_cases(ours.open_model)
    result, text = mine.result(request), golden["input_ids"]
    ended = golden["talker_tokens"][-1:] if case["expect"]["stop"] == "eos" else []
    choices = [*golden["codes"].flat, *ended]
    expected = {
        "prompt_ids": [*text[:3], *golden["ref_ids"][3:-2], *text[3:-5]],
        "speaker": golden["speaker_embedding"],
        "clip_codes": golden["ref_codes"],
        "choices": choices,
        "margins": np.zeros(len(choices)),
        "audio": golden["waveform"],
    }
    assert len(result.pop("logprobs")) == len(golden["codes"])
    assert statuses(result, expected) == {Status.PASSED}


def test_our_side_gives_what_the_official_code_gave_for_an_edit(tmp_path):
    case = image_cases.CASES["edit_one_image"]
    request, golden = cases.Case("edit", "image", *image_cases.call_of(case)), image_cases.golden(case)
    mine = side(OURS, "image", image_cases.TINY, tmp_path, [request])
    mine.run_cases(ours.open_model)
    ids = golden["cond.ids"]
    expected = {"prompt_ids": np.where(ids == np.bincount(ids).argmax(), PHOTO_TOKEN, ids)}
    assert statuses(mine.result(request), expected | {"pixels": golden["image"]}) == {Status.PASSED}


def test_the_official_drawing_gets_our_noise_and_unrounded_photos():
    case, photo = image_cases.CASES["t2i_cfg"], torch.full((2,), 1.001)
    noise = image_cases.golden(case)["noise"]
    with SameInputs(torch.float32, case["request"]["seed"]):
        drawn = torch.randn((1, *noise.shape), device="cpu", dtype=torch.float32, generator=torch.Generator())
        assert torch.equal(photo.to("cpu").to(torch.bfloat16), photo)
    np.testing.assert_allclose(drawn[0], noise, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("margins", "status"),
    [
        ([0, 1e-4, 0, 1e-3], Status.PASSED),
        ([0, 1e-4, 0, 0.5], Status.DIFFERS),
        ([0, 0, np.nan, 0], Status.DIFFERS),
    ],
)
def test_a_near_tie_is_excused_and_hides_no_later_fault(margins, status):
    found = verdicts({"choices": [1, 2, 3, 4]}, {"choices": [1, 7, 3, 8], "margins": margins})["choices"]
    assert found.status is status
    assert "The first is token 1: 2 where the official code prefers 7" in found.detail


WAVE = np.sin(np.arange(100.0))


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"prompt_ids": [1, 2]}, {"prompt_ids": [1, 2, 3]}),
        ({"choices": [1, 2]}, {"choices": [1], "margins": [0]}),
        ({"choices": []}, {"choices": [], "margins": []}),
        ({"logprobs": [[-1.0]]}, {"logprobs": [[np.nan]]}),
        ({"audio": WAVE * 1.2}, {"audio": WAVE}),
        ({"audio": WAVE[:-2]}, {"audio": WAVE}),
        ({"audio": WAVE * np.nan}, {"audio": WAVE}),
        ({"pixels": WAVE}, {"pixels": WAVE * 0}),
        ({"pixels": WAVE}, {}),
        ({}, {"pixels": WAVE}),
        ({"clip_codes": np.eye(3)}, {"clip_codes": np.zeros((3, 3))}),
        ({"text": "a"}, {"text": "a "}),
    ],
)
def test_a_fault_differs_even_in_16_bits(mine, theirs):
    assert statuses(mine, theirs, SIXTEEN_BITS) == {Status.DIFFERS}


def test_the_sample_that_the_official_cut_may_leave_is_no_difference():
    assert statuses({"audio": WAVE[1:]}, {"audio": WAVE}) == {Status.PASSED}


def test_rounding_is_excused_only_in_16_bits_and_both_sides_files_are_saved(tmp_path):
    case = cases.Case("a", "speak", "", {})
    sample = cases.Case("b", "image", "", {}, judged=False)
    mine = side(OURS, "speech", "", tmp_path / "work", [case, sample])
    theirs = replace(mine, name=OFFICIAL)
    for each, scale in ((mine, 0.505), (theirs, 0.5)):
        np.savez(each.file(case, "npz"), audio=WAVE * scale, sample_rate=8000, fallbacks="")
        np.savez(each.file(sample, "npz"), pixels=np.full((3, 2, 4), 4 * scale), fallbacks="")
    for dtype, status in (("float32", Status.DIFFERS), ("bfloat16", Status.PASSED)):
        judge_sides(replace(mine, dtype=dtype), theirs, tmp_path, report := Report(""))
        assert [finding.status for finding in report.findings] == [status, Status.NOT_JUDGED]
    for name in (OURS, OFFICIAL):
        with wave.open(str(tmp_path / f"a-{name}.wav")) as file:
            assert (file.getframerate(), file.getnframes()) == (8000, 100)
        with Image.open(tmp_path / f"b-{name}.png") as picture:
            assert (picture.size, picture.getpixel((0, 0))) == ((4, 2), (255, 255, 255))
