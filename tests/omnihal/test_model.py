"""The Python interface, as a user meets it."""

import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import omnihal
from tests.engines import record_schedules
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import SMOLLM, smollm_folder


@pytest.fixture(scope="module")
def writer(target):
    with omnihal.load("tiny-text", **target, dtype="float32", random_weights=True, max_context=4096) as model:
        yield model


@pytest.fixture(scope="module")
def speaker():
    with omnihal.load(CUSTOM_VOICE, device="cpu", max_context=100) as model:
        yield model


def test_every_exported_name_exists_and_every_error_derives_from_error():
    exported = [getattr(omnihal, name) for name in omnihal.__all__]
    errors = [item for item in exported if isinstance(item, type) and issubclass(item, Exception)]
    assert len(errors) > 1 and all(issubclass(error, omnihal.Error) for error in errors)


def test_a_real_model_answers_whole_and_streamed():
    smollm_folder()
    with omnihal.load(SMOLLM, device="cpu") as model:
        whole = model.generate("What is the capital of France?")
        chunks = list(model.stream_text("What is the capital of France?"))
        past = model.generate("What is the capital of France?", ignore_eos=True, max_tokens=len(chunks) + 1)
    assert (whole.text, whole.finish_reason, whole.token_ids[-1]) == (
        "The capital of France is Paris.",
        "stop",
        2,
    )
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [id for chunk in chunks for id in chunk.token_ids] == whole.token_ids == past.token_ids[:-1]


@pytest.mark.heavy
def test_calls_from_many_threads_are_batched_and_keep_their_own_results(writer, monkeypatch):
    def call(seed):
        return writer.generate([seed], max_tokens=40, temperature=1.0, seed=seed).token_ids

    expected, schedules = [call(seed) for seed in range(4)], record_schedules(monkeypatch)
    company = writer.stream_text([9])
    next(company)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == expected
    company.close()
    assert max(len(decodes) for decodes, _ in schedules) > 1


def test_closing_a_stream_cancels_its_request(writer):
    stream = writer.stream_text("Hi")
    next(stream)
    assert writer.stats().free_pages < writer.stats().total_pages
    stream.close()
    stats = writer.stats()
    assert stats.free_pages == stats.total_pages


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (None, {}, "the prompt must be a string"),
        ([1] * 4096, {}, "4096 tokens, and the context of 4096"),
        ([1] * 50_000, {}, "shorten it$"),
        ([512], {}, "a token id must be an integer from 0 to 511"),
        (["Hi"], {}, "a token id must be an integer"),
        ([{"role": "user"}], {}, "'role' and 'content'"),
        ("Hi", {"max_tokens": 0}, "max_tokens must be"),
        ("Hi", {"max_new_tokens": 5}, "unknown option 'max_new_tokens'.*max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_at_the_call_and_the_next_is_served(writer, prompt, options, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        writer.stream_text(prompt, **options)
    assert len(writer.generate("Hi", max_tokens=1).token_ids) == 1


@pytest.mark.parametrize(
    ("text", "voice", "cause"),
    [("Hi", "ryna", "unknown voice"), ("", "ryan", "is empty"), ("1" * 100, "ryan", "context of 100")],
)
def test_bad_speech_is_refused_and_the_next_is_served(speaker, text, voice, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        speaker.speak(text, voice=voice)
    assert speaker.speak("Hi", max_frames=1).codes.shape == (1, 16)


def test_the_wrong_kind_of_call_names_the_right_one(writer, speaker):
    with pytest.raises(omnihal.InvalidRequest, match="use generate"):
        writer.speak("Hi")
    with pytest.raises(omnihal.InvalidRequest, match="use speak"):
        speaker.generate("Hi")


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("./no/such/folder", {}, "there is no folder './no/such/folder'"),
        ("tiny-text", {}, "set random_weights"),
        (CUSTOM_VOICE / "config.json", {}, "is a file; give the folder"),
        (CUSTOM_VOICE, {"device": "tpu"}, "unknown device 'tpu'.*cpu, cuda"),
        (CUSTOM_VOICE, {"device": "cpu:3"}, "there is no cpu:3"),
        (CUSTOM_VOICE, {"max_context": 10**6}, "the model's is 32768"),
    ],
    ids=["path", "built-in", "file", "device", "index", "context"],
)
def test_a_bad_load_names_its_cause(model, settings, cause):
    with pytest.raises(omnihal.Error, match=cause):
        omnihal.load(model, **settings)


def test_save_writes_an_exact_wav_and_never_spoils_a_file(speaker, tmp_path):
    speech, path = speaker.speak("Hi", max_frames=2), tmp_path / "clip.wav"
    speech.save(path)
    with wave.open(str(path)) as file:
        assert (file.getframerate(), file.getnchannels(), file.getnframes()) == (24_000, 1, 3840)
        samples = np.frombuffer(file.readframes(3840), "<i2") / 32768
    np.testing.assert_allclose(samples, speech.audio, rtol=0, atol=1 / 32768)
    saved = path.read_bytes()
    with pytest.raises(TypeError):
        omnihal.Speech(None, 24_000, speech.codes, "stop").save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (saved, [path])
    with pytest.raises(omnihal.InvalidRequest, match=r"\.wav"):
        speech.save(tmp_path / "clip.txt")
    with pytest.raises(omnihal.InvalidRequest, match="must be a string or a Path"):
        speech.save(None)
