"""Checkpoints and adapters with one file changed."""

import io
import json
import shutil
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.numpy import save

import omnihal
from tests.image_cases import TINY
from tests.stress.limits.caps import case, refused
from tests.stress.limits.files import text_checkpoint

pytestmark = pytest.mark.limits

_SHARD, _INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


def _file(name: str, content: str | bytes | None) -> dict[str, Any]:
    """Of the tiny image model. None removes it."""
    return {"files": {name: content}}


def _config(**values: object) -> dict[str, Any]:
    config = json.loads((TINY / "config.json").read_text())["llm_config"] | {"layer_types": None} | values
    return _file("config.json", json.dumps(config)) | {"random": True}


def _template(source: str) -> dict[str, Any]:
    return _file("chat_template.jinja", source) | {"random": True}


def _shard_named(name: str) -> dict[str, Any]:
    return _file(_INDEX, json.dumps({"weight_map": {"a": name}}))


def _pickle() -> bytes:
    torch.save({}, file := io.BytesIO())
    return file.getvalue()


def _adapter(file: str) -> dict[str, Any]:
    module = "language_model.model.layers.0.self_attn.q_proj"
    tensors = save({f"{module}.lora_{side}.weight": np.ones((1, 1), np.float32) for side in "AB"})
    return {"files": {file: tensors, "adapter_config.json": "{}"}, "lora": file}


CASES = [
    case("Only a pickle", "only safetensors", lambda: {"files": {_INDEX: None, "model.bin": _pickle()}}),
    case("A pickle named .safetensors", "is a pickle", lambda: _file(_SHARD, _pickle())),
    case("An adapter in a .bin file", "only safetensors", lambda: _adapter("adapter.bin")),
    case("A shard in the folder above", "outside", lambda: _shard_named("../a.safetensors")),
    case("A header that claims 2^60 bytes", "damaged", lambda: _file(_SHARD, bytes(7) + b"\x10{}")),
    case("A Git LFS pointer", "git lfs pull", lambda: _file(_SHARD, "version https://git-lfs.github.com")),
    case("Terabytes of random weights", "device has", lambda: _config(hidden_size=2**18, vocab_size=2**22)),
    case("A template with range(10**9)", "Range too big", lambda: _template("{{ range(10**9) | sum }}")),
    case(
        "A template that recurses",
        "Recursion",
        lambda: _template("{% block a %}{{ self.a() }}{% endblock %}"),
    ),
    case(
        "A template that reaches for Python",
        "unsafe",
        lambda: _template("{{ cycler.__init__.__globals__ }}"),
    ),
]


@pytest.mark.parametrize(("says", "arguments"), CASES)
def test_load_refuses(tmp_path, says, arguments):
    folder, changes = tmp_path / "changed", arguments()
    random, lora = changes.get("random", False), changes.get("lora")
    text_checkpoint(folder) if random else shutil.copytree(TINY, folder)
    for name, content in changes["files"].items():
        (folder / name).unlink(missing_ok=True)
        if content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings = {"device": "cpu", "max_context": 64, "random_weights": random, "lora": lora and folder / lora}
    with refused(says), omnihal.load(folder, **settings) as model:
        model.generate("Hi", max_tokens=1)
