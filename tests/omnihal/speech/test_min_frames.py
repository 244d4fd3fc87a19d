"""Speech does not end while some of its text is unread."""

import numpy as np
import pytest

import omnihal
from omnihal.models.families import open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.speech_cases import ALL_CASES, BASE, SHORT_CLIP, golden

OPENING = "The doctor rang this morning, and she said"
TAKE, DO_NOT_TAKE = f"{OPENING} take the pills.", f"{OPENING} do NOT take the pills."
ENCODE = open_processor(Checkpoint.find(BASE), False).layout.encode
CLIP_FRAMES = len(golden(ALL_CASES["base_icl_text_longer"])["ref_codes"])


def clone(ref_text=None, seed=3):
    return {"ref_audio": SHORT_CLIP, "ref_text": ref_text, "x_vector_only_mode": not ref_text, "seed": seed}


def test_only_the_official_rule_says_opposite_texts_alike(base):
    first, second = (base.speak(text, **clone(), min_frames=2) for text in (TAKE, DO_NOT_TAKE))
    assert first.finish_reason == "stop" and np.array_equal(first.codes, second.codes)
    first, second = (base.speak(text, **clone()) for text in (TAKE, DO_NOT_TAKE))
    assert first.finish_reason == "stop" and not np.array_equal(first.codes, second.codes)


@pytest.mark.parametrize(("ref_text", "seed"), [(None, 4), ("Hi.", 4), (OPENING, 7)])
def test_whole_or_live_a_clone_may_end_once_its_transcript_and_text_are_read(base, ref_text, seed):
    options = clone(ref_text, seed)
    # The prompt holds one token, and one for each frame of the clip. The end-of-text mark is one more.
    unread = len(ENCODE(TAKE)) + (len(ENCODE(ref_text)) - CLIP_FRAMES if ref_text else 0)
    expected = base.speak(TAKE, **options, min_frames=unread).codes
    assert len(base.speak(TAKE, **options, min_frames=2).codes) < unread <= len(expected)
    for text in (TAKE, (f"{word} " for word in TAKE.split())):
        speech = base.speak(text, **options)
        assert speech.finish_reason == "stop" and np.array_equal(speech.codes, expected)


def test_text_that_is_all_in_the_prompt_keeps_the_official_rule(base):
    options = clone() | {"non_streaming_mode": True}
    default, official = base.speak(TAKE, **options), base.speak(TAKE, **options, min_frames=2)
    np.testing.assert_array_equal(default.codes, official.codes)


@pytest.mark.usefixtures("short_parts")
def test_min_frames_lifts_the_bound_that_follows_the_text_but_not_max_frames(base):
    assert len(base.speak("Hi.", **clone(), min_frames=20).codes) >= 20
    cut = base.speak("Hi.", **clone(), min_frames=20, max_frames=4)
    assert (len(cut.codes), cut.finish_reason) == (4, "length")


@pytest.mark.parametrize("value", [0, -1, 2.5, "2"])
def test_a_bad_min_frames_is_refused(base, value):
    with pytest.raises(omnihal.InvalidRequest, match="min_frames must be an integer from 1"):
        base.speak("Hi.", **clone(), min_frames=value)
