"""Real servers, each on a free loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import httpx

from omnihal.runtime.settings import Settings
from omnihal.server.options import ServerOptions

SMALL = ("--max-batch", "4", "--max-context", "512")  # Few buckets, so a short warm-up.


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def device_flags(target):
    """The flags that name the `target` fixture's platform."""
    simulate = target["simulate"]
    extra = ["--simulate-options", simulate] if isinstance(simulate, str) else ["--simulate"] * simulate
    return ["--device", target["device"], *extra]


def environment_with(key):
    """This process's variables, with that API key or with none."""
    others = {name: value for name, value in os.environ.items() if name != "OMNIHAL_API_KEY"}
    return others | ({"OMNIHAL_API_KEY": key} if key else {})


class Server:
    """`http` is an httpx client and `openai` the official one. Both send the key, and neither retries."""

    def __init__(self, model, flags, key, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.ws_url = f"http://127.0.0.1:{self.port}", f"ws://127.0.0.1:{self.port}"
        self.model, self.key = str(model), key
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120, trust_env=False)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = ["serve", self.model, "--device", "cpu", "--port", self.port, *flags]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "omnihal", *map(str, command)],
            cwd=Path(__file__).parent.parent,
            env=environment_with(key) | {"OMP_NUM_THREADS": "1"} | environment,
            stdout=self._log,
            stderr=self._log,
        )

    @cached_property
    def openai(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        key = self.key or "none"
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def status(self, path):
        """None while nothing listens."""
        assert self.process.poll() is None, self.log()
        try:
            return self.http.get(path).status_code
        except httpx.TransportError:
            return None

    def wait_ready(self):
        wait_until(lambda: self.status("/ready") == 200, 600)

    def metrics(self):
        """By name, with labels as they are written: `omnihal_requests_total{outcome="completed"}`."""
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return {name: float(value) for name, value in (x.rsplit(" ", 1) for x in lines if x[0] != "#")}

    def wait_idle(self):
        """Until no request holds a place, a slot or a page."""

        def idle():
            now = self.metrics()
            busy = any(now[f"omnihal_requests_{name}"] for name in ("admitted", "running", "waiting"))
            return not busy and now["omnihal_free_pages"] == now["omnihal_total_pages"]

        wait_until(idle, 20)

    def close(self):
        self.http.close()
        self.process.kill()  # Its worker follows.
        self.process.wait()
        self._log.close()


@contextmanager
def serve(model, *flags, key=None, ready=True, environment=None):
    """Runs on the CPU, unless `flags` name a device. Of a flag given twice, the last counts."""
    server = Server(model, flags, key, environment or {})
    try:
        if ready:
            server.wait_ready()
        yield server
    finally:
        server.close()


@contextmanager
def hosted(checkpoint, voices_dir, load=None, **options):
    """A server and its engine in this process, for a test that reaches into them. Its key is k.

    `checkpoint` may be a list of them, and `load` has further settings.
    """
    import uvicorn

    from omnihal.server.app import create_app
    from omnihal.server.listings import make_listings
    from omnihal.server.server import Server as State

    settings = {
        "device": "cpu",
        "worker": "thread",
        "max_batch": 2,
        "max_context": 256,
        "voices_dir": voices_dir,
    }
    asked = ServerOptions(**{"api_key": "k", **options})
    models = list(map(str, checkpoint if isinstance(checkpoint, list) else [checkpoint]))
    state = State(make_listings(models, Settings.parse(**settings | (load or {})), asked), asked)
    host = uvicorn.Server(uvicorn.Config(create_app(state), log_config=None, ws="websockets-sansio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, headers = f"127.0.0.1:{listener.getsockname()[1]}", {"Authorization": "Bearer k"}
        thread = threading.Thread(target=host.run, args=([listener],))
        state.load(wait=True)
        thread.start()
        try:
            with httpx.Client(
                base_url=f"http://{address}", headers=headers, timeout=60, trust_env=False
            ) as http:
                yield SimpleNamespace(state=state, http=http, ws_url=f"ws://{address}", headers=headers)
        finally:
            host.should_exit = True
            thread.join()
