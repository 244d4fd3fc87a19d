"""`omnihal batch`, as a user types it."""

import base64
import fcntl
import io
import json
import os
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

import omnihal
from omnihal.cli import run
from omnihal.runtime.engine.engine import Engine
from tests.image_cases import TINY
from tests.speech_cases import CUSTOM_VOICE

pytest.importorskip("fastapi")

from omnihal.server.batch.results import Results

SMALL = ["--device", "cpu", "--max-batch", "2", "--max-context", "256", "--kernels", "reference"]
SMALL += ["--no-graphs", "--worker", "thread"]
TEXT = [TINY, *SMALL]  # It has a chat template.
PROMPTS = ["Déjà vu", "你好\u2028", *(f"Number {i}" for i in range(7))]
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}


def chat(id, prompt="Hi", **fields):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4, **SAMPLED, **fields}
    return {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def jsonl(requests):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in requests)


REQUESTS = [chat(f"r{i}", prompt, max_tokens=12 - i) for i, prompt in enumerate(PROMPTS)]


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.input.write_text(jsonl(REQUESTS), encoding="utf-8")

    def run(self, requests=None, model=TEXT):
        if requests:
            self.input.write_text(jsonl(requests), encoding="utf-8")
        return run(["batch", *map(str, model), str(self.input), "-o", str(self.output)])

    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def texts(self):
        return [each["response"]["body"]["choices"][0]["message"]["content"] for each in self.records()]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("batch"))
    assert batch.run() == 0
    return batch


@pytest.fixture
def submitted(monkeypatch):
    ids, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: (ids.append(given[1]), submit(*given)))
    return ids


def test_the_answers_are_those_of_generate_in_the_inputs_order(done):
    with omnihal.load(TINY, device="cpu", kernels="reference") as model:
        alone = [model.generate(each, max_tokens=12 - i, **SAMPLED).text for i, each in enumerate(PROMPTS)]
    assert done.texts() == alone
    ends = [(each["custom_id"], each["response"]["status_code"], each["error"]) for each in done.records()]
    assert ends == [(each["custom_id"], 200, None) for each in REQUESTS]
    assert sorted(os.listdir(done.input.parent)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("tail", [3, 90, -1, "zeros"])
def test_it_goes_on_after_a_kill_in_any_part_of_a_line(batch, done, submitted, tail):
    lines = done.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(lines[5] + lines[0] + (bytes(40) if tail == "zeros" else lines[2][:tail]))
    assert batch.run() == 0
    assert batch.texts() == done.texts()
    assert len(submitted) == len(REQUESTS) - (3 if tail == -1 else 2)


def test_it_keeps_its_answers_when_interrupted(batch, done, monkeypatch, capsys):
    add = Results.add

    def add_three(results, *record):
        if len(results) == 3:
            raise KeyboardInterrupt
        add(results, *record)

    with monkeypatch.context() as patch:
        patch.setattr(Results, "add", add_three)
        assert batch.run() == 130
    assert "stopped after 3 of 9" in capsys.readouterr().err
    kept = batch.records()
    assert batch.run() == 0
    assert batch.texts() == done.texts() and all(each in batch.records() for each in kept)


@pytest.mark.slow
def test_the_requests_of_a_worker_that_ends_run_on_the_next(batch, done, monkeypatch):
    add, before = Results.add, psutil.Process().children()

    def add_and_kill(results, *record):
        add(results, *record)
        if len(results) == 1:
            for worker in set(psutil.Process().children()) - set(before):
                worker.kill()

    monkeypatch.setattr(Results, "add", add_and_kill)
    assert batch.run(model=[*TEXT, "--worker", "process"]) == 0
    assert batch.texts() == done.texts()


def test_a_bad_body_fails_alone_and_runs_again_once_it_is_mended(batch, submitted, capsys):
    assert batch.run([chat("a"), chat("b", top_p=7), chat(3, model="gpt-4o")]) == 1
    first, *failed = batch.records()
    assert [each["response"]["status_code"] for each in failed] == [400, 404]
    assert failed[0]["response"]["body"]["error"]["param"] == "top_p"
    assert f"2 failed, of which 'b': {failed[0]['error']['message']}" in capsys.readouterr().err
    mended = [chat("a"), chat("b"), chat(3, model="gpt-4o")]
    assert batch.run(mended, [*TEXT, "--served-model-name", "gpt-4o"]) == 0
    assert batch.records()[0] == first and len(batch.texts()) == len(submitted) == 3


def test_more_choices_than_the_queue_holds_wait_their_turn(batch):
    assert batch.run([chat(i, n=100, max_tokens=1) for i in range(4)]) == 0
    assert [len(each["response"]["body"]["choices"]) for each in batch.records()] == [100] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them_are_the_same_requests(batch, done, submitted, encoding):
    batch.input.write_bytes(("\n" + jsonl(REQUESTS).strip()).replace("\n", " \r\n\r\n").encode(encoding))
    batch.output.write_text(done.output.read_text().strip(), encoding="utf-8-sig", newline="\r\n")
    assert batch.run() == 0
    assert batch.output.read_bytes() == done.output.read_bytes() and not submitted


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"custom_id": "b",', "not valid JSON"),
        ("[" * 1000, "not valid JSON"),
        ('{"messages": []}', "one request a line"),
        ([chat("b")], "one request a line"),
        (chat("a"), "line 1 has the same custom_id"),
        (chat(None), "custom_id must"),
        (chat("b") | {"url": "/sleep"}, "choose from"),
        (chat("b") | {"method": "GET"}, "must be POST"),
        (chat("b", stream=True), "cannot stream"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_before_anything_runs(batch, capsys, line, message):
    batch.input.write_text(jsonl([chat("a")]) + "\n" + (line if isinstance(line, str) else json.dumps(line)))
    assert batch.run() == 2
    error = capsys.readouterr().err
    assert "in.jsonl, line 3: " in error and message in error and not batch.output.exists()


@pytest.mark.parametrize("other", ["the input", "notes", "json", "request", "model", "run"])
def test_it_writes_over_nothing_else(batch, done, capsys, other):
    own = {"notes": b"my notes", "json": b'{"id": "mine", "error": 1}\n'}
    if other == "the input":
        os.link(batch.input, batch.output)
    else:
        batch.output.write_bytes(own.get(other, done.output.read_bytes()))
    before = batch.output.read_bytes()
    with batch.output.open("rb") as held:
        if other == "run":
            fcntl.flock(held, fcntl.LOCK_EX)
        requests = [*REQUESTS[:-1], chat("r8", "Changed")] if other == "request" else None
        assert (
            batch.run(requests, ["tiny-text", "--random-weights", *SMALL] if other == "model" else TEXT) == 2
        )
    assert batch.output.read_bytes() == before
    assert ("another run" if other == "run" else "choose another name") in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--quantize", "int8"], ["--kv-dtype", "fp8"]])
def test_a_quantised_model_is_another_model(batch, done, capsys, flags):
    batch.output.write_bytes(before := done.output.read_bytes().splitlines(keepends=True)[0])
    assert batch.run(model=[*TEXT, *flags]) == 2
    assert batch.output.read_bytes() == before
    assert "choose another name" in capsys.readouterr().err


def test_a_terminal_shows_the_count(batch, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert batch.run([chat("a"), chat("b", top_p=7)]) == 1
    assert "Done 2 of 2, 1 failed" in terminal.getvalue()


@pytest.mark.slow
def test_speech_comes_whole_in_base64(batch):
    options = {"voice": "ryan", "max_frames": 2, "seed": 1}
    body = {"input": "Hello.", "response_format": "pcm", **options}
    assert (
        batch.run([{"custom_id": "a", "url": "/v1/audio/speech", "body": body}], [CUSTOM_VOICE, *SMALL]) == 0
    )
    answer = batch.records()[0]["response"]["body"]
    with omnihal.load(CUSTOM_VOICE, device="cpu", kernels="reference") as model:
        alone = model.speak("Hello.", **options)
    audio = np.frombuffer(base64.b64decode(answer.pop("audio")), "<i2") / 32768
    np.testing.assert_allclose(audio, alone.audio, rtol=0, atol=2 / 32768)
    assert answer == {"media_type": "audio/pcm", "sample_rate": 24_000, "finish_reason": alone.finish_reason}


@pytest.mark.slow
def test_a_picture_comes_as_over_http(batch):
    body = {"prompt": "A cat", "size": "64x32", "steps": 1}
    request = {"custom_id": "a", "url": "/v1/images/generations", "body": body}
    assert batch.run([request], [*TEXT, "--max-context", 1024]) == 0
    drawn = batch.records()[0]["response"]["body"]["data"][0]["b64_json"]
    assert Image.open(io.BytesIO(base64.b64decode(drawn))).size == (64, 32)
