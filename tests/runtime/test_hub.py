"""Downloads from a mirror that names a commit which it does not hold."""

from types import SimpleNamespace

import huggingface_hub
import pytest

import omnihal
from omnihal.runtime.hub import download

FILES = ["config.json", "codec/config.json", "model.safetensors", "onnx/config.json", "remote.py"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    mirror = SimpleNamespace(status=404, commits=dict.fromkeys(FILES, "old"), fetched=[])

    def snapshot(repository, **options):
        reply = OSError(f"status {mirror.status}")
        reply.response = SimpleNamespace(status_code=mirror.status)
        raise FileNotFoundError(f"got {reply}") from reply

    def one_file(repository, file):
        mirror.fetched.append(file)
        return str(tmp_path / mirror.commits[file] / file)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: FILES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    return mirror


def test_the_wanted_files_come_from_its_main_branch(mirror, tmp_path):
    assert download("owner/name", ["*.json"], quiet=True) == tmp_path / "old"
    assert mirror.fetched == ["config.json", "codec/config.json"]


def test_files_of_two_commits_are_not_mixed(mirror):
    mirror.commits["model.safetensors"] = "new"
    with pytest.raises(omnihal.CheckpointError, match="different commits"):
        download("owner/name", ["*.json", "*.safetensors"], quiet=True)


def test_with_no_wanted_file_the_first_error_stands(mirror):
    with pytest.raises(omnihal.CheckpointError, match="status 404"):
        download("owner/name", ["*.txt"], quiet=True)


@pytest.mark.parametrize("status", [401, 403, 500])
def test_any_other_refusal_is_final(mirror, status):
    mirror.status = status
    with pytest.raises(omnihal.CheckpointError, match=f"status {status}"):
        download("owner/name", ["*.json"], quiet=True)
    assert not mirror.fetched
