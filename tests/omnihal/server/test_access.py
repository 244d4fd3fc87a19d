"""What a stranger gets from a server: a page on another site if it has no key, or else a caller with none."""

from contextlib import nullcontext

import pytest

pytest.importorskip("fastapi")

from fastapi.testclient import TestClient

from omnihal.plan import Plan
from omnihal.runtime.settings import Settings
from omnihal.server.access import check_caller
from omnihal.server.app import create_app
from omnihal.server.errors import ApiError
from omnihal.server.listings import Listing
from omnihal.server.options import ServerOptions
from omnihal.server.server import Server
from tests.servers import hosted
from tests.speech_cases import BASE, SHORT_CLIP

SECRETS = ("Ada", "her transcript", "her consent", str(BASE.parent))
FOREIGN = [
    {"host": "page.example"},
    {"origin": "http://page.example"},
    {"origin": "null"},
    {"host": "page.example", "origin": "http://page.example"},
]


@pytest.fixture(scope="module", params=[None, "k"])
def server(request, tmp_path_factory):
    with hosted(BASE, tmp_path_factory.mktemp("voices"), api_key=request.param) as server:
        server.state.voices.add("Ada", SHORT_CLIP, "her transcript", consent="her consent")
        yield server


def test_no_get_shows_a_stranger_a_saved_voice_or_a_path(server):
    routes = [
        path for path, each in server.http.get("/openapi.json").json()["paths"].items() if "get" in each
    ]

    def shown(headers):
        text = "".join(server.http.get(path, headers=headers).text for path in [*routes, "/playground/info"])
        return [secret for secret in SECRETS if secret in text]

    assert shown({}) == list(SECRETS)
    for headers in FOREIGN:
        assert shown(headers | {"authorization": ""}) == []


def test_the_name_that_a_stranger_sees_works_in_a_request(server):
    stranger = {"host": "proxy.example", "authorization": ""}
    (model,) = server.http.get("/v1/audio/models", headers=stranger).json()["models"]
    body = {"model": model["id"], "input": "Hi.", "voice": "Ada", "max_frames": 1}
    assert server.http.post("/v1/audio/speech", json=body, headers={"host": "proxy.example"}).is_success
    assert server.http.get("/v1/models", headers={"host": "proxy.example"}).is_success


@pytest.mark.parametrize(
    ("host", "address", "allowed"),
    [
        ("localhost:8000", "127.0.0.1", True),
        ("[::1]:8000", "::1", True),
        ("0.0.0.0:8000", "127.0.0.1", True),
        ("host.docker.internal:8000", "127.0.0.1", True),
        ("192.0.2.1:8000", "192.0.2.1", True),
        ("tts:8000", "192.0.2.1", True),
        ("tts.default.svc.cluster.local", "192.0.2.1", True),
        ("page.example:8000", "192.0.2.1", False),
        ("localhost.page.example", "127.0.0.1", False),
    ],
)
def test_only_a_name_that_an_outside_site_could_have_is_foreign(host, address, allowed):
    scope = {"method": "GET", "path": "/playground/info", "server": (address, 8000)}
    scope["headers"] = [(b"host", host.encode())]
    with nullcontext() if allowed else pytest.raises(ApiError, match="403"):
        check_caller(scope, None)


@pytest.mark.parametrize("key", [None, "k"])
def test_a_page_of_an_allowed_origin_may_call_and_still_needs_the_key(key):
    plan = Plan.make("tiny-text", Settings.parse(device="cpu", random_weights=True))
    options = ServerOptions(key, model_names=("a", "b"), allowed_origins=("https://page.example",))
    client = TestClient(
        create_app(Server([Listing(plan, options.model_names)], options)), base_url="http://localhost"
    )
    ours, other = {"origin": "https://page.example"}, {"origin": "https://page.example.net"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert [client.options("/v1/completions", headers=asks | x).status_code for x in (ours, other)] == [
        200,
        400,
    ]
    assert client.get("/v1/models", headers=ours).status_code == (401 if key else 200)
    assert client.get("/v1/models", headers=other).status_code == (401 if key else 403)

    client.headers.update(ours | {"authorization": "Bearer k"})
    listed = client.get("/v1/models")
    assert listed.headers["access-control-allow-origin"] == ours["origin"]
    assert [card["id"] for card in listed.json()["data"]] == ["a", "b"]
    assert [client.get(f"/v1/models/{name}").json().get("id") for name in "abc"] == ["a", "b", None]
