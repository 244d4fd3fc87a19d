"""`WS /v1/realtime` for plain speech, through the official client, on a real server."""

import itertools
import json

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("av")
pytest.importorskip("openai")

from openai import OpenAI
from websockets.exceptions import InvalidStatus

from tests.omnihal.server.realtime.clients import audio, receive, said, until
from tests.omnihal.server.speech.clients import (
    ENDLESS,
    FRAME,
    LONG_TEXT,
    assert_golden,
    assert_same_pcm,
    clip,
    fields,
)
from tests.servers import hosted
from tests.speech_cases import ALL_CASES, CUSTOM_VOICE, FOLDER

FERRY = ALL_CASES["cv_english_eos"]


def connect(server, model="gpt-realtime-2.1-mini"):
    client = server.openai.copy(websocket_base_url=f"{server.ws_url}/v1")
    return client.realtime.connect(model=model, websocket_connection_options={"max_queue": None})


@pytest.fixture
def connection(custom_voice_server):
    with connect(custom_voice_server) as connection:
        assert receive(connection).type == "session.created"
        yield connection
    custom_voice_server.wait_idle()


def test_a_session_is_named_after_the_model_that_it_has_changed_to(tmp_path):
    names = {str(CUSTOM_VOICE): "first", str(FOLDER / "checkpoints" / "voice-design"): "second"}
    own = {model: {"served_model_name": name, "max_context": 64} for model, name in names.items()}
    with hosted(list(names), tmp_path, {"max_context": None}, model_settings=own) as server:
        client = OpenAI(api_key="k", websocket_base_url=f"{server.ws_url}/v1")
        with client.realtime.connect(model="first") as connection:
            assert receive(connection).session.model == "first"
            for asked, named in [("second", "second"), ("gpt-realtime", "second"), ("first", "first")]:
                connection.session.update(session={"type": "realtime", "model": asked})
                assert receive(connection).session.model == named


def test_a_response_reads_the_items_since_the_last_one(connection):
    output = fields(FERRY)
    connection.session.update(
        session={"type": "realtime", "instructions": "Be brief.", "audio": {"output": output}}
    )
    assert receive(connection).session.audio.output.voice == "Ryan"
    connection.conversation.item.create(item=said("You read aloud.", "system"))
    connection.conversation.item.create(item=said(output["input"]) | {"id": "mine"})
    connection.response.create()
    events = until(connection, "response.done")
    assert [kind for kind, _ in itertools.groupby(each.type for each in events[4:])] == [
        *("response.created", "response.output_item.added", "conversation.item.added"),
        *(
            "response.content_part.added",
            "response.output_audio.delta",
            "response.output_audio_transcript.delta",
        ),
        *(
            "response.output_audio.done",
            "response.output_audio_transcript.done",
            "response.content_part.done",
        ),
        *("response.output_item.done", "conversation.item.done", "response.done"),
    ]
    assert_golden(FERRY, audio(events), "pcm")
    response = events[-1].response
    assert (response.status, response.usage.output_tokens, events[-2].previous_item_id) == (
        "completed",
        16,
        "mine",
    )
    assert response.output[0].content[0].transcript == output["input"]
    connection.response.create()
    assert "nothing to speak" in receive(connection).error.message


def test_what_pipecat_sends_runs_side_by_side_and_its_prompt_is_no_style(connection, custom_voice_server):
    output = {"format": {"type": "audio/pcm", "rate": 24_000}, "speed": 1.25, "seed": 1, "ignore_eos": True}
    session = {"type": "realtime", "output_modalities": ["audio"], "max_output_tokens": 3}
    connection.session.update(
        session=session | {"audio": {"input": {"turn_detection": None}, "output": output}}
    )
    texts = [f"Gate {number}." for number in range(6)]
    for text in texts:
        request = {"conversation": "none", "input": [said(text)], "metadata": {"context_id": text}}
        request |= {"instructions": "Read it aloud.", "reasoning": {"effort": "minimal"}}
        connection.response.create(response=request | {"audio": {"output": {"voice": "marin"}}})
    events = [event for _ in texts for event in until(connection, "response.done")]
    ended = {
        each.response.metadata["context_id"]: each.response for each in events if each.type == "response.done"
    }
    for text in texts:
        assert (ended[text].status, ended[text].status_details.reason) == ("incomplete", "max_output_tokens")
        expected = clip(custom_voice_server, input=text, voice="marin", response_format="pcm", **output)
        assert_same_pcm(audio(events, ended[text].id), expected)
    assert not any(each.type.startswith("conversation") for each in events)


@pytest.mark.parametrize("conversation", ["auto", "none"])
def test_a_cancelled_response_ends_at_once(connection, custom_voice_server, conversation):
    request = {"conversation": conversation, "input": [said(LONG_TEXT)], "audio": {"output": ENDLESS}}
    connection.response.create(response=request)
    id = until(connection, "response.output_audio.delta")[0].response.id
    if conversation == "auto":
        connection.response.create(response=request)
        assert until(connection, "error")[-1].error.code == "conversation_already_has_active_response"
    connection.response.cancel(**{"response_id": id} if conversation == "none" else {})
    connection.response.create(response=request | {"input": [said("Hi.")], "max_output_tokens": 2})
    response = until(connection, "response.done")[-1].response
    assert (response.id, response.status, response.status_details.reason) == (
        id,
        "cancelled",
        "client_cancelled",
    )
    assert len(audio(until(connection, "response.done"))) == 2 * 2 * FRAME
    custom_voice_server.wait_idle()
    connection.response.cancel(response_id=id)
    assert receive(connection).error.code == "response_cancel_not_active"


def test_a_response_may_be_cancelled_before_its_first_audio(connection):
    connection.response.create(response={"input": [said(LONG_TEXT)], "audio": {"output": ENDLESS}})
    until(connection, "response.created")
    connection.response.cancel()
    assert until(connection, "response.done")[-1].response.status == "cancelled"


def test_a_hang_up_in_mid_speech_leaves_the_engine_idle(connection):
    for _ in range(6):
        request = {"conversation": "none", "input": [said(LONG_TEXT)], "audio": {"output": ENDLESS}}
        connection.response.create(response=request)
    assert audio(
        until(connection, "response.output_audio.delta")
    )  # The fixture then waits for an idle engine.


def test_what_is_not_supported_gets_an_error_and_the_socket_lives_on(connection):
    def update(**session):
        return {"type": "session.update", "session": session}

    heard = {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": ""}]}
    for event, param in [
        ({"type": "input_audio_buffer.append", "audio": ""}, "type"),
        ({"type": "conversation.item.create", "item": heard}, "item.content[0].type"),
        (update(output_audio_format="g711_ulaw"), "output_audio_format"),
        (
            {"type": "response.create", "response": {"input": [1, 2]}},
            "response.input[0]",
        ),  # Only the first is read.
        (update(temperature=0.6), "temperature"),
        ({"type": "response.create", "response": {"metadata": {"a": "b" * 16_384}}}, "response.metadata"),
        (update(output_modalities=["text"]), "output_modalities"),
        (update(tools=[{"type": "function", "name": "f"}]), "tools"),
        (update(audio={"output": {"voice": "ryna"}}), "voice"),
        (update(audio={"output": {"speed": 9}}), "session.audio.output.speed"),
        (update(audio={"output": {"format": {"type": "audio/pcmu"}}}), "session.audio.output.format.type"),
        ({"type": "response.create", "response": {"instructions": "Say hello.", "input": []}}, "input"),
    ]:
        connection.send_raw(json.dumps(event | {"event_id": "mine"}))
        error = receive(connection).error
        assert (error.param, error.event_id) == (param, "mine")
    request = {"input": [said("Hi.")], "max_output_tokens": 1}
    connection.response.create(response=request | {"audio": {"output": {"voice": "ryna"}}})
    assert "unknown voice" in until(connection, "error")[-1].error.message
    assert until(connection, "response.done")[-1].response.status == "failed"
    connection.response.create(response=request)
    assert len(audio(until(connection, "response.done"))) == 2 * FRAME


def test_an_unknown_model_is_refused_at_the_handshake(custom_voice_server):
    with pytest.raises(InvalidStatus, match="404"), connect(custom_voice_server, "llama"):
        pass
