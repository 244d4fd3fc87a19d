"""The media loader, on files and loopback mocks that these tests create."""

import asyncio
import base64
import gzip
import os
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

pytest.importorskip("fastapi")

from omnihal.server import media
from omnihal.server.budget import Budget, Share
from omnihal.server.errors import ApiError
from omnihal.server.options import ServerOptions

CLIP = bytes(range(250))
BASE64 = base64.b64encode(CLIP).decode()


def load(source, folder=None, hosts=(), share=None, seconds=60):
    options = ServerOptions(allowed_local_media_path=folder, allowed_media_domain=tuple(hosts))
    loading = media.load_media(source, options, share or Share(Budget()), param="clip", max_bytes=len(CLIP))
    return asyncio.run(asyncio.wait_for(loading, seconds))


def refusal(source, status=400, **options):
    with pytest.raises(ApiError) as raised:
        load(source, **options)
    assert (raised.value.status_code, raised.value.param) == (status, "clip")
    return raised.value.detail


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, action, rest = self.path.split("/", 2)
        with suppress(OSError):
            getattr(self, action)(unquote(rest))

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def clip(self, rest):
        self.answer(int(rest or 200), CLIP)

    def to(self, location):
        self.answer(302, Location=location or self.path)

    def packed(self, rest):
        self.answer(200, gzip.compress(bytes(100_000)), Content_Encoding="gzip")

    def endless(self, rest):
        self.answer(200)
        while True:
            self.wfile.write(CLIP)

    def slow(self, rest):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
        while True:
            self.wfile.write(b"a")
            time.sleep(0.02)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with mock() as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a clip.wav").write_bytes(CLIP)
    return tmp_path / "media"


@pytest.mark.parametrize(
    "payload",
    [BASE64, BASE64.rstrip("="), base64.encodebytes(CLIP).decode(), quote(BASE64, safe="")],
    ids=len,
)
def test_a_data_url_needs_no_permission(payload):
    assert load(f"DATA:audio/webm;codecs=opus;base64,{payload}") == CLIP


@pytest.mark.parametrize(
    "url", ["data:audio/wav", "data:,abc", "data:;base64,a*bc", "data:;base64,\ud800"], ids=len
)
def test_a_broken_data_url_is_refused(url):
    assert "base64" in refusal(url)


def test_what_would_be_slow_to_unescape_is_refused(folder):
    assert "base64" in refusal("data:;base64," + "%41" * 4)
    assert "too long" in refusal("file:///" + "%41" * 30_000, folder=folder)


def test_every_source_has_the_same_size_limit(folder, site):
    assert load(CLIP) == CLIP
    (folder / "large").write_bytes(CLIP + b"a")
    large = f"data:;base64,{base64.b64encode(CLIP + b'a').decode()}"
    for source in (CLIP + b"a", large, "large", f"{site.url}/endless/"):
        refusal(source, 413, folder=folder, hosts=[site.host])


def test_what_is_fetched_counts_as_held(folder, site):
    share = Share(Budget())
    for source in ("a clip.wav", f"{site.url}/clip/", f"data:;base64,{BASE64}"):
        load(source, folder, [site.host], share)
    assert share.size == 2 * len(CLIP)


def test_a_file_is_read_only_from_the_allowed_folder(folder):
    path = folder / "a clip.wav"
    (folder / "link").symlink_to(path)
    for source in (str(path), path.as_uri(), path.name, "link"):
        assert load(source, folder) == CLIP
        assert "no --allowed-local-media-path" in refusal(source)


def test_no_path_or_link_leads_out_of_the_folder(folder):
    outside = folder.with_name("media-private") / "a clip.wav"
    (folder / "file").symlink_to(outside)
    (folder / "folder").symlink_to(outside.parent)
    (folder / "loop").symlink_to("loop")
    sources = [str(outside), outside.as_uri(), "../media-private/a clip.wav", "file", "folder/a clip.wav"]
    sources += [f"{folder.as_uri()}/%2e%2e/media-private/a%20clip.wav", "folder/absent.wav"]
    (message,) = {refusal(source, folder=folder) for source in sources}
    assert "outside" in message
    refusal("loop/../folder/a clip.wav", folder=folder)


def test_only_a_regular_file_is_read(folder):
    os.mkfifo(folder / "pipe")
    for source, cause in [
        ("pipe", "regular"),
        (".", "regular"),
        ("absent", "No such"),
        ("a\0", "not a valid"),
    ]:
        assert cause in refusal(source, folder=folder)


def test_a_refused_host_is_neither_looked_up_nor_connected_to(site, monkeypatch):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **named: looked_up.append(arguments) or [])
    named = f"localhost:{site.server_port}"
    for url, hosts in [
        (f"{site.url}/clip/", []),
        (f"http://{named}/clip/", ["127.0.0.1", "host", "localhost:1"]),
        (f"http://allowed@{site.host}/clip/", ["allowed"]),
    ]:
        assert "--allowed-media-domain" in refusal(url, hosts=hosts)
    assert "never read" in refusal(f"ftp://{site.host}/clip/", hosts=[site.host])
    assert site.asked == looked_up == []


def test_each_redirect_is_checked(site, folder):
    with mock() as other:
        url = f"{site.url}/to/{quote(other.url)}/clip/"
        assert "redirects to a host" in refusal(url, hosts=[site.host])
        assert other.asked == []
        assert load(url, hosts=["127.0.0.1"]) == CLIP
    refusal(f"{site.url}/to/{quote((folder / 'a clip.wav').as_uri())}", hosts=[site.host], folder=folder)
    assert "more than 5 times" in refusal(f"{site.url}/to/", hosts=[site.host])


def test_an_error_page_or_a_packed_body_is_not_taken(site):
    assert "404" in refusal(f"{site.url}/clip/404", hosts=[site.host])
    assert "Content-Encoding" in refusal(f"{site.url}/packed/", hosts=[site.host])


def test_a_download_that_trickles_ends_at_the_limit_or_with_its_request(site, monkeypatch):
    with pytest.raises(asyncio.TimeoutError):
        load(f"{site.url}/slow/", hosts=[site.host], seconds=0.3)
    monkeypatch.setattr(media, "DOWNLOAD_SECONDS", 0.3)
    assert "took more than" in refusal(f"{site.url}/slow/", hosts=[site.host])
