"""`omnihal bench --url` against scripted servers. A busy machine only stretches a script's pauses."""

import base64
import json
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omnihal.bench import replies, traffic
from omnihal.cli import run

SECOND = bytes(48_000)
EVENTS = "text/event-stream"


class Handler(BaseHTTPRequestHandler):
    """A script yields the status and type, and then bytes to send, seconds to pause, or None to hang up."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        listings = {"/v1/models": {"data": [{"id": "mock"}]}, "/v1/audio/voices": {"voices": ["ada"]}}
        self.play([(200, "application/json"), json.dumps(listings[self.path]).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != self.server.route:
            return self.play(failure(404, "no such route"))
        self.server.bodies.append(body)
        return self.play(self.server.script(next(self.server.indices)))

    def play(self, script):
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            script = failure(401, "wrong key")
        (status, media_type), *steps = script
        self.send_response(status)
        self.send_header("content-type", media_type)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        with suppress(OSError):
            self.end_headers()
            for step in [*steps, b""]:
                if step is None:
                    return
                if isinstance(step, bytes):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
                else:
                    time.sleep(step)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 256
    route, key = "/v1/audio/speech", None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.indices = [], iter(range(10**6))  # Request 0 is the untimed one.
        self.script = lambda index: [(200, "audio/pcm"), SECOND]


def failure(status, message):
    return [(status, "application/json"), json.dumps({"error": {"message": message}}).encode()]


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def delta(audio):
    return event(type="speech.audio.delta", audio=base64.b64encode(audio).decode())


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(mock, capsys):
    def bench(requests, *flags):
        arguments = ["--url", mock.url, "--rate", "1000", "--requests", str(requests), "--json", *flags]
        assert run(["bench", *arguments]) == 0
        report = json.loads(capsys.readouterr().out)
        return report | report["rows"][0]

    return bench


def test_first_audio_is_the_first_sample_and_not_a_header(mock, bench):
    format = b"fmt " + struct.pack("<IHHIIHH", 16, 1, 2, 8000, 32_000, 4, 16)
    header = b"RIFF\xff\xff\xff\xffWAVE" + format + b"LIST\3\0\0\0abc\0" + b"data\xff\xff\xff\xff"
    mock.script = lambda _: [(200, "audio/wav"), header[:2], header[2:30], header[30:], 0.3, bytes(64_000)]
    row = bench(3)
    assert row["first_output_ms"]["p50"] >= 300
    assert row["audio_seconds_per_second"] * row["seconds"] == pytest.approx(3 * 2)


@pytest.mark.parametrize("as_events", [False, True])
def test_a_pause_is_an_underrun_only_if_it_outlasts_the_audio_before_it(mock, bench, as_events):
    def script(index):
        pieces = [SECOND[:480], 1.0, SECOND] if index == 1 else [SECOND * 30, 0.05, SECOND]
        if not as_events:
            return [(200, "audio/pcm"), *pieces]
        steps = [delta(piece) if isinstance(piece, bytes) else piece for piece in pieces]
        return [(200, EVENTS), *steps, event(type="speech.audio.done")]

    mock.script = script
    row = bench(2)
    assert row["underruns"]["requests"] == 1
    assert 0 < row["underruns"]["seconds"] < row["seconds"]
    assert row["audio_seconds_per_second"] * row["seconds"] == pytest.approx(1.01 + 31)


def test_no_request_waits_for_an_earlier_one(mock, bench):
    everyone = threading.Barrier(120, timeout=30)  # More than httpx's default cap of 100 connections.

    def script(index):
        if index:
            everyone.wait()
        return [(200, "audio/pcm"), SECOND[:480]]

    mock.script = script
    assert bench(120)["completed"] == 120
    assert len({body["input"] for body in mock.bodies}) == 121


def test_a_generator_that_falls_behind_says_so_and_counts_the_delay(bench, monkeypatch):
    def slow_texts(seed):
        yield "Untimed."
        time.sleep(0.3)
        yield from ("One.", "Two.")

    monkeypatch.setattr(traffic, "texts", slow_texts)
    row = bench(2)
    assert row["generator_fell_behind"] and row["generator_lag_ms"] > 250
    assert row["first_output_ms"]["p50"] > 250


def test_refusals_and_failures_are_listed_apart_with_their_causes(mock, bench):
    scripts = [
        [(200, "audio/pcm"), SECOND],
        failure(429, "full"),
        failure(429, "full"),
        failure(503, "starting"),
        failure(500, "broken \x1b[2J"),
        [(200, "audio/pcm"), SECOND, None],
        [(200, "audio/pcm"), 60],
        [(200, "audio/pcm")],
        [(200, "audio/mpeg"), SECOND],
        [(200, EVENTS), delta(SECOND), event(type="error", error={"message": "worker died"})],
        [(200, EVENTS), delta(SECOND)],
        [(200, EVENTS), b"data: [1\n\n"],
    ]
    mock.script = scripts.__getitem__
    row = bench(len(scripts) - 1, "--timeout", "3")
    assert (row["completed"], row["refusals"]) == (0, {"429: full": 2, "503: starting": 1})
    causes = ["500: broken [2J", "RemoteProtocolError", "after 3 s", "empty", "audio/mpeg", "worker died"]
    for cause in [*causes, "no speech.audio.done", "malformed"]:
        assert [count for text, count in row["failures"].items() if cause in text] == [1], cause


def test_no_reply_is_held_past_the_limit(mock, bench, monkeypatch, capsys):
    monkeypatch.setattr(replies, "MOST_HELD", 2**20)
    filler = [b"[" * 2**19] * 3
    scripts = [
        [(200, "audio/pcm"), *filler],  # Audio is only counted.
        [(500, "text/html"), *filler],
        [(200, EVENTS), b"data: ", *filler],
        [(200, "audio/wav"), b"RIFF\0\0\0\0WAVEJUNK\xff\xff\xff\x7f", *filler],
        [(200, EVENTS), b"data: ", filler[0], b"\n\n"],
    ]
    mock.script = scripts.__getitem__
    held = [f"the reply has {what} of more than 1 MiB" for what in ("a body", "an event", "a wav header")]
    assert set(bench(4)["failures"]) == {*held, "the reply is malformed (RecursionError)"}
    monkeypatch.setattr(replies, "MOST_HELD", 8)
    assert run(["bench", "--url", mock.url]) == 2
    assert "cannot read /v1/models" in capsys.readouterr().err


def test_a_server_with_no_speech_route_gets_chat(mock, bench):
    def choice(finish_reason=None, **delta):
        return event(choices=[{"delta": delta, "finish_reason": finish_reason}])

    start = [(200, EVENTS), choice(role="assistant", content=""), 0.2, choice(content="a\u2028b")]
    end = [choice("stop"), event(choices=[], usage={"completion_tokens": 7}), b"data: [DONE]\n\n"]
    mock.route, mock.script = "/v1/chat/completions", lambda index: start + end * (index != 1)
    row = bench(3)
    assert (row["route"], row["voice"], row["underruns"]) == ("chat", None, None)
    assert row["first_output_ms"]["p50"] >= 200
    assert row["tokens_per_second"] * row["seconds"] == pytest.approx(2 * 7)
    assert row["failures"] == {"the stream ended with no finish reason": 1}


def test_the_key_the_model_the_voice_and_extra_fields_are_sent(mock, bench, capsys):
    mock.key = "secret"
    assert run(["bench", "--url", mock.url]) == 2
    assert "--api-key" in capsys.readouterr().err
    extra = '{"max_frames": 5, "stream": null}'
    bench(1, "other", "--api-key", "secret", "--voice", "bo", "--extra", extra)
    sent = {"model": "other", "voice": "bo", "response_format": "pcm", "stream_format": "audio"}
    assert mock.bodies[-1] == sent | {"max_frames": 5, "input": mock.bodies[-1]["input"]}


def test_each_rate_gives_a_row_and_torch_is_not_imported(mock):
    flags = ["--url", mock.url + "/v1", "--rate", "50", "--rate", "100", "--duration", "0.1"]
    command = [sys.executable, "-X", "importtime", "-m", "omnihal", "bench", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    title, _, names, *rows = done.stdout.splitlines()
    assert title.startswith("mock at") and title.endswith("speech, voice ada") and "underruns" in names
    for row, rate in zip(rows[:2], (50, 100), strict=True):
        assert row.split()[:4] == [str(rate), str(len(traffic.arrivals(rate, 0, None, 0.1))), "0", "0"]
    assert "torch" not in {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "MODEL"),
        (["tiny-text", "--rate", "2"], "needs --url"),
        (["--url", "localhost:8000"], "must be like"),
        (["--url", "{url}", "--device", "cpu"], "--device"),
        (["--url", "{url}", "--steps", "5"], "--steps"),
        (["--url", "{url}", "--rate", "0"], "--rate"),
        (["--url", "{url}", "--timeout", "nan"], "--timeout"),
        (["--url", "{url}", "--rate", "0.001", "--duration", "1"], "no requests"),
        (["--url", "{url}", "--extra", "[1]"], "JSON object"),
        (["--url", "{url}", "--extra", "[" * 65 + "]" * 65], "64 levels"),
        (["--url", "{url}", "--extra", "[" * 100_000], "64 levels"),
        (["--url", "{url}", "--rate", "1e-320"], "0.001 to"),
        (["tiny-text", "--batch", "1025"], "1024"),
        (["tiny-text", "--device", "cpu", "--batch", "4", "--kv-tokens", "256"], "--kv-tokens 768"),
        (["--url", "{url}", "--route", "image"], "speech or chat"),
        (["--url", "{url}", "--route", "chat"], "chat: 404: no such route"),
        (["--url", "{closed}"], "no server answers"),
    ],
)
def test_a_mistake_gives_one_line(mock, capsys, flags, named):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        places = {"url": mock.url, "closed": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        assert run(["bench", *(flag.format(**places) for flag in flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
