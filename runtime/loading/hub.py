"""Downloads the files of one commit from Hugging Face, into its cache."""

import textwrap
from functools import cached_property
from pathlib import Path, PurePosixPath

from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


class Repository:
    """The first download settles the commit, and every later file is asked for by name at that commit.

    The repository's listing settles nothing, since a mirror's can run ahead of the files that it holds.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self.snapshot: Path | None = None
        """The commit's folder in the cache, once a file has been fetched."""
        self.unreachable: str | None = None
        """The error's text, once the hub has failed to answer and only the cache is used."""
        self._absent: set[str] = set()
        self._was_cached = False

    def fetch(self, file: str) -> bool:
        """Puts the file in `snapshot`. False if the commit has no such file."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if self.snapshot and (self.snapshot / file).is_file():
            return True
        if file in self._absent or self.unreachable:
            return False
        try:
            cached = try_to_load_from_cache(self.name, file, revision=self._revision)
            if self.snapshot and cached is not None:  # The cache also remembers the files that are absent.
                return False
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
            if not self._is_absent(file, error):
                raise CheckpointError(self._explain(error)) from error
            self._absent.add(file)
            return False
        snapshot = path.absolute().parents[len(PurePosixPath(file).parts) - 1]
        if self.snapshot is None:
            self.snapshot, self._revision = snapshot, snapshot.name
            self._was_cached = cached is not None and any(snapshot.rglob("*.safetensors"))
        elif snapshot != self.snapshot:
            raise CheckpointError(
                f"{file} of {self.name} came from commit {snapshot.name} and its other files from "
                f"{self._revision}; try again, or check the mirror in HF_ENDPOINT"
            )
        return True

    @cached_property
    def listing(self) -> list[str] | None:
        """None if the hub gives none."""
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.name, revision=self._revision)
        except Exception:
            return None

    def cached_files(self) -> list[str]:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self.name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return []
        return [file.relative_to(folder).as_posix() for file in Path(folder).rglob("*")]

    def _is_absent(self, file: str, error: Exception) -> bool:
        """A failed download is not taken for an absent file, which would change the model in silence."""
        from huggingface_hub import errors

        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return True
        if self.snapshot is None:
            return False
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return True
        if self.listing is not None:  # Some mirrors answer 403 for a file that they lack.
            return file not in self.listing
        # Weights are fetched last, so a snapshot that had them before has the files that go with them.
        if self._was_cached or isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            self.unreachable = self._explain(error)
        return self.unreachable is not None

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        if isinstance(error, PermissionError):
            return f"cannot download {self.name} into {error.filename}; set HF_HOME"
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated; accept its terms on Hugging Face, and set HF_TOKEN to a token of "
                "that account"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no branch, tag or commit {self._revision!r}; check revision"
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        return (
            f"{self.name!r} is no folder, and does not download from Hugging Face; check its name, the "
            f"network, and HF_TOKEN if it is private ({textwrap.shorten(describe(cause or error), 120)})"
        )
