"""The released checkpoints' configs and tensor lists, where a copy of them lies beside the repository."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omnihal.models.families import find_checkpoint, open_front_end
from omnihal.plan import Plan
from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.ranks import Group
from omnihal.runtime.settings import Settings
from omnihal.runtime.weights import WeightLoader

PUBLISHED = Path(__file__).parents[3] / "shared" / "reference" / "qwen3-tts" / "published"
SIZES = ["0.6B-CustomVoice", "1.7B-CustomVoice", "1.7B-VoiceDesign", "0.6B-Base", "1.7B-Base"]
NAMES = [f"Qwen3-TTS-12Hz-{size}" for size in SIZES]
SENSENOVA = PUBLISHED.parents[1] / "sensenova-u1" / "published"
U1, U15 = "SenseNova-U1-8B-MoT", "SenseNova-U1.5-8B-MoT"

pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are absent")
needs_sensenova = pytest.mark.skipif(not SENSENOVA.is_dir(), reason="the published configs are absent")


class Manifest:
    def __init__(self, path):
        with path.open() as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        self.shapes = {row["name"]: tuple(json.loads(f"[{row['shape']}]")) for row in rows}
        self.read_names = set()

    def read(self, name, shape, dtype, device, cut):
        self.read_names.add(name)
        return torch.empty(self.shapes[name], dtype=dtype, device=device)[cut.slices if cut else ()]

    def save_zeros(self, path):
        """A sparse file of bfloat16 tensors."""
        header, end = {}, 0
        for name, shape in self.shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)


@pytest.mark.parametrize("name", NAMES)
def test_every_published_tensor_is_taken_with_its_shape_or_left_with_a_reason(name, monkeypatch):
    checkpoint = Checkpoint.find(PUBLISHED / name)
    manifests = {f: Manifest(PUBLISHED / name / f / "model.tensors.tsv") for f in ("", "speech_tokenizer")}
    monkeypatch.setattr(WeightLoader, "source", lambda self, folder, stack: manifests[folder])
    loader = WeightLoader(checkpoint, torch.bfloat16, torch.device("meta"))
    blueprint = open_front_end(checkpoint, random_weights=True).blueprint
    pipeline = blueprint.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=2)
    model, codec = manifests.values()
    assert model.read_names == set(model.shapes)
    left = {name for name in set(codec.shapes) - codec.read_names if not name.startswith("encoder.")}
    assert left == {f"decoder.quantizer.{group}.input_proj.weight" for group in ("rvq_first", "rvq_rest")}
    assert any(name.startswith("encoder.") for name in codec.read_names) == name.endswith("Base")
    assert pipeline.decoder.shape.samples == 1920


@pytest.mark.parametrize("name", NAMES)
def test_the_built_in_sizes_are_the_published_ones(name):
    ours = open_front_end(find_checkpoint(name, True), True)
    theirs = open_front_end(Checkpoint.find(PUBLISHED / name), True)
    talker = replace(ours.blueprint.talker, stop_id=theirs.blueprint.talker.stop_id)
    assert replace(ours.blueprint, talker=talker) == theirs.blueprint
    assert (list(ours.layout.voices), ours.layout.languages) == (
        list(theirs.layout.voices),
        theirs.layout.languages,
    )
    assert ours.sampling == theirs.sampling


@needs_sensenova
@pytest.mark.parametrize(("name", "shards"), [(U1, Group(7, 8)), (U15, Group())])
def test_every_published_sensenova_tensor_is_taken_with_its_shape(name, shards, monkeypatch):
    checkpoint, manifest = Checkpoint.find(SENSENOVA / name), Manifest(SENSENOVA / name / "model.tensors.tsv")
    monkeypatch.setattr(WeightLoader, "source", lambda self, folder, stack: manifest)
    loader = WeightLoader(checkpoint, torch.bfloat16, torch.device("meta"), shards=shards)
    blueprint = open_front_end(checkpoint, random_weights=True).blueprint
    blueprint.check_split(shards.size, 1)
    pipeline = blueprint.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=2)
    assert manifest.read_names == set(manifest.shapes)
    assert pipeline.generator.attention.token_bytes * shards.size == 168 * 1024
    assert open_front_end(find_checkpoint(name, True), True).blueprint == blueprint


@needs_sensenova
def test_every_tensor_of_the_published_lora_fits_a_weight(tmp_path):
    manifest, file = Manifest(SENSENOVA / U15 / "lora-8step.tensors.tsv"), tmp_path / "lora.safetensors"
    manifest.save_zeros(file)
    plan = Plan.make(SENSENOVA / U15, Settings.parse(device="cpu", random_weights=True, lora=tmp_path))
    assert (len(manifest.shapes), plan.settings.lora) == (882, str(file))
