"""The built-in sizes against facts about the released checkpoints, and against any copy of their files."""

import csv
import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omnihal.models.families import find_checkpoint, open_processor
from omnihal.plan import Plan
from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.ranks import Group
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

# A set of tensors is given by its `summary`, which was computed from the released files' headers.
SPEECH = {
    "Qwen3-TTS-12Hz-0.6B-CustomVoice": (402, 905_788_672, "878dba9d806b"),
    "Qwen3-TTS-12Hz-1.7B-CustomVoice": (404, 1_916_676_352, "bff4050f9578"),
    "Qwen3-TTS-12Hz-1.7B-VoiceDesign": (404, 1_916_676_352, "bff4050f9578"),
    "Qwen3-TTS-12Hz-0.6B-Base": (478, 914_643_008, "2500c2a49b34"),
    "Qwen3-TTS-12Hz-1.7B-Base": (480, 1_928_677_440, "859a822fc281"),
}
CODEC_DECODER = (269, 114_060_993, "d4da0cad076b")
"""Without its quantisers' input projections, which only training uses."""
WHOLE_CODEC = (428, 161_611_745, "d457064599ae")
"""That decoder, and the encoder with 16 of its 32 codebooks, less their flags and output projections."""
U1, U15 = "SenseNova-U1-8B-MoT", "SenseNova-U1.5-8B-MoT"
IMAGE = {U1: (1116, 17_552_340_992, "140547a09a06"), U15: (1116, 17_532_854_464, "0ba001caa375")}
EIGHT_STEP_ADAPTER = (882, 407_372_070, "4cff703f97dc")

REFERENCE = Path(__file__).parents[3] / "shared" / "reference"
COPIES = {name: REFERENCE / "qwen3-tts" / "published" / name for name in SPEECH} | {
    name: REFERENCE / "sensenova-u1" / "published" / name for name in IMAGE
}


def summary(shapes):
    """The number of tensors, the number of parameters, and a digest of every name and shape."""
    digest = hashlib.sha256(repr(sorted(shapes.items())).encode()).hexdigest()[:12]
    return len(shapes), sum(map(math.prod, shapes.values())), digest


class Recorder:
    """A source of empty tensors that notes what is read. Given `shapes`, it holds only those."""

    def __init__(self, shapes=None):
        self.shapes, self.read_shapes = shapes, {}

    def read(self, name, shape, dtype, device, shard):
        self.read_shapes[name] = tuple(shape)
        return torch.empty(shape, dtype=dtype, device=device)[shard.slices if shard else ()]


@pytest.fixture
def build(monkeypatch):
    """Gives the pipeline, and the shapes that it read from each folder of the checkpoint."""

    def build(checkpoint, shards=None, held=lambda folder: None):
        sources, shards = {}, shards or Group()
        monkeypatch.setattr(
            WeightLoader,
            "source",
            lambda self, folder, stack: sources.setdefault(folder, Recorder(held(folder))),
        )
        loader = WeightLoader(checkpoint, torch.bfloat16, torch.device("meta"), shards=shards)
        model_config = open_processor(checkpoint, random_weights=True).model_config
        model_config.check_split(Settings(tensor_parallel=shards.size))
        pipeline = model_config.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=2)
        return pipeline, {folder: source.read_shapes for folder, source in sources.items()}

    return build


@pytest.mark.parametrize("name", SPEECH)
def test_a_built_in_speech_model_has_the_released_tensors(name, build):
    pipeline, read = build(find_checkpoint(name, True))
    assert summary(read[""]) == SPEECH[name]
    assert summary(read["speech_tokenizer"]) == (WHOLE_CODEC if name.endswith("Base") else CODEC_DECODER)
    assert pipeline.decoder.shape.samples == 1920


@pytest.mark.parametrize(("name", "shards"), [(U1, Group(7, 8)), (U15, Group())])
def test_a_built_in_image_model_has_the_released_tensors(name, shards, build):
    pipeline, read = build(find_checkpoint(name, True), shards)
    assert summary(read[""]) == IMAGE[name]
    assert pipeline.generator.attention.kv_bytes_per_token * shards.size == 168 * 1024


def test_every_tensor_of_the_released_adapter_fits_a_weight(tmp_path, build):
    shapes = {}
    for name, shape in build(find_checkpoint(U15, True))[1][""].items():
        if "layers" in name and "_mot_gen" in name and len(shape) == 2:
            parts = {"alpha": (), "lora_down.weight": (128, shape[1]), "lora_up.weight": (shape[0], 128)}
            shapes |= {name.removesuffix("weight") + part: size for part, size in parts.items()}
    assert summary(shapes) == EIGHT_STEP_ADAPTER
    save_zeros(shapes, file := tmp_path / "lora.safetensors")
    plan = Plan.make(U15, Settings.parse(device="cpu", random_weights=True, lora=tmp_path))
    assert plan.settings.lora == str(file)


def save_zeros(shapes, path):
    """A sparse file of bfloat16 tensors."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@pytest.mark.skipif(not REFERENCE.is_dir(), reason="the published files are absent")
@pytest.mark.parametrize("name", COPIES)
def test_the_published_files_load_as_the_built_in_size_does(name, build):
    def held(folder):
        with (COPIES[name] / folder / "model.tensors.tsv").open() as file:
            rows = csv.DictReader(file, delimiter="\t")
            return {row["name"]: tuple(json.loads(f"[{row['shape']}]")) for row in rows}

    built_in, published = find_checkpoint(name, True), Checkpoint.find(COPIES[name])
    assert build(published, held=held)[1] == build(built_in)[1]
    ours, theirs = open_processor(built_in, True), open_processor(published, True)
    if name in IMAGE:
        assert ours.model_config == theirs.model_config
        return
    talker = replace(ours.model_config.talker, stop_id=theirs.model_config.talker.stop_id)
    assert replace(ours.model_config, talker=talker) == theirs.model_config
    assert list(ours.layout.voices) == list(theirs.layout.voices)
    assert (ours.layout.languages, ours.sampling) == (theirs.layout.languages, theirs.sampling)
