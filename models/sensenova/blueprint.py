"""The family's configuration, and its pipeline: an understanding branch that decodes, and one that draws."""

import math
from dataclasses import dataclass, replace
from functools import partial

from omnihal.models.sensenova.denoiser import Denoiser, DenoiserConfig
from omnihal.models.sensenova.heads import PIXEL_HEAD_PATCH
from omnihal.models.sensenova.inputs import LARGEST_INPUT
from omnihal.models.sensenova.vision import Vision, VisionConfig
from omnihal.models.text.decoder import TextBlueprint, TextDecoder
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.config import Config
from omnihal.runtime.pipeline import Pipeline
from omnihal.runtime.weights import WeightLoader

MODEL_TYPE = "neo_chat"


@dataclass(frozen=True)
class ImageBlueprint(TextBlueprint):
    denoiser: DenoiserConfig
    base_noise: float
    base_rows: int
    most_noise: float

    @staticmethod
    def read(config: Config) -> "ImageBlueprint":
        config.only("downsample_ratio", 0.5)
        config.only("noise_scale_mode", "resolution")
        config.only("fm_head_layers", 2)
        for absent in ("extra_num_layers_post", "concat_time_token_num", "use_adaLN"):
            config.only(absent, 0)
        language = config.section("llm_config")
        language.only("model_type", "qwen3")
        language.only("rope_scaling")
        text, vision = TextBlueprint.read(language), VisionConfig.read(config.section("vision_config"))
        if text.stack.head_dim % 8:
            language.refuse("head_dim", "and three rotary axes need a multiple of 8")
        pixel_head = config.flag("use_pixel_head")
        if pixel_head and vision.patch != PIXEL_HEAD_PATCH:
            config.refuse("use_pixel_head", f"which needs a patch_size of {PIXEL_HEAD_PATCH}")
        rotary = replace(text.stack.rotary, grid_theta=language.positive("rope_theta_hw"))
        stack = replace(text.stack, rotary=rotary, head_norms=("norm", "norm_hw"))
        return ImageBlueprint(
            stack,
            text.vocabulary,
            text.tied or config.flag("tie_word_embeddings"),
            text.max_context,
            DenoiserConfig(stack, vision, pixel_head, config.flag("add_noise_scale_embedding")),
            config.number("noise_scale"),
            config.integer("noise_scale_base_image_seq_len"),
            config.positive("noise_scale_max_value"),
        )

    def noise_scale(self, rows: int) -> float:
        return min(self.base_noise * math.sqrt(rows / self.base_rows), self.most_noise)

    def check_split(self, tensor_parallel: int, cfg_parallel: int) -> None:
        self.stack.check_split(tensor_parallel)

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        loader.check_room(self.weights_per_step + self.stack.weight_count)
        with loader.open() as weights:
            decoder = TextDecoder(self, weights / "language_model", ops)
            eyes = Vision(self.denoiser.vision, weights / "vision_model.embeddings", self.stack.width)
            denoiser = Denoiser(self.denoiser, weights, ops)
        longest = LARGEST_INPUT // self.denoiser.vision.side**2
        decoder.shape = replace(decoder.shape, axes=3, longest_block=longest)
        spellings = partial(self.spellings, loader)
        return Pipeline(decoder, spellings=spellings, iterative=denoiser, embed_block=eyes.read_photo)
