"""The Ray Serve application, on a cluster of one node. The tests share it, and run in order."""

import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.speech_cases import BASE, SHORT_CLIP

if importlib.util.find_spec("ray") is None:
    pytest.skip("needs the ray extra", allow_module_level=True)

import httpx
import psutil
from websockets.sync.client import connect

from omnihal.speech.voices import Voices
from tests.servers import wait_until

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[3]
KEY = {"Authorization": "Bearer secret"}
ARGUMENTS = {"model": str(BASE), "num_cpus": 0.25, "resources": {"omnihal": 1}, "api_key": "secret"}
ARGUMENTS |= {"device": "cpu", "max_batch": 1, "max_queued_requests": 0, "max_context": 512}
SPEECH = {"voice": "Ada", "response_format": "pcm", "ignore_eos": True, "temperature": 0}


class Cluster:
    def __init__(self, folder):
        # Unless this file exists, Ray asks the clouds' metadata servers where it runs, statistics or not.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.folder, self.voices = folder, Voices(folder / "head" / "omnihal" / "voices")
        self._environment = os.environ | {
            "HOME": str(folder),
            "XDG_DATA_HOME": str(folder / "other"),
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "OMP_NUM_THREADS": "1",
            "RAY_AUTH_MODE": "token",  # Some versions turn it on for the head alone.
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: loopback, with no search for a route.
            "RAY_memory_monitor_refresh_ms": "0",
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=url, headers=KEY, timeout=120, trust_env=False)
        command = [sys.executable, "-m", "tests.omnihal.server.ray_head", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._head = psutil.Popen(command, env=self._environment, **pipes)

    def deploy_from_a_config_file(self, arguments):
        """The keeper has a data folder of its own, as on a node that shares no disk."""
        keeper = {"num_cpus": 0, "runtime_env": {"env_vars": {"XDG_DATA_HOME": str(self.folder / "head")}}}
        application = {
            "import_path": "omnihal.server.cluster:build",
            "args": arguments,
            "deployments": [{"name": "voices", "ray_actor_options": keeper}],
        }
        config = {"http_options": {"host": "127.0.0.1", "port": self.port}, "applications": [application]}
        (path := self.folder / "serve.yaml").write_text(json.dumps(config))
        serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
        command = [*serve, "run", path, "--address", self._answer(), "--non-blocking"]
        subprocess.run(command, env=self._environment, check=True, timeout=300)

    def redeploy_from_python(self, arguments):
        print(json.dumps(arguments), file=self._head.stdin, flush=True)
        assert self._answer() == "running"

    def _answer(self):
        return next(line for line in self._head.stdout if line.startswith("answer:")).split()[1]

    def wait_for_replicas(self, count):
        """Any replica that answers is warm."""
        seen = set()

        def enough():
            response = self.http.get("/ready")
            if name := response.headers.get("x-replica-id"):
                assert response.status_code == 200
                seen.add(name)
            return len(seen) == count

        wait_until(enough, 300)
        return seen

    def workers(self):
        found = []
        for process in self._head.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * ("omnihal.runtime.worker.child_process" in process.cmdline())
        return found

    def speak(self, **fields):
        return self.http.post("/v1/audio/speech", json=SPEECH | {"input": "Hello.", "max_frames": 4} | fields)

    def speak_on(self, replicas, **fields):
        """One response from each."""
        responses = {}

        def all_have_answered():
            response = self.speak(**fields)
            responses[response.headers["x-replica-id"]] = response
            return set(responses) == replicas

        wait_until(all_have_answered)
        return list(responses.values())

    def close(self):
        self.http.close()
        for process in [self._head, *self._head.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._head.communicate()


@contextmanager
def started_cluster():
    # Not under tmp_path, which leaves too little of a socket path's 107 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        closing(Cluster(Path(folder))) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def cluster():
    with started_cluster() as cluster:
        cluster.deploy_from_a_config_file(ARGUMENTS | {"num_replicas": 2})
        cluster.replicas = cluster.wait_for_replicas(2)
        upload = {"data": {"name": "Ada"}, "files": {"audio_sample": SHORT_CLIP.read_bytes()}}
        cluster.http.post("/v1/audio/voices", **upload).raise_for_status()
        cluster.audio = cluster.speak().raise_for_status().content
        yield cluster


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def take_a_place(cluster, sockets):
    """True once audio comes. The socket keeps its replica's one place, since its text is not finished."""
    url = f"ws://127.0.0.1:{cluster.port}/v1/audio/speech/stream"
    direct = socket.create_connection(("127.0.0.1", cluster.port))
    live = sockets.enter_context(connect(url, sock=direct, additional_headers=KEY, max_queue=None))
    live.send(json.dumps({"type": "session.config", **SPEECH, "max_frames": 400}))
    live.send(json.dumps({"type": "input.text", "text": "The ferry leaves at nine. It returns at five, and"}))
    while isinstance(message := live.recv(60), str):
        if error := json.loads(message).get("error"):
            assert error["code"] == "queue_full"  # Ray's counts lag, so it may pick the full replica.
            live.close()
            return False
    return True


def test_a_voice_that_was_uploaded_once_streams_from_both_replicas(cluster):
    assert len(cluster.audio) == 4 * 1920 * 2
    for response in cluster.speak_on(cluster.replicas):
        assert (response.headers["transfer-encoding"], response.content) == ("chunked", cluster.audio)
        assert len(response.headers.get_list("x-request-id")) == 1
    assert "Ada" in cluster.voices and not (cluster.folder / "other").exists()


def test_refusals_come_through_as_they_do_from_one_server(cluster):
    assert cluster.http.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
    unmeasured = iter([b" " * 2**20] * 9)
    assert cluster.http.post("/v1/completions", content=unmeasured).json()["error"]["code"] == "too_large"
    assert cluster.http.post("/sleep").json()["error"]["code"] == "sleep_unavailable"
    upload = {"data": {"name": "Bo"}, "files": {"audio_sample": SHORT_CLIP.read_bytes()}}
    assert [cluster.http.post("/v1/audio/voices", **upload).status_code for _ in range(2)] == [200, 409]
    assert [each.status_code for each in cluster.speak_on(cluster.replicas, voice="Bo")] == [200, 200]
    assert [cluster.http.delete("/v1/audio/voices/Bo").status_code for _ in range(2)] == [200, 404]
    for response in cluster.speak_on(cluster.replicas, voice="Bo"):
        assert response.json()["error"]["message"].startswith("unknown voice 'Bo'")


def test_sockets_stream_from_both_replicas_and_one_request_more_gets_429(cluster):
    with ExitStack() as sockets:
        for _ in cluster.replicas:
            wait_until(lambda: take_a_place(cluster, sockets))
        refused = cluster.speak()
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert "retry-after" in refused.headers and cluster.http.get("/health").status_code == 200
    wait_until(lambda: all(each.is_success for each in cluster.speak_on(cluster.replicas)))


def test_an_ended_replica_leaves_no_child_and_new_requests_succeed(cluster):
    worker, _ = cluster.workers()
    worker.parent().kill()
    wait_until(lambda: has_ended(worker))
    assert [cluster.speak().content for _ in range(6)] == [cluster.audio] * 6


def test_voices_survive_a_restart_with_no_key_and_no_foreign_page_sees_them(cluster):
    before = cluster.workers()
    cluster.redeploy_from_python(ARGUMENTS | {"voices_dir": str(cluster.voices.folder), "api_key": None})
    assert before and all(map(has_ended, before))
    assert cluster.speak().content == cluster.audio
    strangers = ({}, {"host": "page.example"}, {"origin": "http://page.example"})
    shown = ["Ada" in cluster.http.get("/v1/audio/voices", headers=each).text for each in strangers]
    assert shown == [True, False, False]


def test_a_replica_whose_worker_ends_is_taken_away(cluster):
    worker = cluster.workers()[0]
    replica = worker.parent()
    worker.kill()
    wait_until(lambda: has_ended(replica))
