"""`omnihal check --model` blames the device for what the CPU gets right, and for nothing else."""

from pathlib import Path

import pytest
import torch

from omnihal.conformance.checkpoint import TOLERANCES, checkpoint_checks
from omnihal.platforms import Kernel, Platform, open_platform
from omnihal.platforms.conformance import Failed, Unsupported
from omnihal.platforms.ops.projection import rms_norm
from omnihal.platforms.ops.verdict_cache import VerdictCache
from tests.platforms.conformance.running import one_thread  # noqa: F401
from tests.platforms.offering import Offering

CHECKPOINTS = Path(__file__).parents[2] / "data"
MODELS = ["qwen3-tts/checkpoints/base", "qwen3-tts/checkpoints/voice-design", "sensenova-u1/tiny-u1.5"]


def run(platform, model, dtype):
    checks = {check.name: check for check in checkpoint_checks(platform, str(CHECKPOINTS / model))}
    return checks[f"checkpoint/{dtype}"].run(platform)


@pytest.mark.parametrize("model", MODELS)
def test_a_fault_that_gets_past_verification_fails_a_checkpoint_of_any_kind(model, monkeypatch):
    run(Platform(), model, "float32")
    monkeypatch.setattr(VerdictCache, "has_passed", lambda *key: True)
    faulty = Offering(rms_norm=[Kernel("ours", lambda *arguments: rms_norm(*arguments) * 1.02)])
    with pytest.raises(Failed, match="the CPU"):
        run(faulty, model, "float32")


def test_a_model_that_16_bits_harm_on_the_cpu_too_may_be_as_far_off_on_the_device():
    remark = run(open_platform("cpu"), MODELS[0], "bfloat16")
    assert float(remark.split("audio by ")[1]) > TOLERANCES["audio"]["bfloat16"]


def test_a_model_that_overflows_on_the_cpu_too_is_no_fault_of_the_device(monkeypatch):
    linear = torch.nn.functional.linear

    def overflowing(x, *rest):
        return linear(x, *rest) * (1e6 if x.dtype == torch.float16 else 1)

    monkeypatch.setattr(torch.nn.functional, "linear", overflowing)
    with pytest.raises(Unsupported, match="on the CPU too"):
        run(Platform(), MODELS[0], "float16")
