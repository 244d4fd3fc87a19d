"""The playground in Chromium, against real servers."""

import base64
import json
import re
import shutil
import wave
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from omnihal.image.encoding import to_image
from omnihal.models.text.sizes import SIZES
from tests.image_cases import CASES, DATA, TOLERANCE, golden
from tests.speech_cases import SHORT_CLIP

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("fastapi")

from tests.servers import SMALL, serve  # noqa: E402

pytestmark = pytest.mark.browser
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


@pytest.fixture(scope="module")
def browser():
    paths = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(paths, None)):
        pytest.skip("there is no chromium on PATH")
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=[*flags, "--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A phone's. It fails its test on an exception, a breach of the policy, or anything too wide."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    page.close()
    assert (faults, width) == ([], 360)


@pytest.fixture(scope="module")
def chat_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "config.json").write_text(json.dumps(SIZES["tiny-text"]["config.json"]))
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    with serve(folder, "--random-weights", *SMALL, "--served-model-name", MARKUP, key="secret") as server:
        yield server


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


def test_speech_plays_as_it_streams_and_the_download_is_what_was_sent(page, custom_voice_server):
    server = custom_voice_server
    page.add_init_script(NOTE_STARTS)
    fields = {"max_frames": 12, "ignore_eos": True, "temperature": 0}
    bodies = bound(page, SPEECH, **fields)
    page.goto(server.url)
    page.get_by_label("Text").fill("Hello there.")
    (voice,) = page.get_by_label("Voice").select_option(index=1)
    page.get_by_label("Language").select_option(label="English")
    page.get_by_label("Speed").fill("1.5")
    page.get_by_label("Instructions").fill("Softly.")
    expect(page.get_by_label("Reference clip")).to_be_hidden()
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text("Cut off at the length limit")

    chosen = {"input": "Hello there.", "voice": voice, "language": "english", "speed": 1.5}
    assert bodies[0].items() >= {**chosen, "instructions": "Softly."}.items()
    lines = server.http.post("/v1/audio/speech", json=bodies[0] | fields).text.splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    sent = b"".join(base64.b64decode(event.get("audio", "")) for event in events)
    with page.expect_download() as download:
        press(page, "Download")
    with wave.open(str(download.value.path())) as file:
        assert (file.getframerate(), file.readframes(file.getnframes())) == (24_000, sent)

    def gaps():
        starts = page.evaluate("starts.splice(0)")
        assert len(starts) > 1 and sum(length for _, length in starts) == len(sent) // 2
        return [after - at - length for (at, length), (after, _) in pairwise(starts) if after != at + length]

    live = gaps()  # A busy machine may make some. They are counted, and pieces never overlap.
    assert all(gap > 0 for gap in live)
    expect(figure(page, "Gaps")).to_have_text(str(len(live)))
    expect(figure(page, "First audio")).to_have_text(re.compile(r"\d m?s$"))
    press(page, "Replay")
    expect(page.get_by_role("status")).to_have_text("Done")
    assert gaps() == []


def test_stop_ends_the_request_and_a_refusal_is_explained(page, custom_voice_server):
    bound(page, SPEECH, max_frames=300, ignore_eos=True)
    page.goto(custom_voice_server.url)
    press(page, "Speak")
    expect(page.get_by_role("status")).to_have_text("Playing…")
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Speak")).to_be_focused()
    custom_voice_server.wait_idle()

    bound(page, SPEECH, voice="<i>nobody</i>")
    press(page, "Speak")
    expect(page.get_by_role("alert")).to_contain_text("unknown voice '<i>nobody</i>'")
    page.route(SPEECH, lambda route: route.fulfill(status=429, headers={"retry-after": "7"}))
    press(page, "Speak")
    expect(page.get_by_role("alert")).to_have_text("The server is busy. Try again in 7 s.")


def test_a_base_checkpoint_clones_an_uploaded_clip(page, base_server):
    bodies = bound(page, SPEECH, max_frames=3, ignore_eos=True)
    page.goto(base_server.url)
    page.get_by_label("Reference clip").set_input_files(SHORT_CLIP)
    expect(page.get_by_label("Instructions")).to_be_hidden()
    press(page, "Speak")
    expect(page.get_by_role("status")).to_have_text("Cut off at the length limit")
    expect(figure(page, "Length")).to_have_text("0.24 s")
    assert base64.b64decode(bodies[0]["ref_audio"].partition(",")[2]) == SHORT_CLIP.read_bytes()


def test_it_waits_for_the_model_and_then_shows_the_engine(page, custom_voice_server):
    info = custom_voice_server.http.get("/playground/info").json()
    assert {use["kernel"] for use in info["kernels"] if use["op"] == "sample"} in ({"native"}, {"cpu"})
    info |= {"simulated": True, "fallbacks": [MARKUP], "speech": info["speech"] | {"task": "voice_design"}}
    page.route(INFO, lambda route: route.fulfill(status=503, json={"error": {"message": "still loading"}}))
    page.goto(custom_voice_server.url)
    expect(page.get_by_role("status")).to_contain_text("still loading")
    page.route(INFO, lambda route: route.fulfill(json=info))
    expect(page.locator("tbody td:nth-child(3)")).to_have_text([use["kernel"] for use in info["kernels"]])
    expect(page.get_by_role("list", name="This server")).to_contain_text(re.compile("cpu.*float32simulated"))
    expect(page.get_by_role("list", name="Fallbacks")).to_have_text(MARKUP)
    expect(page.get_by_label("Describe the voice")).to_have_attribute("required", "")


def test_the_page_is_open_and_the_engine_needs_the_key(page, chat_server):
    policy = page.goto(chat_server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    page.get_by_label("API key").fill("wrong")
    press(page, "Continue")
    expect(page.get_by_role("alert")).to_have_text("The server did not accept that key.")
    unlock(page, chat_server)
    page.reload()
    expect(page.locator("#facts li").first).to_have_text(MARKUP)
    assert chat_server.http.get("/static/..%2Froutes.py").status_code == 404


def test_chat_keeps_its_turns_as_text_and_loses_no_draft(page, chat_server):
    bodies = bound(page, CHAT, ignore_eos=True, temperature=0)
    unlock(page, chat_server)
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill("6")
    draft, turns = page.get_by_label("Message"), page.get_by_role("article")
    for count, message in ((2, MARKUP), (4, "And then?")):
        draft.fill(message)
        draft.press("Enter")
        expect(turns).to_have_count(count)
        expect(page.get_by_role("status")).to_have_text("Cut off at the length limit")
    reply = chat_server.openai.chat.completions.create(
        model=MARKUP,
        messages=bodies[0]["messages"],
        max_tokens=6,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    said = [MARKUP, reply.choices[0].message.content, "And then?"]
    assert [turn["content"] for turn in bodies[1]["messages"]] == turns.all_text_contents()[:3] == said
    expect(figure(page, "Reply tokens")).to_have_text("6")

    page.route(CHAT, lambda route: None)  # Never answered.
    draft.fill("Still there?")
    draft.press("Enter")
    expect(turns).to_have_count(6)
    draft.press("Escape")
    expect(draft).to_have_value("Still there?")
    expect(turns).to_have_count(4)

    delta = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {delta}\n\n"))
    press(page, "New chat")
    with page.expect_request(CHAT) as request:
        press(page, "Send")
    expect(page.get_by_role("alert")).to_have_text("The reply ended early.")
    expect(turns).to_have_text(["Still there?", MARKUP])
    assert len(request.value.post_data_json["messages"]) == 1


def test_a_picture_is_drawn_downloaded_edited_and_stopped(page, image_server):
    bodies = bound(page, IMAGES)
    page.goto(image_server.url)
    page.get_by_role("textbox", name="Prompt").fill("Draw a small house beside a boat.")
    for label, value in {"Size": "64x96", "Steps": "6", "Guidance": "4", "Seed": "5"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("Think").check()
    press(page, "Draw")
    expect(page.get_by_role("status")).to_have_text("Done")
    with page.expect_download() as download:
        press(page, "Download")
    case, drawn = CASES["t2i_think"], download.value.path()
    difference = np.array(Image.open(drawn), int) - np.array(to_image(golden(case)["image"]))
    assert np.abs(difference).max() <= TOLERANCE["uint8_max_diff"]
    expect(page.get_by_alt_text("The picture")).to_have_js_property("naturalHeight", 96)
    expect(page.get_by_role("note")).to_have_text(case["expected"]["text"])
    expect(figure(page, "First preview")).to_have_text(re.compile(r"\d m?s$"))

    page.get_by_label("Think").uncheck()
    press(page, "Edit it")
    page.locator("#to-edit input").set_input_files(PHOTO)
    press(page, "Draw")
    expect(page.get_by_role("note")).to_be_hidden()
    expect(page.get_by_role("status")).to_have_text("Done")
    sent = [base64.b64decode(each["image_url"].partition(",")[2]) for each in bodies[1]["images"]]
    assert sent == [drawn.read_bytes(), PHOTO.read_bytes()]

    press(page, "Remove picture-5.png")
    bound(page, IMAGES, steps=1000, size="256x256", partial_images=16, cfg_scale=1)
    press(page, "Draw")
    expect(page.get_by_alt_text("A preview")).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Download")).to_be_disabled()
    image_server.wait_idle()


def test_a_photo_is_attached_in_chat_and_kept_if_the_request_fails(page, image_server):
    page.route(CHAT, lambda route: route.fulfill(status=429))
    page.goto(image_server.url)
    page.get_by_role("tab", name="Image").press("ArrowRight")
    with page.expect_file_chooser() as chooser:
        press(page, "Attach a photo")
    chooser.value.set_files(PHOTO)
    page.get_by_label("Message").fill("What is this?")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("busy")
    bodies = bound(page, CHAT, max_tokens=3, temperature=0, ignore_eos=True)
    press(page, "Send")
    expect(figure(page, "Reply tokens")).to_have_text("3")
    photo, text = bodies[0]["messages"][0]["content"]
    assert base64.b64decode(photo["image_url"]["url"].partition(",")[2]) == PHOTO.read_bytes()
    assert text == {"type": "text", "text": "What is this?"}
    expect(page.get_by_role("article").get_by_alt_text("a.png")).to_be_visible()
    expect(page.get_by_role("button", name="Remove a.png")).to_have_count(0)
