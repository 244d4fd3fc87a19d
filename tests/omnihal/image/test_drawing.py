"""Drawing, asking about photos and sleeping, from Python and the command line."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import omnihal
from omnihal.cli import run
from omnihal.cli.image import ImageFlags
from omnihal.models.protocols.image import ImageOptions
from omnihal.plan import Plan
from tests.speech_cases import CUSTOM_VOICE

DATA = Path(__file__).parents[2] / "data/sensenova-u1"
TINY, PHOTO = str(DATA / "tiny-u1.5"), str(DATA / "inputs/a.png")
HOUSE, SMALL = "Draw a small house beside a boat.", {"size": (64, 32), "steps": 2, "seed": 5}


@pytest.fixture(scope="module")
def model():
    with omnihal.load(TINY, device="cpu", dtype="float32") as model:
        yield model


def command(name, *arguments):
    return run([name, TINY, "--device", "cpu", "--dtype", "float32", *map(str, arguments)])


def test_a_stream_reports_each_stage_and_ends_with_the_whole_calls_picture(model):
    options = SMALL | {"think": True, "steps": 4}
    whole, chunks = model.image(HOUSE, **options), list(model.stream_image(HOUSE, previews=1, **options))
    stages = [("think", 0)] * (len(chunks) - 5) + [("prefill", 0)] + [("denoise", n) for n in (1, 2, 3, 4)]
    assert [(chunk.stage, chunk.step) for chunk in chunks] == stages
    assert {chunk.steps for chunk in chunks} == {4}
    assert [chunk.preview.size for chunk in chunks if chunk.preview] == [(64, 32)]
    (picture,) = [chunk.picture for chunk in chunks if chunk.picture]
    assert picture is chunks[-1].picture
    assert "".join(chunk.thought for chunk in chunks) == picture.thought == whole.thought
    assert whole.thought.endswith("</think>") and (whole.seed, whole.prompt_tokens) == (5, 344)
    assert (whole.pixels.shape, whole.pixels.dtype) == ((3, 32, 64), np.float32)
    np.testing.assert_allclose(picture.pixels, whole.pixels, atol=2e-4)


def test_the_seed_that_was_drawn_repeats_the_picture(model):
    first, second = (model.image(HOUSE, **SMALL | {"seed": None}) for _ in range(2))
    assert first.seed != second.seed and first.thought is None
    again = model.image(HOUSE, **SMALL | {"seed": first.seed})
    np.testing.assert_allclose(again.pixels, first.pixels, atol=2e-4)


def test_a_stream_is_checked_at_once_and_closing_it_ends_its_request(model):
    with pytest.raises(omnihal.InvalidRequest, match="steps"):
        model.stream_image(HOUSE, steps=0)
    chunks = model.stream_image(HOUSE, **SMALL | {"steps": 200})
    next(chunks)
    chunks.close()
    stats = model.stats()
    assert (stats.running, stats.free_pages) == (0, stats.total_pages)


def test_a_reply_is_stripped_unless_it_follows_ids_or_a_constraint(model):
    whole = model.generate("Tell me about a round clock and a lamp.", stop="ed")
    chunks = model.stream_text("Tell me about a round clock and a lamp.", stop="ed")
    assert whole.text == "".join(chunk.text for chunk in chunks) == "b"  # It goes on " ed".
    assert model.generate("Hi", regex=" a ").text == " a "
    replies = [model.generate([id], max_tokens=1).text for id in range(300, 320)]
    assert any(reply.startswith(" ") for reply in replies)


def test_a_photo_has_no_tokens_to_score(model):
    scores = model.generate("Hi", images=PHOTO, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    unscored = [index for index, score in enumerate(scores) if score is None]
    first, last = unscored[1], unscored[-1]
    assert unscored == [0, *range(first, first + 10 * 7)]
    assert (scores[first - 1].token_id, scores[last + 1].token_id) == (587, 588)  # <img> and </img>


@pytest.mark.parametrize("level", [1, 2])
def test_asleep_it_refuses_at_the_call_and_awake_it_draws_as_before(model, level):
    before = model.image(HOUSE, **SMALL)
    model.sleep(level)
    assert model.asleep
    for call in (model.image, model.stream_image, model.generate, model.stream_text):
        with pytest.raises(omnihal.Asleep, match="wake"):
            call(HOUSE)
    model.wake()
    assert not model.asleep
    np.testing.assert_allclose(model.image(HOUSE, **SMALL).pixels, before.pixels, atol=2e-4)


def test_other_models_say_what_they_do(model):
    with pytest.raises(omnihal.InvalidRequest, match="does not speak"):
        model.speak("Hi.")
    writer = omnihal.load("tiny-text", random_weights=True, device="cpu")
    with writer, pytest.raises(omnihal.InvalidRequest, match=r"does not draw.*generate"):
        writer.stream_image(HOUSE)
    with omnihal.load(CUSTOM_VOICE, device="cpu", max_context=100) as speaker:
        with pytest.raises(omnihal.InvalidRequest, match=r"does not draw.*speak"):
            speaker.image(HOUSE)
        speaker.sleep()
        with pytest.raises(omnihal.Asleep):
            speaker.stream_speech("Hi.")


def test_every_option_but_previews_has_a_flag():
    assert set(ImageFlags().options()) == set(ImageOptions.__annotations__) - {"previews", "kv"}


def test_the_command_writes_what_python_draws_and_tells_the_seed_and_the_thought(
    model, tmp_path, monkeypatch, capsys
):
    @contextmanager
    def progress(message):
        yield shown.append

    shown, prompt, path = [], "Add a tall chair and a fox.", tmp_path / "out.png"
    monkeypatch.setitem(omnihal.cli.image.__globals__, "progress", progress)
    flags = ["--size", "64x32", "--steps", 2, "--think", "--cfg-interval", 0.1, 0.5, "--img-cfg-scale", 2]
    assert command("image", prompt, "-o", path, "--image", PHOTO, "--seed", 5, *flags) == 0
    options = {"think": True, "cfg_interval": (0.1, 0.5), "img_cfg_scale": 2, **SMALL}
    picture, printed = model.image(prompt, images=[PHOTO], **options), capsys.readouterr()
    with Image.open(path) as image:
        np.testing.assert_allclose(np.asarray(image, int), np.asarray(picture.image), atol=1)
    assert printed.out == ""
    assert printed.err == f"{picture.thought}\nomnihal: wrote 64x32 pixels to {path} on cpu, with seed 5\n"
    assert "Thinking: 2 tokens" in shown and shown[-3:] == [f"Drawing: {n} of 2 steps" for n in range(3)]


def test_generate_takes_a_photo(model, capsys):
    assert command("generate", "What is here?", "--image", PHOTO, "--max-tokens", 6) == 0
    seen, unseen = (model.generate("What is here?", images=it, max_tokens=6).text for it in ([PHOTO], None))
    assert capsys.readouterr().out == f"{seen}\n" and seen != unseen


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["image", "Hi", "-o", "out.gif"], "the formats are: .png, .jpg, .jpeg, .webp"),
        (["image", "Hi", "-o", "missing/out.png"], "there is no folder missing"),
        (["image", "Hi", "-o", "link.png"], "cannot write link.png"),
        (["image", "Hi"], "--output"),
        (["image", " ", "-o", "old.png"], "empty"),
        (["image", "Hi", "-o", "old.png", "--size", "big"], "--size must be WIDTHxHEIGHT"),
        (["image", "Hi", "-o", "old.png", "--size", "100x64"], "32"),
        (["image", "Hi", "-o", "old.png", "--cfg-norm", "most"], "cfg_norm"),
        (
            ["image", "Hi", "-o", "new.png", "--image", PHOTO, "--image", "old.png"],
            "'old.png' is not an image",
        ),
        (["image", "Hi", "-o", "old.png", "--image", "https://example.invalid/a.png"], "is a URL"),
        (["generate", "Hi", "--image", "missing.png"], "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_told_before_the_weights_are_fetched(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Plan, "download")
    Path("old.png").write_bytes(b"old")
    os.symlink("missing/out.png", "link.png")  # Not even root can write it.
    assert command(*arguments) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and len(printed.err.splitlines()) == 1 and cause in printed.err
    assert sorted(os.listdir()) == ["link.png", "old.png"] and Path("old.png").read_bytes() == b"old"
