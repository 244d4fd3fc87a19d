"""What cloning takes from a reference clip: an embedding of its speaker, and its codes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnihal.models.qwen3_tts import mel
from omnihal.models.qwen3_tts.codec_encoder import CodecEncoder, CodecEncoderConfig
from omnihal.models.qwen3_tts.speaker_encoder import SpeakerEncoder, SpeakerEncoderConfig
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class VoiceEncoderConfig:
    speaker: SpeakerEncoderConfig
    codec: CodecEncoderConfig
    sample_rate: int = mel.SAMPLE_RATE

    @staticmethod
    def read(model: Config, codec: Config) -> "VoiceEncoderConfig":
        """From the model's config.json and the codec's."""
        speaker = SpeakerEncoderConfig.read(model.section("speaker_encoder_config"))
        encoder = CodecEncoderConfig.read(codec)
        codec.only("input_sample_rate", mel.SAMPLE_RATE)
        codec.section("encoder_config").only("sampling_rate", mel.SAMPLE_RATE)
        for section, key, made in (
            (model.section("talker_config"), "hidden_size", speaker.width),
            (codec.section("decoder_config"), "num_quantizers", encoder.codebooks),
            (codec.section("decoder_config"), "codebook_size", encoder.codebook_size),
        ):
            if section.integer(key) != made:
                section.refuse(key, f"and the encoders for cloning have {made}")
        return VoiceEncoderConfig(speaker, encoder)

    @property
    def width(self) -> int:
        """Of the embedding."""
        return self.speaker.width

    @property
    def codebooks(self) -> int:
        return self.codec.codebooks

    def frames(self, samples: int) -> int:
        return -(-samples // self.codec.samples_per_frame)

    def inputs(self, samples: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        """The host's share of the work, for a mono clip at `sample_rate`."""
        # A reflection must be shorter than what it reflects.
        shortest = max(mel.WINDOW, (max(stage.padding for stage in self.speaker.stages) + 1) * mel.HOP)
        if len(samples) < shortest:
            raise InvalidRequest(
                f"the reference audio lasts {len(samples) / self.sample_rate:.3f} s; "
                f"give this model more than {shortest / self.sample_rate:.3f} s"
            )
        waveform = np.array(samples, np.float32)
        return {"waveform": waveform, "mel": mel.log_mel(waveform)}


class VoiceEncoder:
    """Computes in float32 whatever the model's dtype, since rounding changes which code is nearest."""

    def __init__(self, config: VoiceEncoderConfig, speaker: Weights, codec: Weights) -> None:
        """It uses no op table: each clip has a new length, and choosing kernels would stall streams."""
        self.speaker = SpeakerEncoder(config.speaker, speaker)
        self.codec = CodecEncoder(config.codec, codec)

    def encode(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives `embedding`, float32 [width], and `codes`, int64 [frames, codebooks]. It never waits."""
        return {
            "embedding": self.speaker(inputs["mel"]),
            "codes": self.codec.quantize(self.codec.latent(inputs["waveform"])),
        }
