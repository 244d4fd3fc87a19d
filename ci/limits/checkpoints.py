"""Checkpoints and adapters with one file changed."""

import io
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

import omnihal
from ci.limits.library import Text, refusal, text_checkpoint
from ci.limits.subject import IMAGE, MIB, Attempt, Case

_SHARD, _INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"
_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
_DOUBLING = "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
_COSTLY = "time or memory"


def _file(name: str, content: str | bytes | None) -> dict[str, Any]:
    """Of the tiny image model. None removes it."""
    return {"files": {name: content}}


def _config(**values: object) -> dict[str, Any]:
    config = json.loads((IMAGE / "config.json").read_text())["llm_config"] | {"layer_types": None} | values
    return _file("config.json", json.dumps(config)) | {"random": True}


def _template(source: str) -> dict[str, Any]:
    return _file("chat_template.jinja", source) | {"random": True}


def _shard_named(name: str) -> dict[str, Any]:
    return _file(_INDEX, json.dumps({"weight_map": {"a": name}}))


def _pickle() -> bytes:
    import torch

    torch.save({}, file := io.BytesIO())
    return file.getvalue()


def _adapter(file: str, **config: object) -> dict[str, Any]:
    module = "language_model.model.layers.0.self_attn.q_proj"
    tensors = save({f"{module}.lora_{side}.weight": np.ones((1, 1), np.float32) for side in "AB"})
    return {"files": {file: tensors, "adapter_config.json": json.dumps(config)}, "lora": file}


class Checkpoints(Text):
    title = "load"
    cases = (
        Case("Only a pickle", "only safetensors", lambda: {"files": {_INDEX: None, "model.bin": _pickle()}}),
        Case("A pickle named .safetensors", "is a pickle", lambda: _file(_SHARD, _pickle())),
        Case("An adapter in a .bin file", "only safetensors", lambda: _adapter("adapter.bin")),
        Case("A shard in the folder above", "outside", lambda: _shard_named("../a.safetensors")),
        Case(
            "A shard's name of a million letters",
            "longer than",
            lambda: _shard_named("a" * MIB + ".safetensors"),
        ),
        Case("A header that claims 2^60 bytes", "damaged", lambda: _file(_SHARD, bytes(7) + b"\x10{}")),
        Case(
            "A Git LFS pointer", "git lfs pull", lambda: _file(_SHARD, "version https://git-lfs.github.com")
        ),
        Case("A config of 100 MiB", "16 MiB", lambda: _file("config.json", bytes(100 * MIB))),
        Case(
            "A config of 5 million objects", "object", lambda: _file("config.json", f"[{'{},' * 5 * MIB}0]")
        ),
        Case("A config of a million levels", "nests", lambda: _file("config.json", "[" * MIB)),
        Case("A number of a million digits", "digits", lambda: _file("config.json", "9" * MIB)),
        Case("A tokenizer of 100 MiB", "64 MiB", lambda: _file("tokenizer.json", bytes(100 * MIB))),
        Case("A token's id of 4 billion", "below", lambda: _file("added_tokens.json", '{"a": 4000000000}')),
        Case("2 billion layers", "1 to 1024", lambda: _config(num_hidden_layers=2 * 10**9)),
        Case("2 billion heads", "1 to 1024", lambda: _config(num_attention_heads=2 * 10**9)),
        Case("A width of a billion", "262144", lambda: _config(hidden_size=10**9)),
        Case("A billion tokens", "4194304", lambda: _config(vocab_size=10**9)),
        Case(
            "Terabytes of random weights", "device has", lambda: _config(hidden_size=2**18, vocab_size=2**22)
        ),
        Case("A template of 2 million characters", "1048576", lambda: _template("a" * 2 * MIB)),
        Case("A template of 10 billion loops", _COSTLY, lambda: _template(_LOOP)),
        Case("A template with range(10**9)", "Range too big", lambda: _template("{{ range(10**9) | sum }}")),
        Case("A template with 'a' * 10**10", _COSTLY, lambda: _template("{{ 'a' * 10**10 }}")),
        Case("A template that doubles a string", _COSTLY, lambda: _template(_DOUBLING)),
        Case("A template with 9**9**9", _COSTLY, lambda: _template("{{ 9 ** (9 ** 9) }}")),
        Case(
            "A template that recurses",
            "Recursion",
            lambda: _template("{% block a %}{{ self.a() }}{% endblock %}"),
        ),
        Case(
            "A template that reaches for Python",
            "unsafe",
            lambda: _template("{{ cycler.__init__.__globals__ }}"),
        ),
        Case(
            "An adapter's pattern that backtracks",
            _COSTLY,
            lambda: _adapter("a.safetensors", rank_pattern={"(.*)*!": 1}),
        ),
    )

    def prepare(self, prompt: Any = "Hi", **arguments: Any) -> Attempt:
        shutil.rmtree(folder := self.folder / "changed", ignore_errors=True)
        random, lora = arguments.get("random", False), arguments.get("lora")
        text_checkpoint(folder) if random else shutil.copytree(IMAGE, folder)
        for name, content in arguments["files"].items():
            (folder / name).unlink(missing_ok=True)
            if content is not None:
                (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return partial(
            refusal, partial(_use, folder, prompt, random_weights=random, lora=lora and folder / lora)
        )


def _use(folder: Path, prompt: str, **settings: Any) -> None:
    with omnihal.load(folder, device="cpu", max_context=64, **settings) as model:
        model.generate(prompt, max_tokens=1)
