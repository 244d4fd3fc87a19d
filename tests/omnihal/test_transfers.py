"""One load of a model reads a prompt or thinks, and another goes on from its keys and values."""

import asyncio
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import omnihal
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.kv.page_copier import PageCopier
from omnihal.runtime.messages import Encoded, Request
from tests.engines import drive, forbid_waits_in_launches
from tests.image_cases import CASES, SMALL, TINY, TOLERANCE, settings_of
from tests.ranks import forked_ranks

PROMPT = list(range(70))
SAMPLED = {"max_tokens": 4, "temperature": 0.9, "seed": 1, "ignore_eos": True, "logprobs": 0}
RANDOM = {"random_weights": True, "dtype": "float32", "strict": True, "max_batch": 2, "max_context": 128}


def load(**settings):
    """Each call computes its whole prompt, unless it has `kv`."""
    return omnihal.load("tiny-text", **{"device": "cpu", "prefix_cache": False} | RANDOM | settings)


@pytest.fixture(scope="module")
def sent():
    with load() as model:
        return model.prefill(PROMPT), model.generate(PROMPT, **SAMPLED)


def assert_same(reply, plain, cached_tokens):
    assert (reply.token_ids, reply.cached_tokens) == (plain.token_ids, cached_tokens)
    np.testing.assert_allclose(*([x.logprob for x in one.logprobs] for one in (reply, plain)), atol=1e-4)


def test_a_prefill_on_the_cpu_is_decoded_on_the_device(target, sent):
    with load(**target) as model:
        assert_same(model.generate(PROMPT, kv=sent[0], **SAMPLED), sent[1], 64)


def test_no_launch_of_a_transfer_waits_and_a_cancelled_one_holds_no_page(target, monkeypatch):
    with drive("tiny-text", target, max_context=128, kv_tokens=128, prefix_cache=False) as driver:
        engine, request = driver.engine, driver.request(PROMPT, **SAMPLED)
        plain, export = driver.run(request)[0], Request(request.prompt, 1, exports=True)

        def exported():
            engine.submit(0, export)
            return driver.drain()[0][0]

        received = replace(request, kv=tuple(exported().outputs.values()))
        driver.run(received)
        if engine.ready.platform.simulated:
            forbid_waits_in_launches(monkeypatch)
        assert isinstance(exported(), Encoded)
        assert driver.run(received)[0].ids.tolist() == plain.ids.tolist()
        for unfinished in (export, received):
            engine.submit(0, unfinished)
            assert not [result for _ in range(3) for result in engine.step()]
            engine.cancel(0)
            assert driver.drain() == {}
            driver.assert_idle()


def test_no_more_kv_waits_than_the_pool_holds():
    with drive("tiny-text", {"device": "cpu"}, max_context=128, kv_tokens=160, prefix_cache=False) as driver:
        request = driver.request(PROMPT, **SAMPLED)
        parts = driver.run(Request(request.prompt, 1, exports=True))[0][0]
        replies = driver.run(*[replace(request, kv=tuple(parts.outputs.values()))] * 4)
        assert driver.engine.stats().restored_tokens == 2 * 64
        assert len({reply.ids.tobytes() for reply in replies}) == 1


def test_a_prefill_outlasts_the_shrinking_of_the_pool(target):
    with drive("tiny-text", target, max_context=128, max_batch=2) as driver:
        engine, export = driver.engine, Request(driver.request(PROMPT).prompt, 1, exports=True)
        if not engine.ready.may_shrink:
            pytest.skip("a pool in the host's memory keeps its size")
        plain = driver.run(export)[0][0].outputs["0"]
        engine.submit(0, export)
        assert engine.step() + engine.step() + engine.step() + engine.settle() == []
        engine.shrink_pool()
        arrived = driver.drain()[0][0].outputs["0"]
        np.testing.assert_allclose(arrived.view(np.float32), plain.view(np.float32), atol=1e-4)
        driver.assert_idle()


def test_the_receivers_pages_may_have_another_size(sent, monkeypatch):
    monkeypatch.setattr(OpTable, "page_size", lambda *_: 48)
    with load() as model:
        assert_same(asyncio.run(model.aio.generate(PROMPT, kv=sent[0], **SAMPLED)), sent[1], 48)
        assert model.stats().restored_tokens == 48


def test_requests_for_one_prompt_share_one_transfer(sent):
    asked = []

    async def sender(prefill):
        asked.append(prefill.cache_salt)
        await asyncio.sleep(0.05)
        return None if prefill.cache_salt else sent[0]

    async def generate(model):
        salts = [None] * 5 + ["theirs"]
        return await asyncio.gather(*(model.aio.generate(PROMPT, cache_salt=s, **SAMPLED) for s in salts))

    with load(prefix_cache=True) as model:
        model._transfers.sender = sender
        *ours, theirs = asyncio.run(generate(model))
    assert len(asked) == 2
    assert_same(theirs, sent[1], 0)
    for reply in ours:
        assert_same(reply, sent[1], 64)


def test_a_transfer_that_is_lost_damaged_or_of_another_request_is_computed(sent, caplog):
    kv, plain = sent
    cases = [
        ({"kv": None}, ""),
        ({"kv": kv[:-1]}, "cut short"),
        ({"kv": kv[:-9000] + bytes([kv[-9000] ^ 1]) + kv[-8999:]}, "damaged"),
        ({"kv": b""}, "not what this version's prefill"),
        ({"kv": kv, "cache_salt": "theirs"}, "another cache_salt"),
    ]
    with load() as model:
        cases.append(({"kv": asyncio.run(model.aio.prefill([1, *PROMPT[1:]]))}, "another prompt"))
        for options, reason in cases:
            caplog.clear()
            assert_same(model.generate(PROMPT, **SAMPLED, **options), plain, 0)
            assert reason in caplog.text and bool(reason) == bool(caplog.text)
        with pytest.raises(omnihal.InvalidRequest, match=r"kv must be the bytes .* not str"):
            model.stream_text(PROMPT, kv=kv.hex())


def test_a_failed_copy_fails_a_prefill_and_is_computed_by_a_receiver(sent, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("the copy broke")

    monkeypatch.setattr(PageCopier, "await_copies", broken)
    with load(strict=False) as model:
        with pytest.raises(omnihal.Error, match="the copy broke"):
            model.prefill(PROMPT)
        assert_same(model.generate(PROMPT, kv=sent[0], **SAMPLED), sent[1], 0)


@pytest.fixture(scope="module")
def painter():
    with omnihal.load(TINY, device="cpu", dtype="float32", strict=True, **SMALL) as model:
        yield model


@pytest.mark.parametrize("difference", ["weights", "config", "lora", "dtype", "kv_dtype"])
def test_the_receiver_checks_the_model_the_adapter_and_the_layout(painter, tmp_path, caplog, difference):
    folder = shutil.copytree(TINY, tmp_path / TINY.name, copy_function=shutil.copyfile)
    if difference == "weights":
        data = (file := min(folder.glob("*.safetensors"))).read_bytes()
        file.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    elif difference == "config":
        (file := folder / "config.json").write_text(file.read_text().replace("1e-06", "2e-06"))
    other = {"lora": settings_of(CASES["t2i_lora_8step"])["lora"], "dtype": "bfloat16", "kv_dtype": "fp8"}
    settings = {"dtype": "float32"} | {name: value for name, value in other.items() if name == difference}
    with omnihal.load(folder, device="cpu", **SMALL, **settings) as model:
        assert model.generate(PROMPT, kv=painter.prefill(PROMPT), max_tokens=1).cached_tokens == 0
    assert caplog.messages[-1].endswith(f"its sender differs in {difference}")


@pytest.mark.slow
def test_a_photo_goes_to_a_copy_of_the_model_in_another_process(painter, tmp_path):
    chat = {"images": [Image.linear_gradient("L").resize((64, 64))], **SAMPLED}
    plain, kv = painter.generate("What is it?", **chat), painter.prefill("What is it?", **chat)
    copy = shutil.copytree(TINY, tmp_path / "another name")
    with omnihal.load(copy, device="cpu", dtype="float32", worker="process", **SMALL) as model:
        assert_same(model.generate("What is it?", kv=kv, **chat), plain, (plain.prompt_tokens - 1) // 16 * 16)


def test_files_that_changed_after_the_load_identify_nothing(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model", copy_function=shutil.copyfile)
    with omnihal.load(folder, device="cpu", **SMALL) as model:
        (file := min(folder.glob("*.safetensors"))).write_bytes(file.read_bytes() + b" ")
        with pytest.raises(omnihal.CheckpointError, match="have changed since the load"):
            model.prefill(PROMPT)


def test_one_engine_thinks_and_another_draws(painter, monkeypatch):
    monkeypatch.setattr("omnihal.models.sensenova.processor.MOST_THOUGHT", 20)
    options = {"size": (32, 32), "steps": 2, "seed": 1, "think": True}
    plain, kv = painter.image("A fox.", **options), painter.think("A fox.", **options)
    with omnihal.load(TINY, device="cpu", dtype="float32", strict=True, **SMALL) as model:
        chunks = list(model.stream_image("A fox.", kv=kv, **options))
        stats, picture = model.stats(), chunks[-1].picture
    assert plain.thought and picture.thought == plain.thought == "".join(chunk.thought for chunk in chunks)
    assert stats.generated_tokens == 2 and stats.restored_tokens > plain.prompt_tokens
    np.testing.assert_allclose(picture.pixels, plain.pixels, atol=TOLERANCE["image_atol"])


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_each_rank_sends_and_takes_its_own_part(sent, caplog, split):
    with forked_ranks(), load(**{split: 2}) as model:
        assert_same(model.generate(PROMPT, kv=model.prefill(PROMPT), **SAMPLED), sent[1], 64)
        assert_same(model.generate(PROMPT, kv=sent[0], **SAMPLED), sent[1], 0)
    assert f"differs in {split}" in caplog.text
