"""`WS /v1/audio/speech/stream`, on a real server."""

import json
import struct

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("av")

from websockets.exceptions import ConnectionClosedOK

from tests.omnihal.server.speech.clients import ENDLESS, FRAME, LONG_TEXT, assert_golden, decode, fields
from tests.omnihal.server.speech.live_client import LiveClient
from tests.speech_cases import ALL_CASES

BUS = ALL_CASES["cv_auto_streaming_max"]
SHORT = {"seed": 1, "max_frames": 3, "ignore_eos": True}


@pytest.fixture
def client(custom_voice_server):
    with LiveClient(custom_voice_server) as client:
        yield client
    custom_voice_server.wait_idle()


def test_audio_starts_before_the_text_ends_and_is_the_official_audio(client):
    client.configure(**fields(BUS), response_format="pcm")
    client.say("Take", " bus 9 h")
    start, first = client.next(), client.next()
    assert (start["type"], start["format"], start["sample_rate"]) == ("audio.start", "pcm", 24_000)
    client.say("ome.")
    client.send("input.done")
    audio, (done, _) = client.until("session.done")
    assert_golden(BUS, first + b"".join(audio), "pcm")
    assert (done["error"], done["finish_reason"], done["total_bytes"]) == (False, "length", 24 * 2 * FRAME)


def test_utterances_that_are_sent_at_once_come_back_in_order(client):
    client.send("session.config", session=SHORT | {"response_format": "flac"})
    for kind in ("input.commit", "input.commit", "input.done"):
        client.say("Hello.")
        client.send(kind)
    client.send("session.config", **SHORT, stream_audio=False)
    client.say("Again.")
    client.send("session.close")
    _, messages = client.until("session.done")
    spoken = ["audio.start", "audio.done"]
    expected = ["session.configured", *[*spoken, "input.committed"] * 2, *spoken, "session.done"]
    assert [message["type"] for message in messages] == expected
    assert [each["sentence_index"] for each in messages if each["type"] == "audio.start"] == [0, 1, 2]
    assert messages[-1]["total_sentences"] == 3
    (whole,), messages = client.until("audio.done")
    assert struct.unpack_from("<I", whole, 40) == (len(decode(whole)[0]) * 2,) == (3 * 2 * FRAME,)
    assert messages[-1]["utterance_index"] == 1
    with pytest.raises(ConnectionClosedOK):
        client.next()


def test_a_bad_message_gets_an_error_and_the_socket_lives_on(client):
    client.configure(**SHORT)
    for message, cause in [
        ("{", "not valid JSON"),
        (b"{}", "text frames"),
        ("[" * 5000, "nested"),
        ('{"type": "input.audio"}', "unknown type"),
        ('{"type": "input.text", "text": 7}', "must be a string"),
        ('{"type": "input.text", "text": "Hi.", "voice": "ryan"}', "send it in session.config"),
        ('{"type": "input.text", "text": "Hi.", "speaker": "ryan"}', "send it in session.config"),
        (json.dumps({"type": "input.text", "text": "a" * 131_072}), "in pieces"),
        ('{"type": "session.config", "word_timestamps": true}', "word_timestamps"),
        ('{"type": "session.config", "voice": "ryna"}', "unknown voice"),
        ('{"type": "input.text", "text": "In which voice?"}', "valid session.config"),
    ]:
        client.socket.send(message)
        assert cause in client.next()["message"]
    client.send("input.done")
    assert client.next()["total_sentences"] == 0
    client.configure(**SHORT)
    client.say("Hello.")
    client.send("input.done")
    assert len(decode(b"".join(client.until("session.done")[0]))[0]) == 3 * FRAME


@pytest.mark.parametrize("text", ["Take bus 9 h", LONG_TEXT], ids=["waiting for text", "speaking"])
def test_a_hang_up_frees_the_engine(custom_voice_server, text):
    with LiveClient(custom_voice_server) as client:
        client.configure(**ENDLESS)
        client.say(text)
        client.next(), client.next()
        assert custom_voice_server.metrics()["omnihal_requests_admitted"] == 1
    custom_voice_server.wait_idle()
