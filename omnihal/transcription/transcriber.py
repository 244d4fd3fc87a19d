"""Leads a recording through the model, window by window."""

import math
from contextlib import closing

from omnihal.audio.recording import AnyAudio, Recording, held_seconds, read_recording
from omnihal.models.protocols.transcription import Transcribes, Transcription, TranscriptionOptions, Window
from omnihal.runtime.messages import Output, Request
from omnihal.runtime.worker.caller import Caller
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.pools import Pool
from omnihal.stream import Call
from omnihal.transcription.results import Segment, Transcript, TranscriptChunk

_BRIEF_SECONDS = 10
"""So little audio is prepared on the event loop, in less time than a thread would take to answer."""


class Transcriber:
    def __init__(self, processor: Transcribes, client: Client) -> None:
        self._processor, self._client = processor, client
        self.languages, self.sample_rate = tuple(processor.languages), processor.sample_rate

    async def transcribe(self, audio: AnyAudio, options: TranscriptionOptions, caller: Caller) -> Transcript:
        with await self.stream(audio, options, caller) as chunks:
            while (transcript := (await chunks.__anext__()).transcript) is None:
                pass
        return transcript

    async def stream(
        self, audio: AnyAudio, options: TranscriptionOptions, caller: Caller, most_seconds: int | None = None
    ) -> "Transcribing":
        """Reads the whole recording, so that a fault in it is found before any text is given."""
        self._client.check_awake()
        transcription = self._processor.transcription(options, self._client.ready.limits.max_context)
        arguments = audio, self._processor.sample_rate, most_seconds, caller.check
        seconds = held_seconds(audio)
        pool = _pool(seconds) if math.isfinite(seconds) else "recordings"  # A spoken turn waits for no file.
        try:
            recording = await caller.offload(pool, read_recording, *arguments)
        except BaseException:
            caller.cancel()  # A thread that is still reading stops.
            raise
        return Transcribing(self._processor, self._client, caller, transcription, recording)


class Transcribing(Call[TranscriptChunk]):
    def __init__(
        self,
        processor: Transcribes,
        client: Client,
        caller: Caller,
        transcription: Transcription,
        recording: Recording,
    ) -> None:
        super().__init__(caller)
        self._processor, self._client = processor, client
        self._transcription, self._recording = transcription, recording
        self.duration = recording.samples / processor.sample_rate
        self._done = 0
        self._segments: list[Segment] = []

    async def _next(self) -> TranscriptChunk:
        rate, total = self._processor.sample_rate, self._recording.samples
        segments: list[Segment] = []
        if left := total - self._done:
            window = await self._caller.offload(_pool(left / rate), self._window)
            segments, done = await self._transcription.hear(
                window, self._done, window.samples == left, self._run
            )
            self._done += done
        text = _joined(segments, opens=not self._segments)
        self._segments += segments
        transcript = None
        if self._done == total:
            self._ended = True
            whole, language = _joined(self._segments, opens=True), self._transcription.language
            transcript = Transcript(whole, language, tuple(self._segments), self.duration)
        return TranscriptChunk(text, tuple(segments), self._done / rate, self.duration, transcript)

    def _window(self) -> Window:
        return self._processor.window(self._recording.read(self._done, self._processor.window_samples))

    async def _run(self, request: Request) -> Output:
        with closing(self._client.submit(request, self._caller)) as handle:
            output = await handle.next()
        assert isinstance(output, Output)
        return output


def _pool(seconds: float) -> Pool | None:
    return None if seconds <= _BRIEF_SECONDS else "inputs"


def _joined(segments: list[Segment], opens: bool) -> str:
    text = "".join(segment.text for segment in segments)
    return text.lstrip() if opens else text
