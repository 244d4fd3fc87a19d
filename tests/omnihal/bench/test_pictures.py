import json
from pathlib import Path

import pytest

from omnihal.bench.pictures import Drawing, denoise_operations
from omnihal.bench.subject import plan_for_timing
from omnihal.cli import run

DATA = Path(__file__).parents[2] / "data" / "sensenova-u1"
SMALL = ["--device", "cpu", "--size", "64x32", "--steps", "2", "--repeats", "1"]


@pytest.fixture(autouse=True)
def quick_rates(monkeypatch):
    monkeypatch.setattr("omnihal.bench.bandwidth.BUFFER_BYTES", 2**20)
    monkeypatch.setattr("omnihal.bench.arithmetic.SIDES", (64,))


def test_the_stages_add_up_to_the_picture(capsys):
    assert run(["bench", "tiny-image", *SMALL, "--think", "--cfg-scale", "4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["drawing"] == {
        "size": [64, 32],
        "steps": 2,
        "cfg_scale": 4,
        "think": True,
        "prompt_tokens": 340,
    }
    for kind in ("ms", "floor_ms"):
        stages = result["prefill"][kind] + 60 * result["think_token"][kind] + 2 * result["denoise_step"][kind]
        assert result["picture"][kind] == pytest.approx(stages)
    assert result["stats"]["cached_tokens"] == 3 * (340 + 60)  # Each run takes over its own thought alone.


def test_a_checkpoint_with_an_adapter_is_timed_without_a_thought(capsys):
    adapter = DATA / "tiny-u1.5-lora" / "lora-8step.safetensors"
    assert run(["bench", str(DATA / "tiny-u1.5"), *SMALL, "--lora", str(adapter)]) == 0
    first, _, _, *lines, _ = capsys.readouterr().out.splitlines()
    assert "real float32 weights" in first
    names = [line.split(":")[0] for line in lines]
    assert names == ["prefill", "denoise, a step", "denoise", "the picture", "encode to PNG", "memory"]


def test_the_floor_counts_the_branches_of_one_rank():
    processor = plan_for_timing("SenseNova-U1.5-8B-MoT", {"device": "cpu"}).processor
    stack = processor.model_config.stack
    plain, guided = (Drawing(cfg_scale=scale).request(processor, None)() for scale in (1, 4))
    step = 1024 * 42 * (2 * 4096 * (2 * 5120 + 3 * 12_288) + 4 * 4096 * (1024 + 340))
    assert denoise_operations(stack, plain) == denoise_operations(stack, guided, cfg_parallel=2) == 8 * step
    assert denoise_operations(stack, guided) == pytest.approx(16 * step, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tiny-image", "--batch", "2"], "one at a time"),
        (["tiny-image", "--size", "100x100"], "multiples of 32"),
        (["tiny-image", "--prompt-tokens", "300000"], "too many"),
        (["tiny-text", "--think"], "needs an image model"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_are_fetched(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr("omnihal.plan.Plan.download", lambda self: pytest.fail("it fetched the weights"))
    assert run(["bench", *arguments, "--device", "cpu"]) == 2
    assert cause in capsys.readouterr().err
