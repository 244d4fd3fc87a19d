"""The family's configuration, and its pipeline: an understanding branch that decodes, and one that draws."""

import math
from dataclasses import dataclass, replace
from functools import partial

from omnihal.models.rotary import RotaryConfig
from omnihal.models.sensenova.denoiser import Denoiser, DenoiserConfig
from omnihal.models.sensenova.heads import PIXEL_HEAD_PATCH
from omnihal.models.sensenova.inputs import LARGEST_INPUT
from omnihal.models.sensenova.vision import Vision, VisionConfig
from omnihal.models.text.decoder import TextConfig, TextDecoder, token_bytes
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

MODEL_TYPE = "neo_chat"


@dataclass(frozen=True)
class ImageConfig(TextConfig):
    denoiser: DenoiserConfig
    base_noise: float
    base_tokens: int
    most_noise: float

    @staticmethod
    def read(config: Config) -> "ImageConfig":
        config.only("template", "neo1_0")
        config.only("downsample_ratio", 0.5)
        config.only("noise_scale_mode", "resolution")
        config.only("fm_head_layers", 2)
        for absent in ("extra_num_layers_post", "concat_time_token_num", "use_adaLN"):
            config.only(absent, 0)
        language = config.section("llm_config")
        language.only("model_type", "qwen3")
        language.only("rope_scaling")
        language.only("use_sliding_window", False)
        text, vision = TextConfig.read(language), VisionConfig.read(config.section("vision_config"))
        if text.stack.rotary != RotaryConfig(text.stack.rotary.theta):
            language.refuse("rope_parameters", "and omnihal does not scale three rotary axes")
        if text.stack.head_dim % 8:
            language.refuse("head_dim", "and three rotary axes need a multiple of 8")
        pixel_head = config.flag("use_pixel_head")
        if pixel_head and vision.patch != PIXEL_HEAD_PATCH:
            config.refuse("use_pixel_head", f"which needs a patch_size of {PIXEL_HEAD_PATCH}")
        rotary = replace(text.stack.rotary, grid_theta=language.positive("rope_theta_hw"))
        stack = replace(text.stack, rotary=rotary, head_norms=("norm", "norm_hw"))
        return ImageConfig(
            stack,
            text.vocabulary,
            text.tied or config.flag("tie_word_embeddings"),
            text.max_context,
            DenoiserConfig(stack, vision, pixel_head, config.flag("add_noise_scale_embedding")),
            config.number("noise_scale"),
            config.integer("noise_scale_base_image_seq_len"),
            config.positive("noise_scale_max_value"),
        )

    def noise_scale(self, tokens: int) -> float:
        """Of the first noise of a picture of this many tokens."""
        return min(self.base_noise * math.sqrt(tokens / self.base_tokens), self.most_noise)

    @property
    def survives_float16(self) -> bool:
        """It is trained in bfloat16, and nothing shows that the released weights stay in range."""
        return False

    def check_split(self, settings: Settings) -> None:
        settings.refuse_ranks("only text models run as a pipeline; use tensor_parallel", "pipeline_parallel")
        self.stack.check_split(settings)

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        loader.check_room(self.weights_per_step + self.stack.weight_count, unquantised=self.head_weights)
        with loader.open() as weights:
            decoder = TextDecoder(self, weights / "language_model", ops)
            vision = Vision(self.denoiser.vision, weights / "vision_model.embeddings", self.stack.width)
            denoiser = Denoiser(self.denoiser, weights, ops)
        longest = LARGEST_INPUT // self.denoiser.vision.side**2
        decoder.shape = replace(decoder.shape, axes=3, longest_block=longest)
        read_bytes = partial(token_bytes, loader, self.vocabulary)
        return Pipeline(decoder, token_bytes=read_bytes, diffusion=denoiser, embed_block=vision.read_photo)
