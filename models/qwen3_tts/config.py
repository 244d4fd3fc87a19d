"""The whole model's configuration, and the pipeline that is built from it."""

from dataclasses import dataclass

import numpy as np

from omnihal.models.protocols.speech import TASKS
from omnihal.models.qwen3_tts.codec import CodecConfig, CodecDecoder
from omnihal.models.qwen3_tts.talker import Talker, TalkerConfig
from omnihal.models.qwen3_tts.voice_encoder import VoiceEncoder, VoiceEncoderConfig
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.layers.pipeline import Encoder, Pipeline
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

CODEC_FOLDER = "speech_tokenizer"


@dataclass(frozen=True)
class SpeechConfig:
    talker: TalkerConfig
    codec: CodecConfig
    max_context: int
    task: str
    encoder: VoiceEncoderConfig | None
    """Only a Base checkpoint, which clones, has one."""

    @staticmethod
    def read(checkpoint: Checkpoint) -> "SpeechConfig":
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
        return SpeechConfig(talker, codec, context, task, encoder)

    @property
    def weights_per_step(self) -> int:
        return self.talker.weights_per_frame

    @property
    def head_weights(self) -> int:
        return self.talker.head_weights

    @property
    def survives_float16(self) -> bool:
        """It is trained in bfloat16, and nothing shows that the released weights stay in range."""
        return False

    def check_split(self, settings: Settings) -> None:
        settings.refuse_ranks(
            "a speech model cannot be split; leave it at 1, and run a replica on each device"
        )

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        with loader.open() as weights, loader.open(CODEC_FOLDER) as codec:
            talker = Talker(self.talker, weights / "talker", ops, max_batch, clones=self.encoder is not None)
            decoder = CodecDecoder(self.codec, codec.unquantised / "decoder", ops)
            if self.encoder is None:
                codec.leave("encoder", "only cloning encodes audio")
                weights.leave("speaker_encoder", "a fine-tune of Base may keep it, and only cloning uses it")
                return Pipeline(talker, decoder)
            encoder = VoiceEncoder(self.encoder, weights / "speaker_encoder", codec / "encoder")
            example = self.encoder.inputs(np.zeros(self.encoder.sample_rate, np.float32))
            return Pipeline(talker, decoder, Encoder(encoder.encode, example))
