"""`omnihal image`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import omnihal
from omnihal.cli.flags import LoadFlags, ModelArgument
from omnihal.cli.progress import FIRST_STEP, progress, where
from omnihal.image.size import parse_size

if TYPE_CHECKING:
    from omnihal.image.results import PictureChunk


@dataclass(frozen=True)
class ImageFlags:
    images: Annotated[
        list[str] | None, Option("--image", metavar="PATH", help="A photo to edit. Repeatable.")
    ] = None
    size: Annotated[str | None, Option(metavar="WxH", help="In pixels, such as 2048x2048.")] = None
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None
    cfg_scale: Annotated[float | None, Option(help="How closely to follow the prompt. 1 is unguided.")] = None
    img_cfg_scale: Annotated[float | None, Option(help="How closely an edit follows its photos.")] = None
    cfg_norm: Annotated[str | None, Option(help="none, global, channel or cfg_zero_star.")] = None
    cfg_interval: Annotated[
        tuple[float, float] | None, Option(metavar="FROM TO", help="When to guide: 0 is noise, 1 the image.")
    ] = None
    timestep_shift: Annotated[float | None, Option(help="Above 1, more steps are near the noise.")] = None
    think: Annotated[bool | None, Option(help="Plan the image in words first.")] = None
    seed: Annotated[int | None, Option(help="Makes an image repeatable.")] = None
    resize_inputs: Annotated[bool | None, Option(help="Scale the photos to the trained area.")] = None

    def options(self) -> Any:
        if self.size is None:
            return asdict(self)
        if not (size := parse_size(self.size)):
            raise omnihal.InvalidRequest(f"--size must be WIDTHxHEIGHT, such as 2048x2048, not {self.size!r}")
        return asdict(self) | {"size": size}


def image(
    model: ModelArgument,
    prompt: Annotated[str, Argument(help="What to draw, or how to change the photos.")],
    output: Annotated[Path, Option("--output", "-o", help="A .png, .jpg or .webp file.")],
    flags: ImageFlags,
    load: LoadFlags,
) -> None:
    """Draw an image, or edit photos, into a file."""
    from omnihal.image.file import image_writer
    from omnihal.model import Model
    from omnihal.models.photos import SharedPhoto
    from omnihal.models.protocols import as_painter
    from omnihal.output_file import check_not_an_input

    check_not_an_input(output, [*(flags.images or ()), model, load.lora])
    options = flags.options() | {"images": [SharedPhoto(path) for path in flags.images or ()]}
    with image_writer(output) as write:
        plan = load.plan(model)
        as_painter(plan.processor).drawing(prompt, options, None)  # Its checks come before the download.
        plan = plan.download()
        with progress(f"Loading {model}") as show, Model(plan) as loaded:
            chunks = loaded.stream_image(prompt, **options)
            show(FIRST_STEP)
            for count, chunk in enumerate(chunks, 1):
                show(_doing(chunk, count))
        picture = chunk.picture
        assert picture is not None
        write(picture.image)
    if picture.thought:
        print(picture.thought, file=sys.stderr)
    wrote = f"{picture.image.width}x{picture.image.height} pixels to {output} on {where(loaded)}"
    print(f"omnihal: wrote {wrote}, with seed {picture.seed}", file=sys.stderr)


def _doing(chunk: "PictureChunk", count: int) -> str:
    if chunk.stage == "think":
        return f"Thinking: {count} tokens"
    return f"Drawing: {chunk.step} of {chunk.steps} steps"
