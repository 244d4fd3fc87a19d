"""The worker in a process of its own, and `compile` on top of it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import omnihal
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.settings import Settings
from omnihal.runtime.worker.client import Client, Link
from tests.speech_cases import CASES, CUSTOM_VOICE, TOLERANCES, golden, options

TINY = {"model": "tiny-text", "random_weights": True, "device": "cpu"}


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen

    def spy(command, *arguments, **options):
        process = popen(command, *arguments, **options)
        if "omnihal.runtime.worker.child_process" in command:
            started.append(process)
        return process

    monkeypatch.setattr(subprocess, "Popen", spy)
    return started


@pytest.mark.heavy
def test_a_child_streams_the_golden_and_ends_on_close(target, children):
    case = CASES["cv_eos_blocked"]
    with omnihal.load(CUSTOM_VOICE, **target, dtype="float32", worker="process") as model:
        audio = np.concatenate([chunk.audio for chunk in model.stream_speech(**options(case))])
        assert model.stats().fallbacks == ()
    np.testing.assert_allclose(audio, golden(case)["waveform"], rtol=0, atol=TOLERANCES["waveform"])
    assert [child.poll() for child in children] == [0]


def test_a_childs_load_error_keeps_its_type(tmp_path, children):
    (tmp_path / "config.json").write_text(json.dumps(find_checkpoint("tiny-text", True).json("config.json")))
    with pytest.raises(omnihal.CheckpointError, match=r"has no model\.safetensors"):
        omnihal.load(tmp_path, device="cpu", worker="process")
    assert children[0].poll() is not None


def test_a_dead_child_fails_running_and_later_calls(children, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("not-a-string")])
    with omnihal.load(**TINY, worker="process") as model:
        assert os.getpgid(children[0].pid) != os.getpgid(0)  # A terminal's Ctrl-C does not reach it.
        stream = model.stream_text("Hi")
        next(stream)
        children[0].kill()
        for call in (lambda: list(stream), lambda: model.generate("Hi")):
            with pytest.raises(omnihal.Error, match="worker process ended unexpectedly, with status -9"):
                call()


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it finds the child through /proc")
@pytest.mark.slow
def test_a_child_does_not_outlive_a_killed_parent():
    script = f"import omnihal; m = omnihal.load(**{TINY}, worker='process'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (child,) = (pid for task in Path(f"/proc/{parent.pid}/task").iterdir() for pid in _children(task))
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while _alive(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not _alive(child)


def _children(task):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        fields = _fields(stat.parent.name)
        if fields and fields[1] == task.name:
            yield stat.parent.name


def _fields(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    except OSError:
        return None


def _alive(pid):
    fields = _fields(pid)
    return fields is not None and fields[0] != "Z"


def process_state():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "recompile_limit": dynamo.recompile_limit,
        "compile_threads": inductor.compile_threads,
    }


@dataclass(frozen=True)
class Reporting:
    """A model config that leaves its worker's state in a file, when it is built and when the worker ends."""

    inner: object
    file: Path
    max_context: int = 256

    def build(self, loader, ops, max_batch):
        import atexit

        state = process_state()

        def report():
            providers = {choice.provider for choice in ops.selector.choices.values()}
            self.file.write_text(json.dumps(state | {"providers": sorted(providers)}))

        atexit.register(report)
        return self.inner.build(loader, ops, max_batch)


@pytest.mark.slow
def test_compile_gives_the_plain_tokens_and_changes_only_the_worker(tmp_path, monkeypatch):
    with omnihal.load(**TINY) as plain:
        expected = plain.generate([7], max_tokens=12).token_ids
    process_state()  # Importing the compiler sets a variable of its own.
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    before = process_state()
    checkpoint = find_checkpoint("tiny-text", True)
    processor = open_processor(checkpoint, True)
    settings = Settings.parse(device="cpu", random_weights=True, compile=True, threads=1, strict=True)
    client = Client(
        Link([Job(Reporting(processor.model_config, tmp_path / "state.json"), checkpoint, settings)])
    )
    (output,) = client.stream(processor.request([7], {"max_tokens": 12}, 256, False))
    client.close()
    assert output.ids[:, 0].tolist() == expected
    worker = json.loads((tmp_path / "state.json").read_text())
    assert "torch.compile" in worker["providers"]
    assert (worker["threads"], worker["recompile_limit"], worker["compile_threads"]) == (1, 256, 1)
    assert "omnihal" in worker["environment"]["TORCHINDUCTOR_CACHE_DIR"]
    assert process_state() == before
