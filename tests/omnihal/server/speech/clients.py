"""What the speech routes' tests send, and how they read the replies."""

import base64
import io
import json

import av
import numpy as np

from tests.speech_cases import FOLDER, TOLERANCES, golden

FRAME = 1920
ENDLESS = {"ignore_eos": True, "max_frames": 100_000}
LONG_TEXT = "The ferry leaves at nine. " * 1000


def data_url(path):
    return f"data:audio/wav;base64,{base64.b64encode(path.read_bytes()).decode()}"


def fields(case):
    """A golden case, under the official code's own names."""
    inputs = dict(case["inputs"])
    if "ref_audio" in inputs:
        inputs["ref_audio"] = data_url(FOLDER / inputs["ref_audio"])
    return {"input": inputs.pop("text"), **inputs, **case["generation"], "min_frames": 2}


def speak(server, headers=None, **body):
    body = {"input": "Take bus 9 home.", "seed": 1, "max_frames": 3} | body
    return server.http.post("/v1/audio/speech", content=json.dumps(body), headers=_JSON | (headers or {}))


def clip(server, **body):
    response = speak(server, **body)
    assert response.status_code == 200, response.text
    return response.content


def refusal(response, status=400):
    assert response.status_code == status, response.content[:300]
    return response.json()["error"]


def events(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]


def decode(data, format="wav"):
    """Float samples, and their rate."""
    if format == "pcm":
        return np.frombuffer(data, "<i2") / 32768, 24_000
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    audio = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return audio / (32768 if audio.dtype == np.int16 else 1), frames[0].sample_rate


def assert_golden(case, data, format="wav"):
    expected = golden(case)["waveform"]
    np.testing.assert_allclose(decode(data, format)[0], expected, rtol=0, atol=TOLERANCES["waveform"])


def assert_same_pcm(first, second):
    np.testing.assert_allclose(decode(first, "pcm")[0], decode(second, "pcm")[0], rtol=0, atol=5e-4)


_JSON = {"Content-Type": "application/json"}
