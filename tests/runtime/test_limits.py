"""The default batch, budget and pool follow the device and the model."""

import pytest

from omnihal import Error, load
from omnihal.runtime.limits import (
    RECORDINGS,
    SPEECH,
    TEXT,
    UNKNOWN_BYTES,
    DeviceClass,
    Footprint,
    resolve_limits,
)
from omnihal.runtime.settings import Settings

GIB = 2**30
QWEN3_8B = Footprint(TEXT, 40_960, 147_456, step_bytes_per_token=2**18, bytes_per_slot=6 << 20)
SPEECH_MODEL = Footprint(SPEECH, 32_768, 114_688, step_bytes_per_token=2**17, bytes_per_slot=8 << 20)


def on_card(model, total, weights, **given):
    settings, free = Settings.parse(**given), (total - weights) * GIB
    device = DeviceClass.of(settings, total * GIB, total * GIB, is_host=False)
    return resolve_limits(settings, device, model, 16, free, settings.allowance(total * GIB, weights * GIB))


def test_a_large_card_runs_hundreds_of_chats_and_keeps_room_for_their_steps():
    limits = on_card(QWEN3_8B, 79, 16)
    assert (limits.max_batch, limits.prefill_chunk) == (256, 8192)
    assert limits.pages * 16 >= 256 * 1280 and limits.spare_bytes >= 12 * GIB


def test_a_small_card_gets_smaller_steps_and_a_whole_context():
    limits = on_card(QWEN3_8B, 24, 16)
    assert (limits.max_batch, limits.prefill_chunk, limits.max_context) == (64, 2048, 32_768)
    assert limits.spare_bytes >= QWEN3_8B.workspace(64, 2048)


def test_memory_fraction_is_shared_by_the_weights_the_steps_and_the_pool():
    limits = on_card(QWEN3_8B, 79, 16, memory_fraction=0.9)
    used = 16 * GIB + QWEN3_8B.workspace(256, 8192) + limits.pool_bytes
    assert 0.899 * 79 * GIB < used <= 0.9 * 79 * GIB


@pytest.mark.parametrize("gib", [1, 2, 4, 6])
def test_a_context_never_takes_the_steps_part_of_memory_fraction(gib):
    limits = on_card(QWEN3_8B, 79, 16, memory_fraction=(16 + gib) / 79)
    steps = QWEN3_8B.workspace(limits.max_batch, limits.prefill_chunk)
    assert gib * GIB - limits.pool_bytes >= min(steps, gib * GIB // 2) - 1
    assert limits.pool_bytes > 0.49 * gib * GIB


@pytest.mark.parametrize("memory_fraction", [None, 0.9])
def test_speech_takes_only_what_its_batch_can_use(memory_fraction):
    assert on_card(SPEECH_MODEL, 79, 4, max_batch=8, memory_fraction=memory_fraction).pages * 16 == 32_768
    assert on_card(SPEECH_MODEL, 79, 4, memory_fraction=memory_fraction).pages * 16 <= 512 * 1024


def limits(free=2**40, allowance=None, **given):
    settings = Settings.parse(**given)
    host = DeviceClass.of(settings, free, free, is_host=True)
    resolved = resolve_limits(settings, host, Footprint(TEXT, 40_000, 1000), 16, free, allowance)
    return resolved.max_context, resolved.pages * 16


def test_the_hosts_pool_follows_the_configured_load_and_not_the_free_memory():
    assert limits() == (32_768, 32_768)
    assert limits(max_batch=64) == (32_768, 65_536)
    assert limits(max_batch=2, max_context=512) == (512, 1024)


def test_a_small_pool_shortens_the_context():
    assert limits(kv_tokens=100) == (112, 112)
    assert limits(free=3_200_000) == (1600, 1600)


def test_a_context_that_memory_fraction_has_room_for_stays_whole():
    assert limits(free=40_000_000, allowance=36_000_000, max_batch=64)[0] == 32_768


def test_a_context_that_memory_fraction_shortens_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(Settings, "allowance", lambda *_, **__: 2**20)
    with load("tiny-text", device="cpu", random_weights=True, memory_fraction=0.5) as model:
        assert f"max_context is {model.max_context} and not 32768, as memory_fraction" in caplog.text


def test_a_lack_of_memory_never_shortens_a_transcript():
    whisper = Footprint(RECORDINGS, 448, 2**20, fixed_bytes=GIB, source_tokens=1500)
    assert on_card(whisper, 79, 1, memory_fraction=3 / 79).max_context == 448
    with pytest.raises(Error, match="memory_fraction leaves"):
        on_card(whisper, 79, 1, memory_fraction=2.7 / 79)


def test_a_pool_that_cannot_fit_is_refused():
    with pytest.raises(Error, match="lower kv_tokens or max_context"):
        limits(free=1_000_000, max_context=2000)


def test_a_device_with_no_memory_figures_gets_a_small_pool_unless_asked_for_more():
    def pool(**given):
        settings = Settings.parse(**given)
        device = DeviceClass.of(settings, UNKNOWN_BYTES, UNKNOWN_BYTES, is_host=False)
        return resolve_limits(settings, device, QWEN3_8B, 16, UNKNOWN_BYTES).pages * 16

    assert (pool(), pool(max_context=32_768), pool(kv_tokens=2**20)) == (8192, 32_768, 2**20)
