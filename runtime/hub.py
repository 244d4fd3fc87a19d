"""Downloads from Hugging Face, into its cache."""

import textwrap
from pathlib import Path, PurePosixPath
from typing import Any

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"

_OTHER_RUNTIMES = ["onnx/*", "original/*", "consolidated*"]


def download(repository: str, wanted: list[str], quiet: bool) -> Path:
    try:
        try:
            return _as_one_commit(repository, wanted, quiet)
        except Exception as error:
            if _is_not_found(error) and (folder := _file_by_file(repository, wanted)):
                return folder
            raise
    except PermissionError as error:
        raise CheckpointError(f"cannot download {repository} into {error.filename}; set HF_HOME") from error
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise CheckpointError(
            f"{repository!r} is no folder, and does not download from Hugging Face; check its name, your "
            f"access and the network ({textwrap.shorten(describe(error), 120)})"
        ) from error


def _as_one_commit(repository: str, wanted: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **(options | {"disable": True}))

    folder = snapshot_download(
        repository,
        allow_patterns=wanted,
        ignore_patterns=_OTHER_RUNTIMES,
        tqdm_class=Silent if quiet else None,
    )
    return Path(folder)


def _is_not_found(error: BaseException | None) -> bool:
    """The client may wrap the reply's error in one of its own."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 404 or _is_not_found(error.__cause__)


def _file_by_file(repository: str, wanted: list[str]) -> Path | None:
    """A mirror may name a newer commit than it holds. Its main branch still has the files."""
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    files = filter_repo_objects(
        list_repo_files(repository), allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES
    )
    folders = {
        Path(hf_hub_download(repository, file)).parents[len(PurePosixPath(file).parts) - 1] for file in files
    }
    if len(folders) > 1:
        raise OSError("its files come from different commits")
    return folders.pop() if folders else None
