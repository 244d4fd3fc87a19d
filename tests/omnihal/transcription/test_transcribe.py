"""`transcribe`, with random weights: what it takes, what it refuses, and how it goes through a recording."""

import asyncio
import io
import json
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import omnihal
from omnihal import InvalidRequest, Segment, Transcript
from omnihal.audio import wav
from omnihal.audio.file import audio_writer
from omnihal.audio.recording import MOST_READERS, read_recording
from omnihal.cli import run
from omnihal.runtime.worker.pools import offload
from tests import speech_cases
from tests.spoken import RATE, syllables

SHORT = {"max_tokens": 6}
PCM = (syllables(2) * 32768).astype("<i2")
FILE = wav.header(RATE, PCM.nbytes) + PCM.tobytes()


@pytest.fixture(scope="module")
def model():
    with omnihal.load("tiny-whisper", device="cpu", random_weights=True, max_batch=2) as model:
        yield model


def test_every_form_of_a_recording_gives_the_same_transcript(model, tmp_path):
    (path := tmp_path / "ä b.wav").write_bytes(FILE)
    floats = PCM.astype(np.float32) / 32768
    tagged = b"ID3\3\0\0\0\0\0\2ab" + FILE
    expected = model.transcribe((PCM, RATE), **SHORT)
    assert expected.text and expected.duration == 2 and expected.language in model.languages
    stereo = torch.from_numpy(np.stack([floats, floats]))
    for audio in (floats, (stereo, RATE), path, tagged, io.BytesIO(FILE)):
        assert model.transcribe(audio, **SHORT) == expected
    assert asyncio.run(model.aio.transcribe(str(path), **SHORT)) == expected


def test_a_long_spoken_turn_does_not_wait_for_files_that_are_being_decoded(model):
    async def hear():
        done = threading.Event()
        files = asyncio.gather(*(offload("recordings", done.wait) for _ in range(MOST_READERS)))
        try:
            return await asyncio.wait_for(model.aio.transcribe((np.zeros(11 * RATE), RATE)), 30)
        finally:
            done.set()
            await files

    assert asyncio.run(hear()).duration == 11


@pytest.mark.slow
def test_a_long_file_is_read_whole_in_flat_memory(tmp_path):
    def peak(minutes):
        with audio_writer(path := tmp_path / f"{minutes}.wav", 8000) as write:
            for minute in range(minutes):
                write(np.full(60 * 8000, minute / 64, np.float32))
        tracemalloc.start()
        try:
            recording = read_recording(path, 8000)
            most = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert recording.samples == minutes * 60 * 8000
        assert recording.read(recording.samples - 60 * 8000 - 1, 2).tolist() == [
            (minutes - 2) / 64,
            (minutes - 1) / 64,
        ]
        return most

    assert peak(10) < 1.1 * peak(5)
    with pytest.raises(InvalidRequest, match=r"over 0\.1 hours long"):
        read_recording(tmp_path / "10.wav", 8000, most_seconds=360)
    assert read_recording(FILE, RATE).samples == len(PCM)


def noise(seconds, slope):
    spectrum = np.fft.rfft(np.random.default_rng(slope).normal(size=seconds * RATE))
    shaped = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(seconds * RATE, 1 / RATE), 20) ** (slope / 2))
    return 0.1 * shaped / shaped.std()


@pytest.mark.parametrize(
    "audio",
    [
        np.zeros(0),
        np.ones(1),
        np.zeros(65 * RATE),
        np.full(RATE, 0.3),
        np.random.default_rng(0).integers(-1, 2, 5 * RATE, np.int16),
        noise(35, 0),
        noise(35, 1),
        noise(35, 2),
        0.2 * np.sign(np.sin(2 * np.pi * 50 * np.arange(9 * RATE) / RATE)),
        np.concatenate([np.zeros(RATE), noise(4, 1), np.zeros(RATE)]),
        noise(9, 0) * np.linspace(0, 1, 9 * RATE),
    ],
    ids=["empty", "sample", "silence", "offset", "dither", "white", "pink", "brown", "hum", "burst", "fade"],
)
def test_silence_and_steady_noise_give_no_text(model, audio):
    transcript = model.transcribe((audio, RATE))
    assert transcript == Transcript("", None, (), len(audio) / RATE)


def test_a_stream_follows_the_recording_and_joins_into_the_transcript(model):
    audio = np.concatenate([syllables(2), np.zeros(70 * RATE), syllables(2)])
    chunks = list(model.stream_transcript(audio, language="German", **SHORT))
    positions, transcript = [chunk.position for chunk in chunks], chunks[-1].transcript
    assert positions == sorted(set(positions)) and positions[-1] == transcript.duration == 74
    assert "".join(chunk.text for chunk in chunks) == transcript.text and transcript.language == "de"
    assert transcript.segments[0].start <= 1 and 71 <= transcript.segments[-1].start < 74


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (FILE, {"language": "klingon"}, "unknown language 'klingon'; this model has: af, am"),
        (FILE, {"beam_size": 5}, "unknown option 'beam_size'"),
        (FILE, {"timestamps": "word"}, "timestamps must be True or False"),
        (FILE, {"prompt": "a" * 20_000}, "prompt has 20000 characters"),
        (FILE[:-9000], {}, "the recording is truncated or damaged"),
        (b"", {}, "the recording is empty"),
        (b"Chapter one.", {}, "the recording is not audio in a known format"),
        ("missing.wav", {}, "cannot read the recording 'missing.wav': there is no such file"),
        (io.StringIO("a"), {}, "open as text"),
        (None, {}, "the recording must be a path"),
        ((PCM.astype(float), RATE), {}, "scale float samples"),
        ((np.full(9, np.nan), RATE), {}, "NaN"),
        ((PCM, 16), {}, "sample rate is 16 Hz"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(model, audio, options, message):
    with pytest.raises(InvalidRequest, match=message):
        model.transcribe(audio, **options)


@pytest.mark.parametrize("level", [1, 2])
def test_it_hears_the_same_after_a_sleep(model, level):
    before = model.transcribe(FILE, **SHORT)
    model.sleep(level)
    with pytest.raises(omnihal.Asleep):
        model.transcribe(FILE)
    model.wake()
    assert model.transcribe(FILE, **SHORT) == before


def test_subtitles_keep_any_text_in_its_cue(tmp_path):
    segment = Segment(3599.9996, 3725.5, " a <b>\n\n--> é", (), 0, 0, 0, 0)
    transcript = Transcript("é", "fr", (segment,), 4000)
    for name in ("a.srt", "a.VTT", "a.txt", "a.json"):
        transcript.save(tmp_path / name)
    srt, vtt, text, data = (
        (tmp_path / f"a.{end}").read_text("utf-8") for end in ("srt", "VTT", "txt", "json")
    )
    assert srt == "1\n01:00:00,000 --> 01:02:05,500\na <b> -> é\n\n"
    assert vtt == "WEBVTT\n\n01:00:00.000 --> 01:02:05.500\na &lt;b&gt; --&gt; é\n\n"
    assert (text, json.loads(data)["segments"][0]["end"]) == ("é\n", 3725.5)


def test_the_command_prints_text_or_writes_subtitles(model, tmp_path, capsys):
    (audio := tmp_path / "talk.wav").write_bytes(FILE)
    flags = ["--device", "cpu", "--random-weights", "--max-tokens", "6"]
    command = ["transcribe", "tiny-whisper", str(audio), *flags]
    assert run(command) == 0
    assert capsys.readouterr().out == model.transcribe(FILE, **SHORT).text + "\n"
    assert run([*command, "-o", str(tmp_path / "talk.srt")]) == 0
    model.transcribe(FILE, timestamps=True, **SHORT).save(tmp_path / "expected.srt")
    assert (tmp_path / "talk.srt").read_text() == (tmp_path / "expected.srt").read_text() != ""
    assert run([*command, "-o", str(audio)]) == 2
    assert audio.read_bytes() == FILE


def test_a_clone_takes_its_words_from_the_transcriber(model):
    options = {"ref_audio": FILE, "max_frames": 2, "temperature": 0}
    with omnihal.load(speech_cases.BASE, device="cpu", max_batch=2, max_context=512) as speaker:
        expected = speaker.speak("Hello.", ref_text=model.transcribe(FILE).text, **options)
        cloned = speaker.speak("Hello.", transcriber=model, **options)
        heard = model.stats().generated_tokens
        again = asyncio.run(speaker.aio.speak("Hello.", transcriber=model, **options))
        for speech in (cloned, again):
            assert (speech.prompt_tokens, speech.codes.tolist()) == (
                expected.prompt_tokens,
                expected.codes.tolist(),
            )
        assert model.stats().generated_tokens == heard
        with pytest.raises(InvalidRequest, match="hears no words"):
            speaker.speak("Hello.", ref_audio=(noise(2, 1), RATE), transcriber=model)
        with pytest.raises(InvalidRequest, match="transcriber must be a loaded model that transcribes"):
            speaker.speak("Hello.", transcriber=speaker, **options)
