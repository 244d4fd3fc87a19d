"""A spoken conversation through the official client: real Whisper and SmolLM2, and the tiny speech model."""

import asyncio
import base64
import itertools
import json
from functools import partial

import numpy as np
import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")
pytest.importorskip("silero_vad")

import openai

from omnihal.audio.resampling import Resampler
from omnihal.server.realtime import listener
from omnihal.text.writer import Writer, Writing
from tests.chat_cases import ANSWER, ASK, WEATHER
from tests.omnihal.server.realtime.clients import audio, receive, said, until
from tests.servers import hosted, wait_until
from tests.speech_cases import CUSTOM_VOICE
from tests.spoken import say, whisper_folder

pytestmark = pytest.mark.slow

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
HEARD = "conversation.item.input_audio_transcription.completed"
BRIEF = {"max_output_tokens": 10, "sampling": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [whisper_folder(), WRITER, CUSTOM_VOICE]
    own = {str(CUSTOM_VOICE): {"max_context": 1024}}
    load = {"max_batch": 1, "graphs": False, "prefill_chunk": 64}
    with hosted(models, tmp_path_factory.mktemp("voices"), load, model_settings=own) as server:
        yield server


def open_socket(server, **query):
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(websocket_base_url=f"{server.ws_url}/v1", api_key="k", http_client=direct)
    options = {"max_queue": None, "proxy": None}
    return client.realtime.connect(extra_query=query, websocket_connection_options=options)


@pytest.fixture
def connect(server):
    yield partial(open_socket, server)
    wait_until(lambda: not (server.state.admitted or server.state.budget.total), 20)


@pytest.fixture
def prompts(monkeypatch):
    """What the writer was given."""
    seen, stream = [], Writer.stream
    monkeypatch.setattr(Writer, "stream", lambda it, *a, **k: seen.append(a[0]) or stream(it, *a, **k))
    return seen


def pcm(text, silence=0.0):
    samples = Resampler(16_000, 24_000).add(say(text)[0], last=True) if text else np.zeros(0)
    return (np.concatenate([samples, np.zeros(int(silence * 24_000))]) * 32767).astype("<i2").tobytes()


def speak(connection, data, piece=4801):
    """In pieces that end in the middle of a sample."""
    for at in range(0, len(data), piece):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[at : at + piece]).decode())


def update(connection, **session):
    connection.session.update(session={"type": "realtime", **session})
    return until(connection, "session.updated")[-1].session


def test_a_spoken_question_is_answered_aloud_and_speech_interrupts_the_answer(connect, prompts):
    with connect(model="gpt-realtime") as connection:
        endless = {"output": {"ignore_eos": True, "min_frames": 900}}
        update(connection, **BRIEF, audio=endless)
        speak(connection, pcm("", 1) + pcm(QUESTION, silence=1))
        events = until(connection, "response.output_audio.delta")
        assert [kind for kind, _ in itertools.groupby(each.type for each in events)][:7] == [
            *(f"input_audio_buffer.{each}" for each in ("speech_started", "speech_stopped", "committed")),
            *(
                "conversation.item.added",
                HEARD.replace("completed", "delta"),
                HEARD,
                "conversation.item.done",
            ),
        ]
        assert 600 <= events[0].audio_start_ms <= 900 and events[5].transcript == QUESTION
        assert len(audio(events)) == 0.24 * 48_000  # One frame alone would not outlast a late word.
        while not any("Paris" in each.delta for each in events if each.type.endswith("transcript.delta")):
            events.append(receive(connection))

        update(connection, audio={"output": {"max_frames": 2}})
        speak(connection, pcm("Thank you very much.", silence=1))
        until(connection, "input_audio_buffer.speech_started")
        *between, done = until(connection, "response.done")
        assert (done.response.status, done.response.status_details.reason) == ("cancelled", "turn_detected")
        assert len(audio(between)) <= 48_000
        following = until(connection, "response.done")
        assert audio(following) and not audio(following, done.response.id)

        connection.conversation.item.truncate(
            item_id=done.response.output[0].id, content_index=0, audio_end_ms=80
        )
        connection.response.create(response={"output_modalities": ["text"], "max_output_tokens": 1})
        assert until(connection, "response.done")[-1].response.output[0].content[0].text
    assert prompts[0][1:] == [{"role": "user", "content": QUESTION}]
    assert prompts[-1][1] == {
        "role": "user",
        "content": f"{QUESTION}\nThank you very much.",
    }  # No word was heard.


def test_a_committed_turn_is_answered_when_the_client_asks(connect):
    with connect() as connection:
        session = update(connection, **BRIEF, audio={"input": {"turn_detection": None}})
        assert session.audio.input.turn_detection is None
        speak(connection, pcm("Forget this."))
        connection.input_audio_buffer.clear()
        speak(connection, pcm(QUESTION, silence=1))
        connection.input_audio_buffer.commit()
        connection.response.create(response={"output_modalities": ["text"]})
        events = until(connection, "response.done")
    assert [each.transcript for each in events if each.type == HEARD] == [QUESTION]
    written = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert "Paris" in written and events[-1].response.output[0].content[0].text == written
    assert not audio(events) and not any("speech" in each.type for each in events)


def test_a_transcription_session_gives_each_turn_in_order_and_keeps_a_pause_inside_one(connect):
    with connect(intent="transcription") as connection:
        assert receive(connection).session.type == "transcription"
        heard = {"transcription": {"model": "gpt-transcribe"}, "turn_detection": {"type": "semantic_vad"}}
        update(connection, type="transcription", audio={"input": heard})
        speak(
            connection, pcm("Good morning.") + pcm(QUESTION, 1) + pcm("Thank you very much.", 1), piece=10**6
        )
        first, second = (until(connection, HEARD)[-1].transcript for _ in range(2))
        assert (
            first.lower().startswith("good morning")
            and "France" in first
            and second == "Thank you very much."
        )
        connection.response.create()
        assert "only transcribes" in until(connection, "error")[-1].error.message


@pytest.mark.parametrize("by_name", [False, True])
def test_clients_that_want_only_speech_get_their_own_words(connect, prompts, by_name):
    with connect(model=CUSTOM_VOICE.name if by_name else "gpt-realtime") as connection:
        if by_name:
            connection.conversation.item.create(item=said("Hi."))
        connection.response.create(
            response={"max_output_tokens": 2} | ({} if by_name else {"input": [said("Hi.")]})
        )
        assert audio(until(connection, "response.done")) and not prompts


def test_a_full_context_forgets_the_oldest_turns(connect, prompts):
    with connect() as connection:
        for number in range(30):
            connection.conversation.item.create(item=said(f"Turn {number} of many.", "user"))
            connection.conversation.item.create(item=said("Yes.", "assistant"))
        connection.response.create(response={"output_modalities": ["text"], "max_output_tokens": 1})
        assert until(connection, "response.done")[-1].response.status == "incomplete"
    roles = [message["role"] for message in prompts[0]]
    assert roles[:2] == ["system", "user"] and 4 < len(roles) < 60 and "29" in prompts[0][-2]["content"]


def test_bad_audio_gets_an_error_and_the_socket_lives_on(connect, monkeypatch):
    def append(data):
        return {"type": "input_audio_buffer.append", "audio": base64.b64encode(data).decode()}

    def configure(**heard):
        return {"type": "session.update", "session": {"audio": {"input": heard}}}

    monkeypatch.setattr(listener, "MAX_TURN_SECONDS", 1)
    with connect() as connection:
        update(connection, audio={"input": {"turn_detection": None}})
        for event, words in [
            ({"type": "input_audio_buffer.commit"}, "buffer is empty"),
            ({"type": "input_audio_buffer.append", "audio": "not base64!"}, "not base64"),
            (append(b"RIFF" + bytes(100)), "audio is a file"),
            (append(bytes(50_000)), "at most 1 s"),
            (configure(format={"type": "audio/pcmu"}), "format.type"),
            (configure(transcription={"language": "Klingon"}), "Klingon"),
            (configure(transcription={"model": WRITER}), "not a transcription model"),
            ({"type": "conversation.item.delete", "item_id": "none"}, "no item 'none'"),
        ]:
            connection.send_raw(json.dumps(event))
            assert words in receive(connection).error.message


def test_a_reply_calls_a_tool_and_speaks_its_result(trained_qwen3, tmp_path):
    own = {"tiny-whisper": {"random_weights": True}, str(CUSTOM_VOICE): {"max_context": 256}}
    load = {"max_batch": 1, "graphs": False, "kernels": "reference"}
    with (
        hosted(["tiny-whisper", trained_qwen3, CUSTOM_VOICE], tmp_path, load, model_settings=own) as server,
        open_socket(server) as connection,
    ):
        tools, voice = [{"type": "function", **WEATHER["function"]}], {"output": {"max_frames": 2}}
        update(connection, instructions="", tools=tools, audio=voice, sampling={"temperature": 0})
        connection.conversation.item.create(item=said(ASK))
        connection.response.create()
        (call,) = until(connection, "response.done")[-1].response.output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        connection.conversation.item.create(
            item={"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        )
        connection.response.create()
        events = until(connection, "response.done")
    assert "".join(
        each.delta for each in events if each.type.endswith("transcript.delta")
    ) == ANSWER and audio(events)


def test_a_question_whose_reply_was_never_heard_is_answered_after_a_cough(connect, prompts, monkeypatch):
    with connect() as connection:
        update(connection, **BRIEF, output_modalities=["text"])
        with monkeypatch.context() as patch:
            patch.setattr(Writing, "__anext__", lambda writing: asyncio.sleep(60))
            connection.conversation.item.create(item=said(QUESTION))
            connection.response.create()
            wait_until(lambda: prompts)
            speak(connection, pcm("Thank you very much.")[:30_000])
            assert until(connection, "response.done")[-1].response.status == "cancelled"
        connection.input_audio_buffer.clear()
        assert "Paris" in until(connection, "response.done")[-1].response.output[0].content[0].text
