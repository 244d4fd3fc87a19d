"""Finds the clip that a call clones, and caches each clip's features: its speaker embedding and codes."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np

from omnihal.audio.reference import Reference
from omnihal.models.protocols import Speaks
from omnihal.models.protocols.speech import Clone, SpeechOptions, note
from omnihal.models.sampling import read_cache_salt
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.worker.caller import Caller, ring_all
from omnihal.runtime.worker.client import Client
from omnihal.speech.voices import Voices
from omnihal.transcription.transcriber import Transcriber

KEPT_CLIPS = 256
"""The features of a minute of audio take about 100 KiB."""


@runtime_checkable
class _Model(Protocol):
    _transcribing: Transcriber | None


async def hear_clip(transcriber: Transcriber, reference: Reference, caller: Caller) -> str:
    """Its words, if it has any. `caller` stays open, for the call that needs them."""
    samples = await caller.offload("inputs", reference.samples, transcriber.sample_rate)
    own = type(caller)()
    caller.hold(own.cancel)
    try:
        return (await transcriber.transcribe((samples, transcriber.sample_rate), {}, own)).text
    finally:
        caller.forget(own.cancel)


def checked_words(heard: str) -> str:
    if not heard:
        raise InvalidRequest(
            "the transcriber hears no words in the reference audio; give ref_text, or set x_vector_only_mode"
        )
    return heard


@dataclass
class _Features:
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held by the call that computes them."""
    waiting: set[Caller] = field(default_factory=set)
    arrays: Arrays | None = None
    words: WeakKeyDictionary[Transcriber, str] = field(default_factory=WeakKeyDictionary)


@dataclass
class Cloning:
    """A clip that has passed its checks. Its features may have yet to be computed."""

    features: _Features
    inputs: Arrays | None
    stand_in: Clone
    """Zeros in the features' shapes, for checking a prompt's length before any device work."""
    digest: str
    """Of the clip."""

    async def clone(self, client: Client, caller: Caller) -> Clone:
        """Calls that bring the same new clip at once wait for the first, and take over if it fails."""
        features = self.features
        features.waiting.add(caller)
        try:
            while features.arrays is None:
                caller.check()
                if not features.lock.acquire(blocking=False):
                    await caller.wait()
                    continue
                try:
                    assert self.inputs is not None
                    features.arrays = features.arrays or await client.encode(self.inputs, caller)
                finally:
                    features.lock.release()
                    ring_all(features.waiting.copy())
        finally:
            features.waiting.discard(caller)
        self.inputs, arrays = None, features.arrays
        return Clone(arrays["embedding"], arrays["codes"], self.stand_in.ref_text)


class References:
    """Features are keyed by a clip's content, so a changed file or a replaced voice is never stale.

    The key also holds the call's `cache_salt`, or a quick reply would tell that another had sent the clip.
    """

    def __init__(self, processor: Speaks, voices: Voices) -> None:
        self._encoder, self._voices = processor.clip_encoder, voices
        self._features: OrderedDict[tuple[bytes, str], _Features] = OrderedDict()
        self._lock = threading.Lock()

    async def with_words(self, options: SpeechOptions, caller: Caller) -> SpeechOptions:
        """Has the `transcriber`, if there is one, find the `ref_text` that a clip lacks."""
        if (model := options.get("transcriber")) is None:
            return options
        if not isinstance(model, _Model) or (transcriber := model._transcribing) is None:
            raise InvalidRequest("transcriber must be a loaded model that transcribes, such as Whisper")
        clip, alone = options.get("ref_audio"), options.get("x_vector_only_mode")
        if (
            self._encoder is None
            or clip is None
            or alone is True
            or note("ref_text", options.get("ref_text"))
        ):
            return options
        reference = await caller.offload("inputs", Reference.of, clip)
        words = self._features_of((read_cache_salt(options.get("cache_salt")), reference.digest)).words
        if transcriber not in words:
            words[transcriber] = await hear_clip(transcriber, reference, caller)
        return {**options, "ref_audio": reference.data, "ref_text": checked_words(words[transcriber])}

    def find(self, options: SpeechOptions) -> Cloning | None:
        """None if there is no clip, or the model cannot clone. The processor checks those calls."""
        encoder = self._encoder
        if encoder is None or (chosen := self._choose(options)) is None:
            return None
        reference, ref_text = chosen
        salt = read_cache_salt(options.get("cache_salt"))
        features, inputs = self._features_of((salt, reference.digest)), None
        if features.arrays is None:
            samples = reference.samples(encoder.sample_rate)
            inputs, frames = encoder.inputs(samples), encoder.frames(len(samples))
        else:
            frames = len(features.arrays["codes"])
        codes = np.zeros((frames, encoder.codebooks), np.int64)
        return Cloning(
            features, inputs, Clone(np.zeros(encoder.width, np.float32), codes, ref_text), reference.digest
        )

    def _choose(self, options: SpeechOptions) -> tuple[Reference, str | None] | None:
        given = [n for n in ("voice", "ref_audio", "speaker_embedding") if options.get(n) is not None]
        if len(given) > 1:
            raise InvalidRequest(f"give {given[0]} or {given[1]}, not both")
        alone, ref_text = options.get("x_vector_only_mode"), note("ref_text", options.get("ref_text"))
        alone = None if alone is None else checks.flag("x_vector_only_mode", alone)
        if given == ["speaker_embedding"] and not alone and (ref_text or alone is False):
            raise InvalidRequest(
                "cloning in context needs the clip itself; give ref_audio, not speaker_embedding"
            )
        if given == ["voice"]:
            voice = self._voices.get(checks.text("voice", options["voice"]))
            source, ref_text = voice.clip(), ref_text or note("ref_text", voice.ref_text)
            alone = not ref_text if alone is None else alone
        elif given == ["ref_audio"]:
            source = options["ref_audio"]
        else:
            return None
        if not (alone or ref_text):
            raise InvalidRequest(
                "cloning needs ref_text, the words of the reference audio; give it, or set x_vector_only_mode"
                ", or have a Whisper model find them (transcriber, or serve one beside this)"
            )
        return Reference.of(source), None if alone else ref_text

    def _features_of(self, key: tuple[bytes, str]) -> _Features:
        with self._lock:
            features = self._features.setdefault(key, _Features())
            self._features.move_to_end(key)
            if len(self._features) > KEPT_CLIPS:
                self._features.popitem(last=False)
        return features
