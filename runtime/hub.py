"""Downloads from Hugging Face, into its cache."""

import textwrap
from pathlib import Path
from typing import Any

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

_OTHER_RUNTIMES = ["onnx/*", "original/*", "consolidated*"]


def download(repository: str, wanted: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **(options | {"disable": True}))

    try:
        folder = snapshot_download(
            repository,
            allow_patterns=wanted,
            ignore_patterns=_OTHER_RUNTIMES,
            tqdm_class=Silent if quiet else None,
        )
    except PermissionError as error:
        raise CheckpointError(f"cannot download {repository} into {error.filename}; set HF_HOME") from error
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise CheckpointError(
            f"{repository!r} is no folder, and does not download from Hugging Face; check its name, your "
            f"access and the network ({textwrap.shorten(describe(error), 120)})"
        ) from error
    return Path(folder)
