"""The whole model's configuration, and the pipeline that is built from it."""

from dataclasses import dataclass

from omnihal.models.config import Config
from omnihal.models.qwen3_tts.codec import CodecConfig, CodecDecoder
from omnihal.models.qwen3_tts.talker import Talker, TalkerConfig
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.pipeline import Pipeline
from omnihal.runtime.weights import WeightLoader

CODEC_FOLDER = "speech_tokenizer"


@dataclass(frozen=True)
class SpeechBlueprint:
    talker: TalkerConfig
    codec: CodecConfig
    max_context: int

    @staticmethod
    def read(checkpoint: Checkpoint) -> "SpeechBlueprint":
        config = Config.read(checkpoint, "config.json")
        config.only("tokenizer_type", "qwen3_tts_tokenizer_12hz")
        if config.string("tts_model_type", "custom_voice") != "custom_voice":
            config.refuse("tts_model_type", "which omnihal does not implement; use a CustomVoice checkpoint")
        section = config.section("talker_config")
        talker = TalkerConfig.read(section)
        codec = CodecConfig.read(Config.read(checkpoint, f"{CODEC_FOLDER}/config.json"))
        if (talker.codebooks, talker.codebook_size) != (codec.codebooks, codec.codebook_size):
            raise CheckpointError(
                f"the talker makes {talker.codebooks} codes below {talker.codebook_size}, and the codec in "
                f"{CODEC_FOLDER}/ takes {codec.codebooks} below {codec.codebook_size}"
            )
        return SpeechBlueprint(talker, codec, section.integer("max_position_embeddings", 32_768, low=2))

    @property
    def weights_per_step(self) -> int:
        return self.talker.weights_per_frame

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        with loader.open() as weights, loader.open(CODEC_FOLDER) as codec:
            codec.leave("encoder", "only cloning encodes audio")
            talker = Talker(self.talker, weights / "talker", ops, max_batch)
            return Pipeline(talker, CodecDecoder(self.codec, codec / "decoder", ops))
