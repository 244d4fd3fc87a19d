"""The voice routes, on a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("av")
pytest.importorskip("openai")

import openai

from tests.omnihal.server.speech.clients import assert_golden, clip, data_url, fields, refusal, speak
from tests.speech_cases import ALL_CASES, LONG_CLIP, SHORT_CLIP


@pytest.fixture
def server(base_server):
    yield base_server
    for name in names(base_server):
        base_server.openai.audio.voices.delete(name)


def names(server):
    return [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]]


def upload(server, name, sample=SHORT_CLIP, **form):
    files = {"audio_sample": sample if isinstance(sample, bytes) else sample.read_bytes()}
    return server.http.post("/v1/audio/voices", data={"name": name, **form}, files=files)


def test_the_official_client_saves_a_voice_speaks_in_it_and_deletes_it(server):
    case, voices = ALL_CASES["base_icl_text_longer"], server.openai.audio.voices
    body = fields(case)
    del body["ref_audio"]
    extra = {"ref_text": body.pop("ref_text"), "speaker_description": "warm"}
    voice = voices.create(name="Ada", consent="c1", audio_sample=SHORT_CLIP, extra_body=extra)
    openai.types.audio.Voice.model_validate(voice.model_dump())
    assert voice.success and voice.voice["name"] == "Ada"
    (listed,) = server.http.get("/v1/audio/voices").json()["uploaded_voices"]
    assert (
        listed.items()
        >= {"name": "Ada", "consent": "c1", "file_size": SHORT_CLIP.stat().st_size, **extra}.items()
    )
    speech = server.openai.audio.speech.create(
        model=server.model, voice={"id": voice.id}, input=body.pop("input"), extra_body=body
    )
    assert_golden(case, speech.content)
    deleted = voices.delete(voice.id)
    assert (deleted.deleted, deleted.object, deleted.success) == (True, "audio.voice.deleted", True)
    assert refusal(speak(server, voice="Ada"))["param"] == "voice"
    with pytest.raises(openai.NotFoundError):
        voices.delete(voice.id)


def test_a_name_that_is_used_again_speaks_in_the_new_voice(server):
    short, long = (
        clip(server, ref_audio=data_url(x), x_vector_only_mode=True) for x in (SHORT_CLIP, LONG_CLIP)
    )
    upload(server, "ada")
    assert clip(server, voice="ada") == short != long
    server.http.delete("/v1/audio/voices/ada")
    upload(server, "ada", LONG_CLIP)
    assert clip(server, voice="ada") == long
    upload(server, "ADA", replace="true")
    assert clip(server, voice="ada") == short


@pytest.mark.parametrize("name", ["alloy", "Nova", "default"])
def test_no_upload_chooses_how_a_stock_name_sounds(server, name):
    upload(server, "ada")
    assert "--voice-alias" in refusal(upload(server, name))["message"]
    error = refusal(speak(server, voice=name))
    assert error["param"] == "voice" and f"--voice-alias {name.lower()}=" in error["message"]


@pytest.mark.parametrize("name", ["../x", "a/b c", "100%25?#", "声音 <b>", "/etc/x"])
def test_an_odd_name_is_only_a_name(server, name):
    assert upload(server, name).json()["id"] == name
    assert names(server) == [name]
    clip(server, voice=name, max_frames=1)
    server.openai.audio.voices.delete(name)
    assert names(server) == []


def test_of_two_uploads_of_one_name_one_is_kept_and_the_other_is_told(server):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda sample: upload(server, "ada", sample), (SHORT_CLIP, LONG_CLIP)))
    kept, refused = sorted(replies, key=lambda reply: reply.status_code)
    assert refusal(refused, 409)["code"] == "voice_exists" and refused.headers["x-should-retry"] == "false"
    assert server.http.get("/v1/audio/voices").json()["uploaded_voices"] == [kept.json()["voice"]]


def test_what_is_no_voice_is_refused_and_not_saved(server, custom_voice_server):
    error = refusal(upload(server, "ada", b"not audio"))
    assert "not audio" in error["message"] and error["param"] == "audio_sample"
    assert refusal(upload(server, "a" * 101))["param"] == "name"
    assert refusal(upload(server, ".."))["param"] == "name"
    assert refusal(upload(server, "ada", speaker_embedding="[1]"))["param"] == "speaker_embedding"
    assert "Base" in refusal(upload(custom_voice_server, "ada"))["message"]
    with pytest.raises(openai.BadRequestError, match="audio_sample"):
        server.openai.audio.voices.create(name="ada", type="prompt", prompt="A low voice.")
    assert names(server) == []
