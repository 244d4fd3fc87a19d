"""The fields that say how to draw, which every route reads. Ranges are the library's to check."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from omnihal.image.encoding import Format
from omnihal.image.size import parse_size
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Schema, Seed, gather, unnested
from omnihal.server.unsupported import PICTURE, refuse_unsupported

MAX_PICTURES = 10
MAX_PREVIEWS = 16

SYNONYMS = {
    "num_inference_steps": "steps",
    "guidance_scale": "cfg_scale",
    "true_cfg_scale": "cfg_scale",
    "num_outputs_per_prompt": "n",
    "partial_images": "previews",
}
NESTS = ("extra_params", "extra_body")


class Controls(Schema):
    """Those of `ImageOptions` that are passed on as they are."""

    steps: int | None = None
    cfg_scale: float | None = None
    img_cfg_scale: float | None = None
    cfg_norm: str | None = None
    cfg_interval: Annotated[Items[float], Field(min_length=2, max_length=2)] | None = None
    timestep_shift: float | None = None
    think: bool | None = None
    resize_inputs: bool | None = None
    previews: Annotated[int, Field(ge=0, le=MAX_PREVIEWS)] | None = None


class ImageFields(Controls):
    """Also takes `partial_images`, `extra_params`, and other servers' names for steps and guidance."""

    n: Annotated[int, Field(ge=1, le=MAX_PICTURES)] = 1
    seed: Seed = None
    size: str | None = None
    width: int | None = None
    height: int | None = None
    output_format: Format = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    background: Literal["auto", "opaque"] | None = None

    @classmethod
    def gathered(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, PICTURE)
        names = {name: name for name in ImageFields.model_fields} | SYNONYMS
        others = [(other, name, data.get(other)) for other, name in SYNONYMS.items()]
        for nest in NESTS:
            others += unnested(data, nest, names, PICTURE)
        return gather(data, others)

    @field_validator("size", mode="before")
    @classmethod
    def _written_size(cls, size: object) -> str | None:
        written = f"{size[0]}x{size[1]}" if isinstance(size, list) and len(size) == 2 else str(size).lower()
        if written not in ("auto", "") and not parse_size(written):
            raise ValueError("write auto, or WIDTHxHEIGHT as in 1024x768")
        return None if written in ("auto", "") else written

    @field_validator("output_format", mode="before")
    @classmethod
    def _usual_format(cls, name: object) -> object:
        return name.lower().replace("jpg", "jpeg") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _agree(self) -> "ImageFields":
        if (self.width is None) != (self.height is None):
            raise ApiError(400, "give both width and height, or size", param="size")
        if self.width is not None and self.dimensions != (self.width, self.height):
            raise ApiError(400, "size disagrees with width and height; send one of them", param="size")
        if self.output_format == "png" and self.output_compression != 100:
            message = "PNG loses nothing; for output_compression, set output_format to jpeg or webp"
            raise ApiError(400, message, param="output_compression")
        return self

    @property
    def dimensions(self) -> tuple[int, int] | None:
        if self.size:
            return parse_size(self.size)
        return None if self.width is None or self.height is None else (self.width, self.height)
