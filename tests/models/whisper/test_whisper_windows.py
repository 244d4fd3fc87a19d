"""What a transcription makes of the decoder's outputs, and of whole recordings."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import omnihal
from ci.compare.word_errors import word_errors
from omnihal.audio.file import audio_writer
from omnihal.cli import run
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.whisper import SIZES
from omnihal.models.whisper.rules import CERTAIN, CHANCE, DETECT, NO_SPEECH, ROW_WIDTH, TAGS, TOKEN
from omnihal.runtime.messages import Output
from omnihal.runtime.worker.caller import complete
from tests.spoken import RATE, say, syllables, whisper_folder

PROCESSOR = open_processor(find_checkpoint("tiny-whisper", True), True)
VOCABULARY = PROCESSOR.model_config.vocabulary
WINDOW = PROCESSOR.window(syllables(6))


def reply(*parts, logprob=-0.1, no_speech=0.0, reason="stop"):
    """A number is a timestamp in seconds."""
    ids = []
    for part in parts:
        ids += (
            [ord(c) - 32 for c in part]
            if isinstance(part, str)
            else [VOCABULARY.first_time + round(50 * part)]
        )
    rows = np.zeros((len(ids) + (reason == "stop"), ROW_WIDTH), np.int64)
    rows[:, TOKEN] = [*ids, VOCABULARY.stop][: len(rows)]
    rows[:, CHANCE], rows[:, NO_SPEECH] = math.exp(logprob) * CERTAIN, no_speech * CERTAIN
    return Output(0, rows, finish_reason=reason)


def hear(*replies, timestamps=False):
    """The segments of a last window that starts at 100 s, and the seconds that are done."""
    transcription = PROCESSOR.transcription({"language": "en", "timestamps": timestamps}, 48)
    transcription, waiting = replace(transcription, temperatures=(0, 0.5, 1)), list(replies)

    async def decode(request):
        output, tags = waiting.pop(0), np.count_nonzero(request.prompt.inputs[-1, TAGS:])
        return replace(output, ids=np.concatenate([output.ids[:1].repeat(tags, 0), output.ids]))

    heard = complete(transcription.hear(WINDOW, 100 * RATE, True, decode))
    assert not waiting
    return [(each.start, each.end, each.text) for each in heard.segments], heard.samples / RATE


@pytest.mark.parametrize(
    ("parts", "segments", "done"),
    [
        ((0, "a", 2, 2.5, "b", 4), [(100, 102, "a"), (102.5, 104, "b")], 6),
        ((0, "a", 2, 2, "cut of"), [(100, 102, "a")], 2),
        ((0, "a", 2, 2), [(100, 102, "a")], 2),
        ((1, "never closed"), [(101, 106, "never closed")], 6),
        ((0, "a", 6.5, 6.5, "after the end", 7), [(100, 106, "a")], 6),
        ((), [], 6),
    ],
)
def test_timestamps_cut_segments_and_an_open_one_is_heard_again(parts, segments, done):
    assert hear(reply(*parts), timestamps=True) == (segments, done)


def test_a_loop_is_tried_again_and_stands_only_if_nothing_better_comes():
    loop, wild = reply("la " * 40), reply("Xq zv.", logprob=-3)
    assert hear(loop, wild, reply("Hello."))[0] == [(100, 106, "Hello.")]
    assert hear(loop, wild, reply("lo " * 40))[0] == [(100, 106, "la " * 40)]


def test_text_that_outgrows_the_context_goes_on_from_a_timestamp():
    timed = reply(0, "One.", 3, 3, "Tw", reason="length")
    assert hear(reply("One. Tw", reason="length"), timed) == ([(100, 103, "One.")], 3)


def test_the_model_may_say_that_a_sound_is_no_speech():
    assert hear(reply("Thanks for watching!", no_speech=0.7, logprob=-1.2)) == ([], 6)
    assert hear(reply("Thank you.", no_speech=0.9, logprob=-0.5)) == ([], 6)
    assert hear(reply("A whole clear sentence.", no_speech=0.9, logprob=-0.5))[0]


def test_a_loop_over_music_gives_no_text():
    assert hear(*[reply("la " * 40, no_speech=0.9)] * 3) == ([], 6)


@pytest.mark.parametrize("doubt", [{"logprob": -2}, {"no_speech": 0.7}])
def test_only_clear_speech_settles_the_language(doubt):
    transcription, asked = PROCESSOR.transcription({}, 48), []
    for index, scores in [(5, doubt), (2, {}), (2, doubt), (2, {})]:

        async def decode(request, index=index, scores=scores):
            asked.append(request.prompt.inputs[-1, TAGS])
            output = reply("   Some words, maybe.", **scores)
            output.ids[0, TOKEN] = VOCABULARY.languages[index]
            return output

        complete(transcription.hear(WINDOW, 0, True, decode))
    assert asked == [DETECT, DETECT, *[VOCABULARY.languages[2]] * 2] and transcription.language == "de"


def test_an_english_only_model_gets_no_language_and_no_task(tmp_path):
    ids = {"vocab_size": 51_864, "eos_token_id": 50_256, "decoder_start_token_id": 50_257}
    config = SIZES["openai/whisper-large-v3-turbo"]["config.json"] | ids
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = open_processor(find_checkpoint(tmp_path, True), True)
    (row,) = processor.transcription({}, 448).request(WINDOW).prompt.inputs
    assert [row[TOKEN], *row[TAGS:]] == [50_257, 50_362, 0, 0]
    with pytest.raises(omnihal.InvalidRequest, match=r"this model has: en$"):
        processor.transcription({"language": "de"}, 448)


@pytest.mark.slow
def test_real_speech_across_windows_is_heard_once_and_on_time():
    said = [
        "Good morning, and welcome on board. ",
        "The crossing takes about three hours, and the weather is fine today. ",
        "On the left side you will soon see the old castle, which was built many hundred years ago. ",
        "A king lived there with his family, and today it is a museum. ",
        "On the right side there is a small island with a white house. Nobody lives there in the winter. ",
        "When we arrive, the train to the city will be waiting at the station. ",
        "You do not need a new ticket. ",
        "Thank you very much, and good night.",
    ]
    clips = [say(text)[0] for text in said]
    audio = np.concatenate(
        [np.zeros(20 * RATE), *clips[:-1], np.zeros(45 * RATE), clips[-1]], dtype=np.float32
    )
    assert sum(map(len, clips[:-1])) > 30 * RATE
    with omnihal.load(whisper_folder(), device="cpu") as model:
        transcript = model.transcribe(audio + np.random.default_rng(0).normal(0, 0.001, len(audio)))
    wrong, words = word_errors("".join(said), transcript.text)
    assert wrong <= 0.05 * words and transcript.language == "en"
    assert transcript.segments[0].start == pytest.approx(20, abs=1)
    assert transcript.segments[-1].start == pytest.approx((len(audio) - len(clips[-1])) / RATE, abs=1)


@pytest.mark.slow
def test_a_voice_is_saved_with_the_words_that_real_weights_hear(tmp_path):
    with audio_writer(clip := tmp_path / "me.flac", RATE) as write:
        write(say("Thank you very much.")[0])
    flags = ["--transcriber", str(whisper_folder()), "--voices-dir", str(tmp_path)]
    assert run(["voices", "add", "me", str(clip), *flags]) == 0
    assert word_errors("Thank you very much.", omnihal.Voices(tmp_path).get("me").ref_text) == (0, 4)
