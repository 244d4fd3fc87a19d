"""The whole model's configuration, and the pipeline that is built from it."""

from dataclasses import dataclass

import numpy as np

from omnihal.models.qwen3_tts.codec import CodecConfig, CodecDecoder
from omnihal.models.qwen3_tts.talker import Talker, TalkerConfig
from omnihal.models.qwen3_tts.voice_encoder import VoiceEncoder, VoiceEncoderConfig
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.config import Config
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.pipeline import Encoder, Pipeline
from omnihal.runtime.weights import WeightLoader

CODEC_FOLDER = "speech_tokenizer"
TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
"""As config.json has them, and as the checkpoints are named."""


@dataclass(frozen=True)
class SpeechBlueprint:
    talker: TalkerConfig
    codec: CodecConfig
    max_context: int
    task: str
    encoder: VoiceEncoderConfig | None
    """Only a Base checkpoint, which clones, has one."""

    @staticmethod
    def read(checkpoint: Checkpoint) -> "SpeechBlueprint":
        config = Config.read(checkpoint, "config.json")
        config.only("tokenizer_type", "qwen3_tts_tokenizer_12hz")
        if (task := config.string("tts_model_type", "custom_voice")) not in TASKS:
            config.refuse("tts_model_type", f"and omnihal runs: {', '.join(TASKS)}")
        section = config.section("talker_config")
        talker = TalkerConfig.read(section)
        codec_config = Config.read(checkpoint, f"{CODEC_FOLDER}/config.json")
        codec = CodecConfig.read(codec_config)
        if (talker.codebooks, talker.codebook_size) != (codec.codebooks, codec.codebook_size):
            raise CheckpointError(
                f"the talker makes {talker.codebooks} codes below {talker.codebook_size}, and the codec in "
                f"{CODEC_FOLDER}/ takes {codec.codebooks} below {codec.codebook_size}"
            )
        encoder = VoiceEncoderConfig.read(config, codec_config) if task == "base" else None
        context = section.integer("max_position_embeddings", 32_768, low=2)
        return SpeechBlueprint(talker, codec, context, task, encoder)

    @property
    def weights_per_step(self) -> int:
        return self.talker.weights_per_frame

    def check_split(self, tensor_parallel: int, cfg_parallel: int) -> None:
        for name, ranks in (("tensor_parallel", tensor_parallel), ("cfg_parallel", cfg_parallel)):
            if ranks != 1:
                raise InvalidRequest(
                    f"{name} is {ranks}, and a speech model cannot be split; leave it at 1, and run a "
                    "replica on each device"
                )

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        with loader.open() as weights, loader.open(CODEC_FOLDER) as codec:
            talker = Talker(self.talker, weights / "talker", ops, max_batch, clones=self.encoder is not None)
            decoder = CodecDecoder(self.codec, codec / "decoder", ops)
            if self.encoder is None:
                codec.leave("encoder", "only cloning encodes audio")
                return Pipeline(talker, decoder)
            encoder = VoiceEncoder(self.encoder, weights / "speaker_encoder", codec / "encoder")
            example = self.encoder.inputs(np.zeros(self.encoder.sample_rate, np.float32))
            return Pipeline(talker, decoder, Encoder(encoder.encode, example))
