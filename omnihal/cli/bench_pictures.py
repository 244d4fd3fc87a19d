"""`omnihal bench` for an image model: its flags and its lines."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from omnihal.cli.image import ImageFlags

if TYPE_CHECKING:
    from omnihal.bench.pictures import Drawing, PictureResult


@dataclass(frozen=True)
class PictureFlags:
    size: Annotated[str | None, Option(metavar="WxH", help="Of a picture (1024x1024).")] = None
    cfg_scale: Annotated[float | None, Option(help="Of a picture (1, which is unguided).")] = None
    think: Annotated[bool, Option("--think", help="Time a thought before each picture.")] = False

    def drawing(self, steps: int | None, prompt_tokens: int | None) -> "Drawing":
        from omnihal.bench.pictures import Drawing

        given = ImageFlags(steps=steps, **asdict(self)).options() | {"prompt_tokens": prompt_tokens}
        return Drawing(**{name: value for name, value in given.items() if value is not None})


def picture_lines(result: "PictureResult") -> Iterator[str]:
    drawing = result.drawing
    yield (
        f"{drawing.size[0]}x{drawing.size[1]} in {drawing.steps} steps, with cfg_scale {drawing.cfg_scale:g} "
        f"and {drawing.prompt_tokens} prompt tokens"
    )
    rates = f"multiplying at {result.product_tflop_s:.3g} TFLOP/s"
    yield f"floors: {rates}, reading at {result.bandwidth_gb_s:.0f} GB/s"
    for name, figure in (
        ("prefill", result.prefill),
        ("think, a token", result.think_token),
        ("denoise, a step", result.denoise_step),
        ("denoise", result.denoise),
        ("the picture", result.picture),
    ):
        if figure:
            yield f"{name}: {figure.ms:.2f} ms (floor: {figure.share_of_floor:.0%} of that)"
    yield f"encode to PNG: {result.encode_ms:.2f} ms more"
    yield f"memory: {result.memory_gib:.2f} GiB beside a KV pool of {result.pool_gib:.2f} GiB"
