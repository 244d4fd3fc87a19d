"""Speaks a text into a file, and keeps each finished part so that a later run can go on from it."""

import hashlib
import json
import logging
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from omnihal.audio.file import audio_writer
from omnihal.audio.samples import Audio
from omnihal.cli.resume_file import FLOAT, PCM, Header, ResumeFile, open_resume_file
from omnihal.model import Model
from omnihal.models.protocols.speech import language_name, note
from omnihal.models.sampling import read_seed
from omnihal.plan import Plan
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import FinishReason
from omnihal.speech.order import Order
from omnihal.speech.parts import whole_parts

log = logging.getLogger("omnihal")

_SETTINGS_OF_THE_MODEL = ("random_weights", "quantize", "kv_dtype")
"""Beside the dtype. The device and the batch's size may change, since they may be why a run has ended."""


class Recital:
    def __init__(self, output: Path, order: Order, options: Mapping[str, Any], kept: ResumeFile) -> None:
        assert isinstance(order.text, str)
        self._output, self._order, self._text, self._kept = output, order, order.text, kept
        seed = options.get("seed")
        self._options = {**options, "seed": read_seed(seed, 63)}
        self._tag = secrets.token_hex(4)
        self.seconds = 0.0
        """Of the audio in the output so far."""
        if header := kept.header:
            self._options["seed"], self._tag = header.seed if seed is None else seed, header.tag
            flags = {name: None for name in header.inputs if name.startswith("--")}  # This run may lack one.
            self._check(flags | self._request_inputs())

    def speak(self, plan: Plan, model: Model, report: Callable[[float], None]) -> FinishReason:
        """`report` hears what share of the text is done, whenever the output has grown."""
        if self._kept.header:
            self._check(_model_inputs(plan, model))
        with audio_writer(self._output, model.sample_rate, self._tag) as write:

            def play(audio: Audio, characters: int, last: bool) -> None:
                write(audio := self._order.tempo.add(audio, last))
                self.seconds += len(audio) / model.sample_rate
                report(characters / len(self._text))

            characters = frames = 0
            for count, (part_frames, audio) in enumerate(self._kept.parts()):
                characters, frames = self._parts[0][count], frames + part_frames
                play(audio, characters, False)
            bound = self._options.get("max_frames")
            rest: Any = {"speed": None, "max_frames": bound and bound - frames, "resume_from": characters}
            part = []
            for chunk in model.stream_speech(self._text, **self._options | rest):
                part.append(chunk)
                if chunk.characters > characters and not chunk.finish_reason:
                    if not self._kept.header:
                        self._begin(self._request_inputs() | _model_inputs(plan, model))
                    self._kept.add(sum(len(c.codes) for c in part), np.concatenate([c.audio for c in part]))
                    characters, part = chunk.characters, []
                play(chunk.audio, chunk.characters, chunk.finish_reason is not None)
        self._kept.finished = True
        assert chunk.finish_reason is not None
        return chunk.finish_reason

    def _begin(self, inputs: Mapping[str, str]) -> None:
        # Every format is written from 16 bits, but a change of speed comes before that.
        samples = FLOAT if self._order.tempo.changes_speed else PCM
        self._kept.begin(Header(self._options["seed"], self._tag, samples, inputs))

    @cached_property
    def _parts(self) -> tuple[list[int], str]:
        """Where each ends, and a digest of them all. A text that was only wrapped anew has the same one."""
        ends, digest = [], hashlib.sha256()
        for part in whole_parts(self._text):
            ends.append(part.characters)
            digest.update(json.dumps(part.text).encode())
        return ends, digest.hexdigest()

    def _request_inputs(self) -> dict[str, str]:
        options, cloning = dict(self._options), self._order.cloning
        name, *_ = [options.pop(each, None) for each in ("voice", "ref_audio", "ref_text")]
        options["language"] = language_name(options.get("language"))
        options["instructions"] = note("instructions", options.get("instructions"))
        inputs = {f"--{key.replace('_', '-')}": _digest(v) for key, v in options.items() if v is not None}
        voice = [cloning.digest, cloning.stand_in.ref_text] if cloning else name and name.lower()
        return {"the text": self._parts[1], "the voice": _digest(voice)} | inputs

    def _check(self, inputs: Mapping[str, str | None]) -> None:
        assert self._kept.header is not None
        earlier = self._kept.header.inputs
        if changed := [name for name, digest in inputs.items() if digest != earlier.get(name)]:
            raise InvalidRequest(
                f"cannot resume: {' and '.join(changed)} changed since the interrupted run; "
                f"go back to what it had, or delete {self._kept.path} to start again"
            )


@contextmanager
def open_recital(output: Path, order: Order, options: Mapping[str, Any], resume: bool) -> Iterator[Recital]:
    with open_resume_file(output) as kept:
        if kept.header and not resume:
            raise InvalidRequest(
                f"an interrupted run has left its speech in {kept.path}; "
                "add --resume to go on, or delete that file to start again"
            )
        if resume and not kept.header:
            log.warning("no earlier run has left a finished part for %s, so this one starts anew", output)
        recital = Recital(output, order, options, kept)
        try:
            yield recital
        except BaseException:
            if kept.header and recital.seconds:
                log.warning("the finished parts are in %s; add --resume to the command to go on", kept.path)
            raise


def _model_inputs(plan: Plan, model: Model) -> dict[str, str]:
    """By content, so that a checkpoint may be moved or downloaded again."""
    configs = [
        plan.checkpoint.json(name, optional=True) for name in ("config.json", "generation_config.json")
    ]
    weights = sorted(_checksum(path) for path in plan.files or () if path.suffix == ".safetensors")
    settings = {name: value for name, value in vars(plan.settings).items() if name in _SETTINGS_OF_THE_MODEL}
    return {"the model": _digest([configs, weights, settings]), "the dtype": _digest(model.dtype)}


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
