"""The transcription routes, through OpenAI's client, on a server that also clones voices."""

import base64

import pytest

pytest.importorskip("fastapi")

import openai

from omnihal.audio import wav
from tests import speech_cases
from tests.servers import hosted
from tests.spoken import RATE, syllables

SAMPLES = syllables(2)
FILE = ("a.wav", wav.header(RATE, SAMPLES.nbytes, dtype="<f4") + SAMPLES.tobytes())
SHORT = {"extra_body": {"max_tokens": 6}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    own = {"tiny-whisper": {"random_weights": True}, str(speech_cases.BASE): {"max_context": 256}}
    models, load = (
        [speech_cases.BASE, "tiny-whisper"],
        {"graphs": False, "prefill_chunk": 16, "max_context": None},
    )
    with hosted(models, tmp_path_factory.mktemp("voices"), load, model_settings=own) as server:
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"{server.http.base_url}/v1"
        with openai.OpenAI(base_url=url, api_key="k", max_retries=0, http_client=direct) as client:
            server.audio, server.whisper = client.audio, server.state.supervisor.models[1]
            yield server


def test_each_format_holds_the_librarys_transcript(server, tmp_path):
    def ask(**fields):
        return server.audio.transcriptions.create(file=FILE, model="whisper-1", **SHORT, **fields)

    plain, timed = (server.whisper.transcribe(FILE[1], timestamps=on, max_tokens=6) for on in (False, True))
    assert (ask().text, ask(response_format="text")) == (plain.text, plain.text + "\n")
    for format in ("srt", "vtt"):
        timed.save(path := tmp_path / f"a.{format}")
        assert ask(response_format=format) == path.read_text()
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.duration, verbose.usage.seconds, verbose.text) == (2, 2, timed.text)
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [
        (s.start, s.end, s.text) for s in timed.segments
    ]
    *deltas, done = ask(stream=True)
    assert "".join(each.delta for each in deltas) == done.text == plain.text != ""


def test_the_options_reach_the_model(server):
    options = {"prompt": "123", "temperature": 0.9}
    expected = server.whisper.transcribe(FILE[1], translate=True, timestamps=True, seed=3, **options)
    reply = server.audio.translations.create(
        file=FILE, model="whisper-1", response_format="verbose_json", extra_body={"seed": 3}, **options
    )
    assert (reply.language, reply.segments[0].avg_logprob) == ("english", expected.segments[0].avg_logprob)
    for model in ("tiny-whisper", "gpt-transcribe", "gpt-4o-mini-transcribe-2025-12-15"):
        reply = server.audio.transcriptions.create(file=FILE, model=model, languages=["pt-BR"], **SHORT)
        assert reply.languages[0].code == "pt"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"timestamp_granularities": ["word"], "response_format": "verbose_json"}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"include": ["logprobs"]}, "include"),
        ({"known_speaker_names": ["a"]}, "known_speaker_names"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"languages": ["en", "de"]}, "languages"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"language": "xx"}, "language"),
        ({"temperature": -1}, "temperature"),
        ({"file": ("a.wav", b"Not audio."), "stream": True}, "file"),
        ({"model": str(speech_cases.BASE)}, "model"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.audio.transcriptions.create(**{"file": FILE, "model": "whisper-1"} | fields)
    assert refusal.value.param == param
    assert server.state.admitted == 0


def test_a_body_without_an_upload_is_refused(server):
    reply = server.http.post("/v1/audio/transcriptions", json={"file": "a.wav"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")


def test_a_clone_needs_no_ref_text(server):
    words, clip = server.whisper.transcribe(FILE[1]).text, base64.b64encode(FILE[1]).decode()
    body = {"input": "Hi.", "ref_audio": f"data:audio/wav;base64,{clip}", "seed": 1, "max_frames": 2}
    without, given = (
        server.http.post("/v1/audio/speech", json=body | more) for more in ({}, {"ref_text": words})
    )
    assert without.raise_for_status().content == given.content
    saved = server.http.post("/v1/audio/voices", data={"name": "ada"}, files={"audio_sample": FILE})
    assert saved.json()["ref_text"] == words
