"""The Talk tab: against a scripted socket, and with Whisper behind a real one."""

import base64
import json
import re
import wave

import numpy as np
import pytest

from omnihal.audio.samples import to_pcm16
from tests.omnihal.server.playground.pages import (
    MARKUP,
    expect,
    figure,
    posing,
    press,
)
from tests.speech_cases import CUSTOM_VOICE
from tests.spoken import say, whisper_folder

pytestmark = pytest.mark.browser

SPEAKS = {"task": "custom_voice", "voices": ["ada"], "languages": [], "sample_rate": 24_000}
NOTE_MICROPHONE = """
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (asked) => (window.microphone = await open(asked));
    window.silenced = 0;
    const stop = AudioBufferSourceNode.prototype.stop;
    AudioBufferSourceNode.prototype.stop = function () { silenced++; stop.call(this); };
"""


def record(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(to_pcm16(samples).tobytes())


@pytest.fixture
def script(page, chat_server):
    """Stands in for the conversation. It has what the page has `sent`, and can `tell` it events."""

    class Script:
        sent, socket = [], None

        def connect(self, socket):
            self.socket = socket
            socket.on_message(lambda message: self.sent.append(json.loads(message)))

        def tell(self, type, **fields):
            self.socket.send(json.dumps({"type": type, **fields}))

        def await_event(self, type, count=1):
            for _ in range(600):
                if len(found := [event for event in self.sent if event["type"] == type]) >= count:
                    return found
                page.wait_for_timeout(50)
            pytest.fail(f"the page sent no {type}")

        def reply(self, id, text, seconds):
            self.tell("response.created", response={"id": id})
            self.tell("response.output_audio_transcript.delta", response_id=id, delta=text)
            audio = base64.b64encode(bytes(round(48_000 * seconds))).decode()
            self.tell("response.output_audio.delta", response_id=id, item_id=f"item-{id}", delta=audio)

    script = Script()
    page.route_web_socket("**/v1/realtime", lambda socket: script.connect(socket))
    page.add_init_script(NOTE_MICROPHONE)
    posing(page, chat_server, ("a", "speech", SPEAKS), conversation=True)
    page.goto(chat_server.url)
    return script


def test_a_reply_is_played_shown_and_interrupted(page, script, microphone):
    record(microphone, np.zeros(100, np.float32), 16_000)
    page.context.grant_permissions(["microphone"])
    press(page, "Start talking")
    assert script.await_event("session.update")[0]["session"]["audio"]["output"] == {"voice": "ada"}
    script.tell("session.updated")
    assert len(base64.b64decode(script.await_event("input_audio_buffer.append")[0]["audio"])) == 1920

    script.tell("input_audio_buffer.committed", item_id="q")
    script.reply("1", MARKUP, seconds=20)
    script.tell("conversation.item.input_audio_transcription.completed", item_id="q", transcript=MARKUP)
    script.tell("response.done", response={"id": "1", "status": "completed"})
    expect(page.get_by_role("status")).to_have_text("Speaking…")
    script.tell("input_audio_buffer.speech_started")
    (cut,) = script.await_event("conversation.item.truncate")
    assert cut["item_id"] == "item-1" and cut["audio_end_ms"] < 20_000 and page.evaluate("silenced") == 1

    script.reply("2", "Two", seconds=20)
    press(page, "Interrupt")
    assert [event["response_id"] for event in script.await_event("response.cancel")] == ["2"]
    script.tell("response.output_audio_transcript.delta", response_id="2", delta=" too late")
    script.reply("3", "Three", seconds=0.1)
    script.tell("response.done", response={"id": "3", "status": "incomplete"})
    said = [MARKUP, MARKUP, "Interrupted", "Two", "Interrupted", "Three", "Cut off at the length limit"]
    expect(page.locator("#spoken > *")).to_have_text(said)

    script.socket.close()
    expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    assert not page.evaluate("microphone.active")


def test_a_refused_microphone_is_explained(page, script):
    page.context.grant_permissions([])
    press(page, "Start talking")
    expect(page.get_by_role("alert")).to_contain_text("did not allow the microphone")
    assert script.socket is None


def test_a_spoken_question_is_answered_aloud_behind_a_key(page, microphone, chat_model, tmp_path):
    pytest.importorskip("silero_vad")
    from tests.servers import hosted, wait_until

    samples, rate = say("What is the capital of France?")
    record(microphone, np.pad(samples, (2 * rate, 0)), rate)  # A microphone takes a moment to start.
    key, load = "a/b+(c)==", {"max_batch": 1, "graphs": False, "prefill_chunk": 64}
    own = {str(chat_model): {"random_weights": True}}
    models = [whisper_folder(), chat_model, CUSTOM_VOICE]
    with hosted(models, tmp_path, load, api_key=key, model_settings=own) as server:
        page.context.grant_permissions(["microphone"])
        page.goto(str(server.http.base_url))
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("tab")).to_have_text(["Talk", "Speech", "Chat", "Transcribe"])
        press(page, "Start talking")
        question = re.compile("capital of france", re.IGNORECASE)
        expect(page.get_by_role("article", name="You")).to_have_text(question, timeout=120_000)
        expect(page.get_by_role("status")).to_have_text("Speaking…", timeout=120_000)
        expect(figure(page, "First audio")).to_have_text(re.compile(r"\d m?s$"))
        press(page, "Interrupt")
        expect(page.locator("#spoken > :last-child")).to_have_text("Interrupted")
        wait_until(lambda: not server.state.admitted)
        expect(page.locator("[role=alert]:not(:empty)")).to_have_count(0)
        press(page, "Stop")
        expect(page.get_by_role("status")).to_have_text("Stopped")

        page.get_by_role("tab", name="Transcribe").click()
        page.get_by_label("Recording").set_input_files(microphone)
        press(page, "Transcribe")
        expect(page.get_by_role("note")).to_have_text(question, timeout=120_000)
