"""The two encoders for cloning give the official embedding and codes."""

import copy
import pickle
import wave
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omnihal.models.qwen3_tts import codec_encoder
from omnihal.models.qwen3_tts.voice_encoder import VoiceEncoder, VoiceEncoderConfig
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from tests.speech_cases import FOLDER, INDEX, TOLERANCES, golden

BASE = FOLDER / "checkpoints" / "base"
CODEC = "speech_tokenizer"
references = pytest.mark.parametrize("entry", INDEX["references"], ids=lambda entry: entry["name"])


def configs(folder=BASE):
    return [Config.read(Checkpoint.find(folder), file) for file in ("config.json", f"{CODEC}/config.json")]


CONFIG = VoiceEncoderConfig.read(*configs())


def load(device, folder=BASE):
    """As part of a bfloat16 model."""
    loader = WeightLoader(Checkpoint.find(folder), torch.bfloat16, device)
    with loader.open() as model, loader.open(CODEC) as codec:
        model.leave("talker", "not under test")
        codec.leave("decoder", "not under test")
        config = VoiceEncoderConfig.read(*configs(folder))
        return VoiceEncoder(config, model / "speaker_encoder", codec / "encoder")


def clip(entry):
    with wave.open(str(FOLDER / entry["audio"])) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def noise(samples):
    return np.random.default_rng(samples).normal(0, 0.1, samples).astype(np.float32)


def upload(samples, device):
    return {name: torch.from_numpy(array).to(device) for name, array in CONFIG.inputs(samples).items()}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.cpu().numpy(), expected, rtol=0, atol=TOLERANCES["activations"])


@references
def test_the_mel_spectrogram_matches_the_golden(entry):
    actual = CONFIG.inputs(clip(entry))["mel"]
    np.testing.assert_allclose(actual, golden(entry)["mel"], rtol=0, atol=TOLERANCES["mel"])


@references
def test_embedding_latent_and_codes_match_the_goldens_without_a_wait(platform, entry):
    encoder, inputs, expected = load(platform.device), upload(clip(entry), platform.device), golden(entry)
    guard = nullcontext
    if platform.info.simulated:
        from omnihal.platforms.sim import forbid_waits as guard
    with guard():
        outputs = encoder.encode(inputs)
    assert (outputs["embedding"].dtype, outputs["codes"].dtype) == (torch.float32, torch.int64)
    assert outputs["embedding"].shape == (CONFIG.width,)
    assert outputs["codes"].shape == (CONFIG.frames(entry["samples"]), 16)
    assert_close(outputs["embedding"], expected["speaker_embedding"])
    assert_close(encoder.codec.latent(inputs["waveform"]), expected["encoder_latent"])
    np.testing.assert_array_equal(outputs["codes"].cpu().numpy(), expected["ref_codes"])


@references
def test_small_pieces_and_query_blocks_leave_no_seam(platform, entry, monkeypatch):
    monkeypatch.setattr(codec_encoder, "_STEPS_AT_ONCE", 11)
    monkeypatch.setattr(codec_encoder, "_QUERIES_AT_ONCE", 9)
    latent = load(platform.device).codec.latent(upload(clip(entry), platform.device)["waveform"])
    assert_close(latent, golden(entry)["encoder_latent"])


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("mimi")
    # Later transformers apply the window on the eager path too, unlike the one that made the goldens.
    settings = configs()[1].values["encoder_config"] | {"sliding_window": 8000}
    transformers.MimiConfig(**settings).save_pretrained(folder)
    stored = load_file(BASE / CODEC / "model.safetensors")
    weights = {name[len("encoder.") :]: t for name, t in stored.items() if name.startswith("encoder.")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return transformers.MimiModel.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("samples", [7200, 7680, 7681, 8640, 8641, 64 * 960 + 1, 270_001])
def test_awkward_lengths_match_transformers(mimi, samples):
    encoder, inputs, latents = load(torch.device("cpu")), upload(noise(samples), "cpu"), []
    (downsample,) = (layer for name, layer in mimi.named_modules() if name.endswith("downsample"))
    with torch.inference_mode(), downsample.register_forward_hook(lambda *call: latents.append(call[2])):
        codes = mimi.encode(inputs["waveform"][None, None], num_quantizers=16).audio_codes[0].T
    expected = latents[0][0].T
    assert len(expected) == CONFIG.frames(samples)
    assert_close(encoder.codec.latent(inputs["waveform"]), expected)
    assert torch.equal(encoder.codec.quantize(expected), codes)


def test_the_nearest_entry_is_found_among_long_vectors_that_lie_close(platform):
    generator = torch.Generator().manual_seed(0)
    centres = 1000 * torch.randn(16, 1, 8, generator=generator)
    entries = (centres + 0.01 * torch.randn(16, 4, 8, generator=generator)).flatten(0, 1).to(platform.device)
    found = codec_encoder._nearest(entries, entries, (entries * entries).sum(1) * -0.5)
    assert found.tolist() == list(range(64))


def test_the_shortest_clip_that_is_accepted_works_and_a_shorter_one_is_refused():
    assert load(torch.device("cpu")).encode(upload(noise(1280), "cpu"))["embedding"].isfinite().all()
    with pytest.raises(InvalidRequest, match=r"more than 0\.053 s"):
        CONFIG.inputs(noise(1279))


def test_the_config_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(CONFIG)) == CONFIG


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("speaker_encoder_config", "sample_rate", 16_000),
        ("speaker_encoder_config", "enc_channels", [32, 32, 16, 32, 80]),
        ("speaker_encoder_config", "enc_kernel_sizes", [5, 3, 4, 3, 1]),
        ("speaker_encoder_config", "enc_dilations", [1, 2]),
        ("talker_config", "hidden_size", 64),
        ("decoder_config", "codebook_size", 32),
        ("encoder_config", "pad_mode", "reflect"),
        ("encoder_config", "use_causal_conv", False),
        ("encoder_config", "_frame_rate", 25),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_its_key(section, key, value):
    files = copy.deepcopy(configs())
    next(file for file in files if file.has(section)).values[section][key] = value
    with pytest.raises(CheckpointError, match=f"{section}.{key} = "):
        VoiceEncoderConfig.read(*files)
