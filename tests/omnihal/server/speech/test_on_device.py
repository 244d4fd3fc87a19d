"""A server on the platform under test. The client needs only the standard library."""

import io
import json
import re
import subprocess
import sys
import urllib.request
import wave
from array import array
from pathlib import Path

import pytest

from tests.servers import environment_with
from tests.speech_cases import CASES, CUSTOM_VOICE, TOLERANCES, golden, options

pytest.importorskip("fastapi")
pytestmark = pytest.mark.heavy


@pytest.fixture
def url(target):
    simulate = target["simulate"]
    flags = ["--simulate-options", simulate] if isinstance(simulate, str) else ["--simulate"] * simulate
    flags += ["--device", target["device"], "--dtype", "float32", "--max-batch", "1", "--max-context", "64"]
    command = [sys.executable, "-m", "omnihal", "serve", str(CUSTOM_VOICE), "--port", "0", *flags]
    root, environment = Path(__file__).parents[4], environment_with(None)
    with subprocess.Popen(command, cwd=root, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"serving .* at (http://\S+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            yield ready[1]
        finally:
            server.kill()  # Its worker follows.


def fetch(url, body=None):
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return response.status, response.headers["Content-Type"], response.read()


def test_the_server_speaks_the_golden_from_graphs(url, platform):
    case = CASES["cv_english_eos"]
    body = options(case)

    def counters():
        text = fetch(f"{url}/metrics")[2].decode()
        return [
            float(re.search(rf"^omnihal_{n}_total (\S+)", text, re.M)[1])
            for n in ("graph_replays", "eager_decode_steps")
        ]

    warm_replays, _ = counters()
    status, media_type, clip = fetch(f"{url}/v1/audio/speech", {"input": body.pop("text"), **body})
    assert (status, media_type) == (200, "audio/wav")
    with wave.open(io.BytesIO(clip)) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, case["expect"]["samples"])
        samples = array("h", file.readframes(file.getnframes()))
    errors = [
        abs(got / 32768 - wanted)
        for got, wanted in zip(samples, golden(case)["waveform"].tolist(), strict=True)
    ]
    assert max(errors) <= TOLERANCES["waveform"]
    replays, eager_steps = counters()
    if platform.info.graphs:
        assert replays - warm_replays >= case["expect"]["frames"] and eager_steps == 0
    else:
        assert replays == 0 < eager_steps
