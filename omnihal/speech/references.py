"""Finds the clip that a call clones, and keeps what the encoders made of each clip."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from omnihal.audio.reference import Reference
from omnihal.models.qwen3_tts import Clone, SpeechFrontEnd, SpeechOptions
from omnihal.models.qwen3_tts.front_end import note
from omnihal.runtime import checks
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.step_inputs import Arrays
from omnihal.speech.voices import Voices

KEPT_CLIPS = 256
"""The features of a minute of audio take about 100 KiB."""


@dataclass
class _Features:
    lock: threading.Lock = field(default_factory=threading.Lock)
    arrays: Arrays | None = None


@dataclass
class Cloning:
    """A clip that has passed its checks. Its features may have yet to be computed."""

    features: _Features
    inputs: Arrays | None
    stand_in: Clone
    """Of the right sizes, for checking a prompt before any device work."""

    def clone(self, client: Client, cancellation: Cancellation) -> Clone:
        with self.features.lock:  # Calls that bring the same new clip at once wait for the first.
            if self.features.arrays is None:
                assert self.inputs is not None
                self.features.arrays = client.encode(self.inputs, cancellation)
        self.inputs, arrays = None, self.features.arrays
        return Clone(arrays["embedding"], arrays["codes"], self.stand_in.ref_text)


class References:
    """Features are keyed by a clip's content, so a changed file or a replaced voice is never stale."""

    def __init__(self, front_end: SpeechFrontEnd, voices: Voices) -> None:
        self._blueprint, self._voices = front_end.blueprint, voices
        self._features: OrderedDict[str, _Features] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, options: SpeechOptions) -> Cloning | None:
        """None where there is no clip to clone, or the model cannot clone. The front end judges those."""
        encoder = self._blueprint.encoder
        if encoder is None or (chosen := self._choose(options)) is None:
            return None
        reference, ref_text = chosen
        features, inputs = self._features_of(reference.digest), None
        if features.arrays is None:
            samples = reference.samples(encoder.sample_rate)
            inputs, frames = encoder.inputs(samples), encoder.frames(len(samples))
        else:
            frames = len(features.arrays["codes"])
        codes = np.zeros((frames, self._blueprint.codec.codebooks), np.int64)
        return Cloning(features, inputs, Clone(np.zeros(encoder.width, np.float32), codes, ref_text))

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
            )
        return Reference.of(source), None if alone else ref_text

    def _features_of(self, digest: str) -> _Features:
        with self._lock:
            features = self._features.setdefault(digest, _Features())
            self._features.move_to_end(digest)
            if len(self._features) > KEPT_CLIPS:
                self._features.popitem(last=False)
        return features
