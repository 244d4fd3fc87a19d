"""Whisper's configuration."""

from dataclasses import dataclass

from omnihal.models.whisper.decoder import Decoder
from omnihal.models.whisper.encoder import Encoder
from omnihal.models.whisper.layers import StackConfig
from omnihal.models.whisper.spectrogram import HOP, SAMPLE_RATE, WINDOW
from omnihal.models.whisper.vocabulary import Vocabulary
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import TokenTable
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

MODEL_TYPE = "whisper"


@dataclass(frozen=True)
class WhisperConfig:
    encoder: StackConfig
    decoder: StackConfig
    bands: int
    vocabulary: Vocabulary
    tied: bool

    @staticmethod
    def read(checkpoint: Checkpoint) -> "WhisperConfig":
        config = Config.read(checkpoint, "config.json")
        config.only("architectures", ["WhisperForConditionalGeneration"])
        config.only("activation_function", "gelu")
        config.only("scale_embedding", False)
        features = Config.read(checkpoint, "preprocessor_config.json", optional=True)
        for key, value in (("sampling_rate", SAMPLE_RATE), ("hop_length", HOP), ("n_fft", WINDOW)):
            features.only(key, value)
        encoder = StackConfig.read(config, "encoder", config.integer("max_source_positions", low=100))
        decoder = StackConfig.read(config, "decoder", config.integer("max_target_positions", low=8))
        generation = Config.read(checkpoint, "generation_config.json", optional=True)
        vocabulary = Vocabulary.read(config, generation, encoder.positions)
        bands, tied = config.integer("num_mel_bins", low=16), config.flag("tie_word_embeddings", True)
        return WhisperConfig(encoder, decoder, bands, vocabulary, tied)

    @property
    def max_context(self) -> int:
        return self.decoder.positions

    @property
    def weights_per_step(self) -> int:
        return self.decoder.weight_count(projections=6) + self.head_weights

    @property
    def head_weights(self) -> int:
        return self.vocabulary.size * self.decoder.width

    @property
    def survives_float16(self) -> bool:
        return True

    def check_split(self, settings: Settings) -> None:
        settings.refuse_ranks("Whisper runs on one device; leave it at 1")

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        encoding = self.encoder.weight_count(projections=4)
        loader.check_room(self.weights_per_step + encoding, unquantised=self.head_weights + encoding)
        with loader.open() as weights:
            size = (self.vocabulary.size, self.decoder.width)
            tied = self.tied and weights.tie("proj_out.weight", to="model.decoder.embed_tokens.weight")
            embedding = TokenTable(weights / "model.decoder.embed_tokens", ops, *size)
            head = embedding if tied else TokenTable(weights / "proj_out", ops, *size)
            decoder = Decoder(self.decoder, self.vocabulary, weights / "model.decoder", ops, embedding, head)
            encoder = Encoder(self.encoder, self.bands, weights.unquantised / "model.encoder", ops, decoder)
            return Pipeline(decoder, source_encoder=encoder)
