"""`POST /v1/audio/speech` and the batch route, on a real server."""

import base64
import struct

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("av")
pytest.importorskip("openai")

import httpx

from tests.omnihal.server.speech.clients import (
    ENDLESS,
    FRAME,
    LONG_TEXT,
    assert_golden,
    clip,
    data_url,
    decode,
    events,
    fields,
    refusal,
    speak,
)
from tests.speech_cases import ALL_CASES, LONG_CLIP, SHORT_CLIP

FERRY = ALL_CASES["cv_english_eos"]
MEDIA_TYPES = {"wav": "wav", "pcm": "pcm", "flac": "flac", "mp3": "mpeg", "opus": "ogg", "aac": "aac"}


@pytest.fixture
def server(custom_voice_server):
    return custom_voice_server


def official(server, **arguments):
    arguments = {"model": "gpt-4o-mini-tts", "voice": "alloy", "input": "Take bus 9 home."} | arguments
    extra = {"seed": 1, "max_frames": 6, "ignore_eos": True} | arguments.pop("extra_body", {})
    return server.openai.audio.speech.with_streaming_response.create(**arguments, extra_body=extra)


@pytest.mark.parametrize("format", MEDIA_TYPES)
def test_a_format_lasts_as_long_whole_streamed_and_as_events(server, format):
    clips = []
    for way in ({}, {"stream_format": "audio"}):
        with official(server, response_format=format, **way) as response:
            assert response.headers["content-type"] == f"audio/{MEDIA_TYPES[format]}"
            assert ("content-length" in response.headers) == (not way and format != "pcm")
            clips.append(response.read())
    with official(server, response_format=format, stream_format="sse") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *deltas, done = events(response.text())
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"} and len(deltas) > 1
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "length")
    assert done["usage"]["output_tokens"] == 6 < done["usage"]["total_tokens"]
    clips.append(b"".join(base64.b64decode(delta["audio"]) for delta in deltas))
    padding = 2304 if format in ("mp3", "aac") else 0  # These streams cannot state their codec's delay.
    for audio, rate in (decode(each, format) for each in clips):
        assert 0 <= len(audio) * 24_000 / rate - 6 * FRAME <= padding
        assert audio.std() > 0.05


def test_a_wav_has_one_header_whose_sizes_are_exact_unless_it_is_streamed(server):
    whole, streamed = clip(server), clip(server, stream=True)
    assert whole.count(b"RIFF") == streamed.count(b"RIFF") == 1
    assert struct.unpack_from("<I32xI", whole, 4) == (len(whole) - 8, len(whole) - 44)
    assert struct.unpack_from("<I32xI", streamed, 4) == (0xFFFFFFFF, 0xFFFFFFFF)


@pytest.mark.parametrize(
    "name", ["cv_english_eos", "cv_auto_streaming_max", "cv_dialect_speaker_english_instruct"]
)
def test_the_official_arguments_give_the_official_audio(server, name):
    case = ALL_CASES[name]
    response = server.http.post("/v1/audio/speech", json=fields(case))
    assert_golden(case, response.content)
    assert response.headers["x-finish-reason"] == {"eos": "stop"}.get(case["expect"]["stop"], "length")
    assert response.headers["x-completion-tokens"] == str(case["expect"]["frames"])


@pytest.mark.parametrize("name", ["base_xvector_auto", "base_icl_codes_longer"])
def test_a_data_url_clones_past_the_voice_that_a_client_must_send(base_server, name):
    body = fields(ALL_CASES[name]) | {"voice": "alloy", "task_type": "Base"}
    if "ref_text" in body:
        body["references"] = [{"audio_path": body.pop("ref_audio"), "text": body.pop("ref_text")}]
    assert_golden(ALL_CASES[name], base_server.http.post("/v1/audio/speech", json=body).content)


def test_a_raw_stream_is_asked_afterwards_how_it_ended(server):
    for case, reason in ((FERRY, "stop"), (ALL_CASES["cv_eos_blocked"], "length")):
        response = server.http.post("/v1/audio/speech", json=fields(case) | {"response_format": "pcm"})
        assert_golden(case, response.content, "pcm")
        ending = server.http.get(f"/v1/audio/speech/{response.headers['x-request-id']}").json()
        assert (ending["finish_reason"], ending["usage"]["completion_tokens"]) == (
            reason,
            case["expect"]["frames"],
        )
    refusal(server.http.get("/v1/audio/speech/req_0"), 404)


def test_what_pipecat_sends_plays_before_the_end_and_a_hang_up_stops_it(server):
    with official(server, input=LONG_TEXT, response_format="pcm", extra_body=ENDLESS) as response:
        pieces = response.iter_bytes(FRAME)
        assert len(next(pieces)) == FRAME
        assert server.metrics()["omnihal_requests_admitted"] == 1
    server.wait_idle()
    assert server.http.get(f"/v1/audio/speech/{response.request_id}").json()["finish_reason"] == "cancelled"


@pytest.mark.parametrize("route", ["", "/batch"])
def test_a_hang_up_stops_a_reply_that_is_not_streamed(server, route):
    body = {"input": LONG_TEXT, "items": [{"input": LONG_TEXT}] * 2, **ENDLESS}
    with pytest.raises(httpx.ReadTimeout):
        server.http.post(f"/v1/audio/speech{route}", json=body, timeout=0.2)
    server.wait_idle()


def test_what_open_webui_sends(server):
    assert server.http.get("/v1/audio/models").json()["models"][0]["id"] == server.model
    assert {"id": "ryan", "name": "ryan"} in server.http.get("/v1/audio/voices").json()["voices"]
    response = speak(server, model="tts-1", voice="alloy")
    assert response.headers["content-type"] == "audio/mpeg"
    assert len(decode(response.content)[0]) == 3 * FRAME
    assert speak(server, model=server.model).headers["content-type"] == "audio/wav"


def test_what_livekit_sends(server):
    with official(server, voice="ash", response_format="mp3", speed=1.0, stream_format="sse") as response:
        lines = [line for line in response.iter_lines() if line]
    assert all(line.startswith("data: {") for line in lines)
    assert events(lines[-1])[0]["usage"]["input_tokens"] > 0


def test_stream_false_gives_a_whole_clip_of_pcm_too(server):
    assert speak(server, response_format="pcm", stream=False).headers.get("x-finish-reason") == "length"


def test_the_accept_header_asks_for_events(server):
    response = speak(server, headers={"Accept": "text/event-stream"}, stream=True)
    assert events(response.text)[-1]["type"] == "speech.audio.done"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"voice": "alloy"}, {"voice": "serena"}),
        ({"voice": "Cedar"}, {"speaker": "RYAN", "voice": "alloy"}),
        ({"voice": {"id": "ryan"}}, {"voice": "ryan"}),
        ({"instruct": "Whisper."}, {"instructions": "Whisper."}),
        ({"extra_params": {"top_k": 1}}, {"do_sample": False}),
        ({"temperature": 0.3, "subtalker_temperature": 0.3}, {"temperature": 0.3}),
        ({"max_new_tokens": 3}, {"max_frames": 2}),
        ({"extra_params": {"instruct": "Whisper."}}, {"instructions": "Whisper."}),
    ],
)
def test_two_names_for_one_thing_act_alike(server, one, other):
    assert clip(server, **{"voice": "aiden"} | one) == clip(server, **{"voice": "aiden"} | other)
    assert clip(server, **{"voice": "aiden"} | one) != clip(server, voice="aiden")


def test_a_seed_of_minus_one_is_random(server):
    assert clip(server, seed=-1) != clip(server, seed=-1)


@pytest.mark.parametrize("name", ["min_frames", "min_new_tokens", "min_tokens"])
def test_speech_reads_all_of_its_text_unless_a_least_length_is_given(base_server, name):
    def frames(**more):
        voice = {"ref_audio": data_url(SHORT_CLIP), "x_vector_only_mode": True, "seed": 4, "max_frames": 12}
        return int(speak(base_server, input=text, **voice, **more).headers["x-completion-tokens"])

    text = "The doctor rang this morning, and she said take the pills."
    assert frames(**{name: 2}) < frames() == 12


def test_neutral_and_unknown_fields_change_nothing(server):
    neutral = {
        "voice": "default",
        "task_type": "customvoice",
        "language": "Auto",
        "speed": 1,
        "stream": False,
    }
    neutral |= {
        "stream_format": "audio",
        "instructions": "",
        "ref_audio": None,
        "ref_text": "",
        "references": [],
    }
    neutral |= {
        "x_vector_only_mode": False,
        "word_timestamps": False,
        "stage_params": {},
        "sample_rate": 24_000,
    }
    neutral |= {
        "subtalker_dosample": True,
        "subtalker_top_k": 50,
        "subtalker_temperature": 0.9,
        "user": {"a": 1},
    }
    assert clip(server, **neutral) == clip(server)


@pytest.mark.parametrize("stream", [False, True])
def test_speed_and_sample_rate_hold_whole_and_streamed(server, stream):
    audio, rate = decode(
        clip(server, speed=2, sample_rate=8000, stream=stream, ignore_eos=True, max_frames=6)
    )
    assert rate == 8000
    assert len(audio) == pytest.approx(6 * FRAME / 2 / 3, abs=2)


def test_a_first_chunk_can_be_made_longer(server):
    body = {"response_format": "pcm", "stream_format": "sse", "ignore_eos": True, "max_frames": 5}
    first = [events(speak(server, **body, initial_codec_chunk_frames=n).text)[0]["audio"] for n in (None, 4)]
    assert len(base64.b64decode(first[0])) < 4 * 2 * FRAME <= len(base64.b64decode(first[1]))


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"input": " \n"}, 400, "input"),
        ({"input": None}, 400, "input"),
        ({"input": "a" * 30_001}, 413, "input"),
        ({"input": "a" * 1_000_001, "stream": True}, 413, "input"),
        ({"model": "whisper-1"}, 404, "model"),
        ({"voice": "ryna"}, 400, "voice"),
        ({"voice": "ryna", "stream_format": "sse"}, 400, "voice"),
        ({"voice": "ryan", "speaker": "aiden"}, 400, "speaker"),
        ({"language": "Klingon", "stream": True}, 400, "language"),
        ({"response_format": "ogg"}, 400, "response_format"),
        ({"speed": 4.5}, 400, "speed"),
        ({"speed": True}, 400, "speed"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"sample_rate": 1}, 400, "sample_rate"),
        ({"max_new_tokens": 1}, 400, "max_new_tokens"),
        ({"word_timestamps": True}, 400, "word_timestamps"),
        ({"hidden_states": True}, 400, "hidden_states"),
        ({"n": 2}, 400, "n"),
        ({"min_p": 0.1}, 400, "min_p"),
        ({"extra_params": {"top_j": 1}}, 400, "extra_params.top_j"),
        ({"ref_text": "Hi."}, 400, "ref_text"),
        ({"suppress_bootstrap_silence": True}, 400, "suppress_bootstrap_silence"),
        ({"stage_params": {"talker": {"top_k": 1}}}, 400, "stage_params"),
        ({"subtalker_top_k": 5}, 400, "subtalker_top_k"),
        ({"temperature": 0, "subtalker_dosample": True}, 400, "subtalker_dosample"),
        ({"top_k": 2, "extra_params": {"top_k": 3}}, 400, "extra_params.top_k"),
        ({"task_type": "Base"}, 400, "task_type"),
        ({"ref_audio": "data:;base64,AAAA"}, 400, "ref_audio"),
        ({"references": [{"audio_path": "a"}, {"audio_path": "b"}]}, 400, "references"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, body, status, param):
    assert refusal(speak(server, **body), status)["param"] == param


@pytest.mark.parametrize(
    ("body", "cause", "param"),
    [
        ({"voice": "alloy"}, "POST /v1/audio/voices", "voice"),
        ({"ref_audio": data_url(SHORT_CLIP)}, "ref_text", "ref_text"),
        ({"ref_audio": "data:;base64,AAAA", "ref_text": "Hi."}, "not audio", "ref_audio"),
        ({"ref_audio": str(SHORT_CLIP), "ref_text": "Hi."}, "--allowed-local-media-path", "ref_audio"),
        ({"speaker_embedding": [0.5] * 7}, "48 numbers", "speaker_embedding"),
        ({"speaker_embedding": [0.5] * 48, "input": "\ud800"}, "not valid JSON", None),
    ],
)
def test_a_bad_clone_names_its_cause(base_server, body, cause, param):
    error = refusal(speak(base_server, **body))
    assert cause in error["message"] and error["param"] == param


def test_instructions_are_left_out_where_the_checkpoint_takes_none(base_server):
    voice = {"speaker_embedding": [0.5] * 48}
    assert clip(base_server, **voice, instructions="Whisper.") == clip(base_server, **voice)
    assert "instructions are left out" in base_server.log()


def test_the_next_request_is_served_after_those(base_server):
    one, other = (
        clip(base_server, speaker_embedding=[x] * 48, voice="nova", subtalker_top_p=1) for x in (1, -1)
    )
    assert one != other


def test_a_batch_keeps_its_order_and_a_bad_item_fails_alone(server):
    items = [
        fields(FERRY) | {"max_frames": 64},
        {"input": "Hi.", "voice": "ryna"},
        {"input": "Hi.", "speed": 9},
    ]
    items += [7, {"input": "Hi.", "response_format": "pcm"}, {"input": "Hi.", "speaker": "sohee"}]
    body = {"items": items, "voice": "aiden", "seed": 1, "max_frames": 3}
    reply = server.http.post("/v1/audio/speech/batch", json=body).json()
    results = reply["results"]
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (6, 3, 3)
    assert [each["index"] for each in results] == list(range(6))
    assert [each["error"]["param"] for each in results if each["status"] == "error"] == [
        "voice",
        "speed",
        "items",
    ]
    assert_golden(FERRY, base64.b64decode(results[0]["audio_data"]))
    assert (results[0]["finish_reason"], results[4]["media_type"]) == ("stop", "audio/pcm")
    for result, voice in ((results[4], "aiden"), (results[5], "sohee")):
        audio = decode(base64.b64decode(result["audio_data"]), result["format"])[0]
        assert audio == pytest.approx(decode(clip(server, input="Hi.", voice=voice))[0], abs=5e-4)


def test_an_item_with_its_own_clip_does_not_take_the_shared_transcript(base_server):
    case = ALL_CASES["base_icl_text_longer"]
    body = fields(case)
    body["items"] = [{"input": body.pop("input")}, {"input": "Hi.", "ref_audio": data_url(LONG_CLIP)}]
    shared, own = base_server.http.post("/v1/audio/speech/batch", json=body).json()["results"]
    assert_golden(case, base64.b64decode(shared["audio_data"]))
    assert "ref_text" in own["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"items": []}, 400),
        ({"items": [{"input": "Hi."}] * 33}, 400),
        ({"items": [{"input": LONG_TEXT}] * 6}, 413),
        ({"items": [{"input": "Hi."}], "stream": True}, 400),
    ],
)
def test_a_batch_past_its_limits_is_refused_whole(server, body, status):
    refusal(server.http.post("/v1/audio/speech/batch", json=body), status)
