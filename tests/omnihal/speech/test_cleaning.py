"""Text as people have it is spoken as the clean text is."""

import asyncio
import random
import textwrap
import threading

import numpy as np
import pytest

import omnihal
from omnihal.speech.parts import spans

PROSE = (
    "The well-known ferry leaves the harbour at nine. It is back by five, says Mrs Anna Smith of London—who "
    "has sold twenty-one tickets since 1999. Her mother-in-law takes the long-term view! Is that so? Yes. "
) * 4


def parts(pieces):
    return "".join(span.text + "|" * span.ends_part for span in spans(pieces)).split("|")[:-1]


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        ("The ferry leaves  \r\n   at nine.", "The ferry leaves at nine."),
        ("IN NO EVENT UNLESS REQUIRED BY\nLAW", "IN NO EVENT UNLESS REQUIRED BY LAW"),
        ("He lives in\nLondon.", "He lives in London."),
        ("The ferry leaves at nine.\nIt is back by five.", "The ferry leaves at nine. It is back by five."),
        ("One.\n \n\n\f\tTwo.\u2029Three.", "One.\n\nTwo.\n\nThree."),
        ("10\u202f000\u00a0km,\tor  so", "10 000 km, or so"),
        ("har\u00adbour, har\u00ad\r\nbour\u200b, \ufb01ne, e\u2011mail", "harbour, harbour, fine, e-mail"),
        ("an ex-\nample of a har-\n  bour, to-\nday", "an example of a harbour, today"),
        ("a well-\nknown, self-\nevident x-\nray", "a well-known, self-evident x-ray"),
        ("my mother-in-\nlaw is twenty-\none", "my mother-in-law is twenty-one"),
        ("Anglo-\nSaxon, NATO-\nled, 1990-\n1995, 5-\nfold", "Anglo-Saxon, NATO-led, 1990-1995, 5-fold"),
        ("the INTER-\nNATIONAL one", "the INTERNATIONAL one"),
        ("we co-operate, and they co-\noperate", "we co-operate, and they co-operate"),
        ("the pre-\nand post-war col-\nor", "the pre- and post-war color"),
        ("Wir nehmen heute die-\nsen Ein-\nund Ausgang", "Wir nehmen heute diesen Ein- und Ausgang"),
        ("Ils viendront peut-\nêtre de-\nmain", "Ils viendront peut-être demain"),
        ("a dash—\nset close, and one -\nset open, or cut-", "a dash—set close, and one - set open, or cut-"),
        (
            "今天有2个人\n来喝茶，真热闹。胡同里有\n5\n1棵树。\n好。",
            "今天有2个人来喝茶，真热闹。胡同里有51棵树。好。",
        ),
        ("我们用 Python 和\nRust 写", "我们用 Python 和 Rust 写"),
        ("今日はいい天\n気ですね。", "今日はいい天気ですね。"),
        (
            "오늘은 날씨가 정말 좋아서 우리는 모두 함께 공원에\n갔습니다.",
            "오늘은 날씨가 정말 좋아서 우리는 모두 함께 공원에 갔습니다.",
        ),
    ],
)
def test_it_becomes_the_clean_text_whole_or_letter_by_letter(messy, clean):
    assert parts([messy]) == parts(messy) == parts([clean]) == [clean]


@pytest.mark.parametrize(
    "text",
    [
        "Chapter 1: The Long Road to the Sea\nIt was late.",
        "It rained for 5 days.\nThen it stopped!",
        "These are the things that you should bring:\n- a coat for the wind in the afternoon\n- tea",
        "第一章 渡口\n天色已晚。",
    ],
)
def test_a_line_break_that_was_meant_stays(text):
    assert parts([text]) == parts(text) == [text]


def test_every_width_of_wrapping_gives_the_same_parts():
    clean = parts([f"{PROSE}\n\n{PROSE}"])
    for width in range(32, 100, 3):
        assert parts(["\n\n".join([textwrap.fill(PROSE, width)] * 2)]) == clean


def test_the_result_does_not_depend_on_the_pieces():
    rng = random.Random(0)
    atoms = [*"-\n\n \r\u00ad.)字。—1Aﬁ", "well", "known", "-\n", "and", "- ", "x" * 40]
    for _ in range(100):
        text = "".join(rng.choices(atoms, k=rng.choice([6, 40, 400])))
        whole = parts([text])
        assert parts(text) == whole and all(part == part.strip() != "" for part in whole)


def test_the_speech_is_the_same(model):
    options = {"seed": 1, "max_frames": 4, "non_streaming_mode": True}
    clean = model.speak("The ferry leaves the harbour.", **options).codes
    messy = "The\u00a0fer\u00adry leaves\r\nthe har-\r\nbour."
    for text in (messy, iter(messy)):
        np.testing.assert_array_equal(model.speak(text, **options).codes, clean)


def test_a_tag_names_a_language(model):
    def codes(language):
        return model.speak("Hello.", language=language, seed=1, max_frames=4).codes.tolist()

    assert codes("en") == codes("en-US") == codes("en_GB") == codes("English") != codes("chinese")
    assert codes("zh") == codes("zh-Hans-CN") == codes("chinese")
    with pytest.raises(omnihal.InvalidRequest, match=r"unknown language 'tlh'.*english"):
        codes("tlh")


@pytest.mark.parametrize("text", ["An exam-\nple.", ["An exam-", " \r\n", "ple", "."], ["An exam-\nple"]])
def test_word_lists_are_not_read_on_the_event_loop(model, monkeypatch, text):
    threads = set()
    monkeypatch.setattr(
        "omnihal.speech.line_breaks._dictionary", lambda _: threads.add(threading.current_thread()) or ()
    )

    async def pieces():
        for piece in text:
            yield piece

    # With fewer frames than the text has tokens, live speech could end before the divided word is read.
    asyncio.run(model.aio.speak(text if isinstance(text, str) else pieces(), max_frames=12, seed=0))
    assert threads and threading.current_thread() not in threads
