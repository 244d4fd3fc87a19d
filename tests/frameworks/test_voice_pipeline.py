"""The Agents SDK's `VoicePipeline` and `RealtimeAgent`, with their default models and settings."""

import asyncio

import numpy as np
import pytest

pytest.importorskip("agents")

from omnihal.audio.resampling import Resampler
from omnihal.speech.voices import Voices
from tests.servers import serve
from tests.speech_cases import BASE, SHORT_CLIP
from tests.spoken import say, whisper_folder

pytestmark = pytest.mark.frameworks
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Base takes no instructions, and the SDK always sends some."""
    Voices(voices := tmp_path_factory.mktemp("voices")).add("ada", SHORT_CLIP)
    flags = [
        "--max-batch",
        2,
        "--no-graphs",
        "--max-context",
        512,
        "--voices-dir",
        voices,
        "--voice-alias",
        "ash=ada",
    ]
    greedy = ["--override-generation-config", '{"do_sample": false, "max_new_tokens": 10}']
    with serve(whisper_folder(), "HuggingFaceTB/SmolLM2-135M-Instruct", BASE, *flags, *greedy) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")


def question():
    samples = Resampler(16_000, 24_000).add(say(QUESTION)[0], last=True)
    return (np.concatenate([samples, np.zeros(36_000)]) * 32767).astype(np.int16)


@pytest.mark.parametrize("given", ["static", "streamed", "static, by HTTP"])
def test_a_voice_pipeline_answers_aloud(complete, given):
    from agents import Agent, voice

    heard, written = [], []

    class Workflow(voice.SingleAgentVoiceWorkflow):
        async def run(self, transcription):
            heard.append(transcription)
            async for text in super().run(transcription):
                written.append(text)
                yield text

    async def run():
        audio = voice.StreamedAudioInput() if given == "streamed" else voice.AudioInput(question())
        for piece in [*np.array_split(question(), 50), None] * (given == "streamed"):
            await audio.add_audio(piece)
        older = {"tts_model": "gpt-4o-mini-tts"} if "HTTP" in given else {}
        result = await voice.VoicePipeline(workflow=Workflow(Agent(name="Guide")), **older).run(audio)
        return [event.data async for event in result.stream() if event.type == "voice_stream_event_audio"]

    spoken = complete(run())
    assert heard == [QUESTION] and "Paris" in "".join(written) and np.concatenate(spoken).any()


def test_a_realtime_agent_answers_aloud(complete, server):
    from agents.realtime import RealtimeAgent, RealtimeRunner

    async def run():
        runner = RealtimeRunner(RealtimeAgent(name="Guide", instructions="Answer briefly."))
        async with await runner.run(model_config={"url": f"{server.ws_url}/v1/realtime"}) as session:
            await session.send_audio(question().tobytes())
            events = []
            async for event in session:
                assert event.type != "error", event
                events.append(event)
                if event.type == "agent_end":
                    break
            return events

    events = complete(asyncio.wait_for(run(), 300))
    history = [event.history for event in events if event.type == "history_updated"][-1]
    assert history[0].content[0].transcript == QUESTION and "Paris" in history[1].content[0].transcript
    assert any(event.type == "audio" for event in events)
