"""A merged adapter equals weights that were merged by hand. All of it is merged, or the load fails."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

import omnihal
from omnihal.plan import Plan
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.weights import RandomSource, WeightLoader
from omnihal.runtime.settings import Settings
from tests.shards import build, loader_of, logits, sharded_logits
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import save_random

PEFT = "base_model.model."
Q, EMBEDDING = "model.layers.1.self_attn.q_proj", "model.embed_tokens"
DOWN, UP, ALPHA = f"{Q}.lora_down.weight", f"{Q}.lora_up.weight", f"{Q}.alpha"
IDS = list(range(0, 203, 7))
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its head is tied, and q, k and v have biases."""
    folder = tmp_path_factory.mktemp("base")
    save_random(folder, "qwen2", intermediate_size=72, tie_word_embeddings=True)
    return folder


@pytest.fixture
def tensors(base):
    stored = load_file(base / "model.safetensors")
    return stored | {"lm_head.weight": stored[f"{EMBEDDING}.weight"].clone()}


def noise(*shape, seed=0):
    return 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed + math.prod(shape)))


def factors(weight, rank=4):
    seed = int(1e3 * weight.abs().sum())
    return noise(rank, weight.shape[1], seed=seed), noise(len(weight), rank, seed=seed + 1)


def save(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    save_file(
        {key: value.contiguous() for key, value in tensors.items()}, folder / "adapter_model.safetensors"
    )
    if config is not None:
        (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8} | config))
    return str(folder)


def save_by_hand(base, folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_equals_by_hand(loader, folder, tensors):
    by_hand = save_by_hand(loader.checkpoint.folder, folder / "by hand", tensors)
    expected = logits(build(loader_of(by_hand)), IDS)
    assert (expected - logits(build(loader_of(loader.checkpoint.folder)), IDS)).abs().max() > 0.1
    for size in (1, 2, 6):
        torch.testing.assert_close(sharded_logits(loader, size, IDS), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("prefix", "alpha"), [("", torch.tensor(2)), ("diffusion_model.", None)])
def test_every_projection_is_merged_whole_and_in_shards(base, tensors, tmp_path, prefix, alpha):
    adapter = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module, (down, up) = prefix + name.removesuffix(".weight"), factors(tensors[name])
        adapter |= {f"{module}.lora_down.weight": down, f"{module}.lora_up.weight": up}
        adapter |= {} if alpha is None else {f"{module}.alpha": alpha.clone()}
        tensors[name] += -0.7 * (1 if alpha is None else 2 / 4) * up @ down
    assert_equals_by_hand(loader_of(base, lora=save(tmp_path, adapter), lora_scale=-0.7), tmp_path, tensors)


@pytest.mark.parametrize("stabilised", [False, True])
def test_pefts_scales_follow_its_config(base, tensors, tmp_path, stabilised):
    config = {
        "use_rslora": stabilised,
        "rank_pattern": {"proj": 9, "k_proj": 2},
        "alpha_pattern": {r"layers\.0\..*v_proj": 3, "v_proj": 5, "^self_attn.q_proj": 7},
        "use_dora": False,
        "lora_dropout": 0.1,
    }
    adapter = {}
    for end, rank, alpha in [("0.{}.q", 4, 8), ("0.{}.k", 2, 8), ("0.{}.v", 4, 3), ("1.{}.v", 4, 5)]:
        module = f"model.layers.{end.format('self_attn')}_proj"
        down, up = factors(tensors[f"{module}.weight"], rank)
        adapter |= {f"{PEFT}{module}.lora_A.weight": down, f"{PEFT}{module}.lora_B.weight": up}
        tensors[f"{module}.weight"] += alpha / (rank**0.5 if stabilised else rank) * up @ down
    assert_equals_by_hand(loader_of(base, lora=save(tmp_path, adapter, config)), tmp_path, tensors)


def test_an_adapter_on_a_tied_embedding_leaves_the_head_alone(base, tensors, tmp_path):
    a, b = noise(4, 203), noise(48, 4)
    adapter = {f"{PEFT}{EMBEDDING}.lora_embedding_A": a, f"{PEFT}{EMBEDDING}.lora_embedding_B": b}
    tensors[f"{EMBEDDING}.weight"] += 2 * (b @ a).T
    assert_equals_by_hand(loader_of(base, lora=save(tmp_path, adapter, {})), tmp_path, tensors)


@pytest.mark.parametrize(
    ("key", "replaced"),
    [
        ("lm_head.base_layer.weight", ["lm_head.weight", f"{EMBEDDING}.weight"]),
        (f"{EMBEDDING}.weight", [f"{EMBEDDING}.weight"]),
        (f"{Q}.base_layer.bias", [f"{Q}.bias"]),
        ("model.norm.weight", ["model.norm.weight"]),
    ],
)
def test_tensors_that_peft_saves_whole_replace_the_checkpoints(base, tensors, tmp_path, key, replaced):
    whole, (down, up) = 5 * noise(*tensors[replaced[0]].shape), factors(tensors["lm_head.weight"])
    adapter = {PEFT + key: whole, f"{PEFT}lm_head.lora_A.weight": down, f"{PEFT}lm_head.lora_B.weight": up}
    tensors |= {name: whole.clone() for name in replaced}
    tensors["lm_head.weight"] += up @ down
    loader = loader_of(base, lora=save(tmp_path, adapter, {}), lora_scale=0.5)
    assert_equals_by_hand(loader, tmp_path, tensors)


def test_the_head_stays_tied_under_an_adapter_that_is_elsewhere_and_nothing_is_kept(base, tmp_path):
    lora = save(tmp_path, {DOWN: noise(4, 48), UP: noise(96, 4)})
    decoder = build(loader_of(base, lora=lora))
    assert decoder.head is decoder.embedding
    if (process := Path("/proc/self")).is_dir():
        assert lora not in (process / "maps").read_text()
        assert not any(os.path.realpath(file).startswith(lora) for file in (process / "fd").iterdir())


def take_one(folder, weight, down, up, dtype, device=CPU, shard=None):
    """Merges into `w`, beside a tensor whose name begins the same."""
    save_file({"w.weight": weight, "w_gen.weight": weight.clone()}, folder / "model.safetensors")
    lora = save(folder / "lora", {"w.lora_down.weight": down, "w.lora_up.weight": up})
    with WeightLoader(Checkpoint.find(folder), dtype, device, lora=lora).open() as weights:
        assert torch.equal(weights.take("w_gen.weight", *weight.shape).cpu(), weight.to(dtype))
        return weights.take("w.weight", *weight.shape, shard=shard).cpu()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_sum_is_rounded_once_on_the_device(platform, tmp_path, stored):
    # Multiples of 1/64 make every product and sum exact in float32, in any order.
    down, up = ((64 * factor).round().div(64).to(stored) for factor in (noise(8, 40), noise(24, 8)))
    weight = noise(24, 40).to(stored)
    expected = (weight.float() + up.float() @ down.float()).bfloat16()
    assert not torch.equal(expected, weight.bfloat16() + (up @ down).bfloat16())
    merged = take_one(tmp_path, weight, down, up, torch.bfloat16, platform.device, Shard(1, 20, 40))
    assert torch.equal(merged, expected[:, 20:])


class TF32(TorchFunctionMode):
    products = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("matmul", "__matmul__"):
            self.products += 1
            arguments = [(x.view(torch.int32) & -(2**13)).view(torch.float32) for x in arguments]
        return function(*arguments, **options or {})


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_a_device_that_multiplies_in_tf32_merges_as_well(tmp_path, stored):
    down, up = noise(8, 40).to(stored), noise(24, 8).to(stored)
    with TF32() as mode:
        merged = take_one(tmp_path, torch.zeros(24, 40), down, up, torch.float32)
    exact = up.double() @ down.double()
    assert mode.products and (merged - exact).norm() < 2e-6 * exact.norm()


@pytest.mark.parametrize("flat", [False, True])
def test_a_merged_convolution_equals_the_two_in_a_row(tmp_path, flat):
    convolve = torch.nn.functional.conv2d
    weight, down, up, x = noise(6, 5, 3, 3), noise(2, 5, 3, 3), noise(6, 2, 1, 1), noise(1, 5, 7, 7)
    stored = (down.flatten(1), up.flatten(1)) if flat else (down, up)
    merged = take_one(tmp_path, weight, *stored, torch.float32)
    torch.testing.assert_close(convolve(x, merged), convolve(x, weight) + convolve(convolve(x, down), up))


def test_random_weights_take_an_adapter(base, tmp_path):
    down, up = noise(4, 48), noise(96, 4)
    merged = build(loader_of(base, random=True, lora=save(tmp_path, {DOWN: down, UP: up})))
    plain = RandomSource().read(f"{Q}.weight", (96, 48), torch.float32, CPU, None)
    torch.testing.assert_close(merged.stack.layers[1].qkv.weight[:96], plain + up @ down)


def test_a_loaded_model_writes_what_the_hand_merged_one_does(base, tensors, tmp_path, monkeypatch):
    down, up = factors(tensors[f"{Q}.weight"])
    tensors[f"{Q}.weight"] += 9 * up @ down
    save(tmp_path / "lora", {DOWN: down, UP: up})
    monkeypatch.chdir(tmp_path)
    options = {"max_tokens": 12, "temperature": 0}

    def open_model(folder, **settings):
        return omnihal.load(folder, device="cpu", dtype="float32", max_batch=1, **settings)

    with open_model(save_by_hand(base, tmp_path / "by hand", tensors)) as model:
        expected = model.generate(IDS, **options).token_ids
    with open_model(base) as model:
        assert model.generate(IDS, **options).token_ids != expected
    with open_model(base, lora="lora", lora_scale=9) as model:
        assert model.generate(IDS, **options).token_ids == expected


@pytest.fixture
def plan(base, tmp_path):
    """Plans with a checkpoint that has no weights to read."""
    folder = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return lambda **settings: Plan.make(folder, Settings.parse(device="cpu", **settings))


def pair(module, down=(4, 48), up=(96, 4)):
    return {f"{module}.lora_down.weight": noise(*down), f"{module}.lora_up.weight": noise(*up)}


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (pair(Q) | pair(f"{Q}_gen"), f"match no weight: {Q}_gen.lora_down.weight;"),
        (pair(f"transformer.{Q}"), "match no weight: transformer.model"),
        (pair(Q.replace("q_proj", "qkv_proj")), "match no weight: .*qkv_proj"),
        (pair(Q.removeprefix("model.")), "match no weight: layers.1"),
        (pair(Q) | pair(f"diffusion_model.{Q}"), f"has both .*{DOWN} and .*{DOWN}"),
        (pair(Q) | {f"{Q}.dora_scale": noise(96)}, f"{Q}.dora_scale, which is no part of a LoRA"),
        (pair(Q) | {"model.norm.weight": noise(48)}, "model.norm.weight, which is no part of a LoRA"),
        ({DOWN: noise(4, 48)}, f"{DOWN} without its lora_up.weight"),
        ({UP: noise(96, 4)}, f"{UP} without its lora_down.weight"),
        ({ALPHA: torch.tensor(1.0)}, f"{ALPHA} without its lora_down.weight"),
        ({}, "has no tensors"),
        (pair(Q, up=(96, 5)), "no rank in common"),
        (pair(Q, (0, 48), (96, 0)), "no rank in common"),
        (pair(Q, down=(4, 47)), rf"{DOWN} of \[4, 47\] .* {Q}.weight is \[96, 48\]"),
        (pair(Q, up=(1, 4)), rf"{UP} of \[1, 4\], and {Q}.weight is"),
        (pair("model.norm", (4, 1), (48, 4)), r"model.norm.weight is \[48\]"),
        (pair(Q) | {UP: noise(96, 4).index_fill(0, torch.tensor(95), math.nan)}, f"NaN or infinite in {UP}"),
        (pair(Q) | {DOWN: torch.full((4, 48), -math.inf)}, f"NaN or infinite in {DOWN}"),
        (pair(Q) | {DOWN: torch.ones(4, 48, dtype=torch.int8)}, f"{DOWN} is torch.int8"),
        (pair(Q) | {ALPHA: torch.tensor(math.nan)}, f"{ALPHA}, which is not one finite number"),
        (pair(Q) | {ALPHA: noise(2)}, f"{ALPHA}, which is not one finite number"),
    ],
)
def test_a_wrong_tensor_is_named_before_the_weights_are_read(plan, tmp_path, adapter, cause):
    with pytest.raises(omnihal.CheckpointError, match=cause):
        plan(lora=save(tmp_path / "lora", adapter))


@pytest.mark.parametrize(
    ("config", "more", "cause"),
    [
        (None, {}, "its scale is in adapter_config.json; put that beside it"),
        ({"use_dora": True}, {f"{Q}.lora_magnitude_vector": noise(96)}, "use_dora = True"),
        ({"lora_bias": True}, {}, "lora_bias = True"),
        ({"a_new_variant": {"on": 1}}, {}, "a_new_variant = .* does not implement"),
        ({"peft_type": "ADALORA"}, {}, "peft_type = 'ADALORA'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"r": 16}, {}, f"gives {Q} rank 16, and its tensors have 4"),
        ({"lora_alpha": "8"}, {}, "lora_alpha = '8'"),
        ({"use_rslora": "false"}, {}, "use_rslora = 'false'"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern = .* regular expressions"),
        ({"rank_pattern": {"q_proj": "4"}}, {}, "rank_pattern.q_proj = '4'"),
        ({}, {f"{Q}.alpha": torch.tensor(1.0)}, f"has both .*{ALPHA}"),
        ({}, {"score.weight": noise(2, 48)}, f"match no weight: {PEFT}score.weight"),
        ({}, {"lm_head.weight": noise(205, 48)}, r"of \[205, 48\], and lm_head.weight is \[203, 48\]"),
        ({}, {"lm_head.weight": noise(203, 48) / 0}, f"NaN or infinite in {PEFT}lm_head.weight"),
    ],
)
def test_what_peft_would_compute_otherwise_is_refused_by_name(plan, tmp_path, config, more, cause):
    adapter = {f"{Q}.lora_A.weight": noise(4, 48), f"{Q}.lora_B.weight": noise(96, 4)} | more
    with pytest.raises(omnihal.CheckpointError, match=cause):
        plan(lora=save(tmp_path / "lora", {PEFT + key: value for key, value in adapter.items()}, config))


def test_settings_that_would_do_nothing_are_refused(plan):
    with pytest.raises(omnihal.InvalidRequest, match=r"lora_scale is 0\.5, and there is no adapter"):
        plan(lora_scale=0.5)
    with pytest.raises(omnihal.InvalidRequest, match="lora is for text and image models"):
        omnihal.load(CUSTOM_VOICE, device="cpu", lora="anything")


def test_the_plan_holds_the_absolute_path_of_the_file(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path(save(tmp_path / "lora", pair(Q)))
    (folder / "other.safetensors").touch()
    assert plan(lora="lora").settings.lora == str(folder / "adapter_model.safetensors")
    file = (folder / "adapter_model.safetensors").rename(folder / "style.safetensors")
    assert plan(lora=Path("lora/style.safetensors")).settings.lora == str(file)
    (folder / "adapter_model.bin").touch()
    (folder / "v2").mkdir()
    for lora, cause in [
        ("lora", r"several adapters \(other.safetensors, style.safetensors\); name one"),
        ("lora/other.safetensors", "truncated or damaged"),
        ("lora/adapter_model.bin", "give a .safetensors file"),
        ("lora/absent.safetensors", "no file, folder or Hugging Face id"),
        ("lora/v2/absent.safetensors", "no file, folder or Hugging Face id"),
        ("model", "has no .safetensors file"),
        ("", "no file, folder or Hugging Face id"),
    ]:
        with pytest.raises(omnihal.CheckpointError, match=cause):
            plan(lora=lora)
    (folder / "other.safetensors").unlink()
    assert plan(lora="lora").settings.lora == str(file)
