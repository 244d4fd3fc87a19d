"""The image family against the official code."""

from contextlib import ExitStack

import numpy as np
import pytest

import omnihal
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.sensenova.denoiser import Denoiser
from tests.engines import drive
from tests.image_cases import (
    CASES,
    DATA,
    SMALL,
    TINY,
    TOLERANCE,
    assert_golden,
    call_of,
    draws,
    golden,
    settings_of,
)


@pytest.fixture(scope="module")
def model_for(target):
    models = {}

    def model_for(case):
        key = case["checkpoint"], case["lora"]
        if key not in models:
            settings = target | settings_of(case) | {"dtype": "float32", "strict": True}
            models[key] = stack.enter_context(omnihal.load(DATA / case["checkpoint"], **settings))
        return models[key]

    with ExitStack() as stack:
        yield model_for


@pytest.mark.parametrize(
    "name", [name if name == "u1_t2t" else pytest.param(name, marks=pytest.mark.heavy) for name in CASES]
)
def test_a_golden(model_for, name):
    model = model_for(CASES[name])
    assert_golden(model, CASES[name])
    stats = model.stats()
    assert stats.free_pages == stats.total_pages
    assert not (stats.graph_replays and stats.eager_decode_steps)


@pytest.mark.parametrize("name", CASES)
def test_the_prompts_and_the_schedule_are_the_official_ones(name):
    case = CASES[name]
    processor = open_processor(find_checkpoint(DATA / case["checkpoint"], False), False)
    (prompt, options), expected, tensors = call_of(case), case["expected"], golden(case)
    if draws(case):
        drawing = processor.drawing(prompt, options, None)
        prefixes = drawing.prefixes
        assert sum(len(step.branches) for step in drawing.steps) == expected["denoise_forwards"]
        assert drawing.noise_scale == pytest.approx(expected["noise_scale"], abs=1e-6)
        assert [step.settings.time for step in drawing.steps] == pytest.approx(tensors["timesteps"][:-1])
    else:
        prefixes = [processor.request(prompt, options, 2048, False).prompt]
    stored = [tensors[key] for key in ("cond.ids", "img_cond.ids", "uncond.ids") if key in tensors]
    for prefix in prefixes:
        is_token = (prefix.keys == prefix.inputs)[:, 0]
        (ids,) = (ids for ids in stored if len(ids) == len(prefix))
        assert prefix.inputs[is_token, 0].tolist() == ids[is_token].tolist()
    assert len(prefixes[0]) == expected["prompt_tokens"]
    sizes = [[pixels.shape[1], pixels.shape[0]] for pixels in prefixes[0].blocks.values()]
    assert sizes == expected.get("input_sizes", [])
    if "cond.positions" in tensors:
        assert prefixes[0].positions.T.tolist() == tensors["cond.positions"].tolist()


@pytest.mark.parametrize("name", ["t2i_nonsquare", "edit_think"])
def test_the_first_pass_has_the_official_intermediates(name, monkeypatch):
    case, seen, forward = CASES[name], [], Denoiser.forward

    def spy(self, x, positions, *rest):
        seen.append((x, positions, forward(self, x, positions, *rest)))
        return seen[-1][2]

    monkeypatch.setattr(Denoiser, "forward", spy)
    prompt, options = call_of(case)
    with drive(TINY, {"device": "cpu"}, **SMALL) as driver:
        driver.run(drawing := driver.drawing(prompt, **options))
    embeds, positions, hidden = (tensor[: drawing.tokens].numpy() for tensor in seen[0])
    tensors, close = golden(case), {"rtol": 0, "atol": TOLERANCE["intermediate_atol"]}
    assert positions.T.tolist() == tensors["step0.positions"].tolist()
    np.testing.assert_allclose(embeds, tensors["step0.embeds"], **close)
    np.testing.assert_allclose(hidden, tensors["step0.hidden"], **close)


@pytest.mark.heavy
def test_bfloat16_stays_as_close_as_the_official_code_does(target):
    try:
        model = omnihal.load(TINY, **target, **SMALL, dtype="bfloat16", strict=True)
    except omnihal.DeviceUnavailable as error:
        pytest.skip(str(error))
    with model:
        for case in (CASES["t2i_nonsquare"], CASES["edit_two_images"]):
            (prompt, options), expected = call_of(case), golden(case)["image"]
            error = model.image(prompt, **options).pixels - expected
            assert np.linalg.norm(error) <= 0.06 * np.linalg.norm(expected)
