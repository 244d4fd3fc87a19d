"""What the playground's tests do to a page."""

import json

import pytest

from tests.image_cases import DATA

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("fastapi")
expect = playwright.expect

SPEECH, CHAT, INFO = "**/v1/audio/speech", "**/v1/chat/completions", "**/playground/info"
IMAGES, PHOTO = "**/v1/images/*", DATA / "inputs" / "a.png"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"
NOTE_STARTS = """
    window.starts = [];
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (when) {
        starts.push([Math.round(when * this.context.sampleRate), this.buffer.length]);
        start.call(this, when);
    };
"""


def bound(page, url, **fields):
    """Adds fields to the page's requests, since tiny models ramble. Returns the bodies that the page made."""
    bodies = []

    def amend(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route(url, amend)
    return bodies


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def unlock(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(server.key)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()


def reply_with(page, content, reason="stop"):
    event = json.dumps({"choices": [{"delta": {"content": content}, "finish_reason": reason}]})
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {event}\n\n"))


def say(page, message):
    page.get_by_label("Message").fill(message)
    press(page, "Send")


def posing(page, server, *models, **changes):
    """Has the page take `server` for one with other models. Each is an id, a kind and maybe abilities."""
    listed = [{"id": id, "kind": kind, **dict.fromkeys([kind], *able)} for id, kind, *able in models]
    info = server.http.get("/playground/info").json() | {"models": listed} | changes
    page.route(INFO, lambda route: route.fulfill(json=info))
