"""Writes a result as a file to listen to or look at. Both sides' files come from this one writer."""

import wave
from pathlib import Path

import numpy as np
from PIL import Image

from ci.compare.side import Arrays


def save_media(result: Arrays, folder: Path, stem: str) -> str | None:
    """Returns the file's name, if the result has any to write."""
    if "audio" in result:
        with wave.open(str(folder / f"{stem}.wav"), "wb") as file:
            file.setparams((1, 2, int(result["sample_rate"]), 0, "NONE", ""))
            file.writeframes((np.nan_to_num(result["audio"]).clip(-1, 1) * 32767).astype("<i2").tobytes())
        return f"{stem}.wav"
    if "pixels" in result:
        levels = (np.nan_to_num(result["pixels"]) / 2 + 0.5).clip(0, 1) * 255
        Image.fromarray(levels.round().astype(np.uint8).transpose(1, 2, 0)).save(folder / f"{stem}.png")
        return f"{stem}.png"
    return None
