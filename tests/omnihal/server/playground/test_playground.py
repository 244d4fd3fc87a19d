"""The playground in Chromium, against real servers."""

import base64
import json
import re
import wave
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from omnihal.image.encoding import to_image
from tests.image_cases import CASES, TOLERANCE, golden
from tests.omnihal.server.playground.pages import (
    CHAT,
    IMAGES,
    INFO,
    MARKUP,
    NOTE_STARTS,
    PHOTO,
    SPEECH,
    bound,
    expect,
    figure,
    press,
    unlock,
)
from tests.speech_cases import SHORT_CLIP

pytestmark = pytest.mark.browser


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
    assert download.value.suggested_filename == "speech-unfinished.wav"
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
    expect(page.get_by_role("status")).to_have_text("Playing…")
    expect(page.get_by_role("status")).to_have_text("Cut off at the length limit")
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


def test_a_voice_is_saved_used_and_deleted(page, base_server):
    name, voice = f"a/b?#{MARKUP}", page.get_by_label("Voice")
    bodies = bound(page, SPEECH, max_frames=3, ignore_eos=True)
    page.goto(base_server.url)
    page.get_by_label("Reference clip").set_input_files(SHORT_CLIP)
    page.get_by_label("What the clip says").fill("Hello.")
    page.get_by_label("Save it as").fill(name)
    press(page, "Save voice")
    expect(voice).to_have_value(name)
    (saved,) = base_server.http.get("/v1/audio/voices").json()["uploaded_voices"]
    assert (saved["name"], saved["ref_text"], saved["file_size"]) == (
        name,
        "Hello.",
        SHORT_CLIP.stat().st_size,
    )
    press(page, "Speak")
    expect(page.get_by_role("status")).to_have_text("Cut off at the length limit")
    assert bodies[0]["voice"] == name and "ref_audio" not in bodies[0]

    voice.select_option(label="From a clip")
    page.get_by_label("Save it as").fill(name)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("A voice has that name")
    voice.select_option(name)
    press(page, "Delete voice")  # The question is dismissed.
    expect(voice).to_have_value(name)
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete voice")
    expect(page.get_by_label("Reference clip")).to_be_visible()
    assert base_server.http.get("/v1/audio/voices").json()["uploaded_voices"] == []


def test_it_waits_for_the_model_and_then_shows_the_engine(page, custom_voice_server):
    info = custom_voice_server.http.get("/playground/info").json()
    assert {use["kernel"] for use in info["kernels"] if use["op"] == "sample"} in ({"native"}, {"cpu"})
    info |= {"simulated": True, "fallbacks": [MARKUP]}
    info["models"][0]["speech"]["task"] = "voice_design"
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
    draft.fill("Still there?")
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
    expect(page.get_by_alt_text("The picture")).to_be_in_viewport(ratio=1)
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
    with page.expect_download() as finished:
        press(page, "Download")
    page.get_by_label("Seed", exact=True).fill("6")
    bound(page, IMAGES, steps=1000, size="256x256", partial_images=16, cfg_scale=1)
    press(page, "Draw")
    expect(page.get_by_alt_text("A preview")).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(page.get_by_alt_text("The picture")).to_be_visible()
    expect(figure(page, "Seed")).to_have_text("5")
    with page.expect_download() as kept:
        press(page, "Download")
    assert kept.value.path().read_bytes() == finished.value.path().read_bytes()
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
