"""How the Chat tab shows replies, and what it keeps."""

import base64
import shutil

import pytest

from tests.omnihal.server.playground.pages import (
    CHAT,
    MARKUP,
    PHOTO,
    expect,
    press,
    reply_with,
    say,
    unlock,
)

pytestmark = pytest.mark.browser


def test_a_reply_that_is_empty_or_cut_off_says_so_for_good(page, chat_server):
    unlock(page, chat_server)
    for content, reason, status in [
        ("", "stop", "The reply was empty"),
        ("It was", "length", "Cut off at the length limit"),
        ("Yes.", "stop", "Done"),
    ]:
        reply_with(page, content, reason)
        say(page, "Well?")
        expect(page.get_by_role("status")).to_have_text(status)
    expect(page.locator("#turns > *")).to_have_text(
        ["Well?", "The reply was empty", "Well?", "It was", "Cut off at the length limit", "Well?", "Yes."]
    )


def test_code_is_set_apart_and_stays_text(page, chat_server):
    content = f"Run `ls`:\n```html\n{MARKUP * 3}\n```\nOr:\n````\n```\n  still open"
    reply_with(page, content)
    unlock(page, chat_server)
    say(page, "How?")
    expect(page.get_by_role("status")).to_have_text("Done")
    assert page.locator("#turns code").all_text_contents() == ["ls", MARKUP * 3, "```\n  still open"]
    assert page.locator("#turns :is(img, b)").count() == 0 and "html" not in page.inner_text("#turns")
    with page.expect_request(CHAT) as request:
        say(page, "Thanks.")
    assert request.value.post_data_json["messages"][1]["content"] == content


def test_a_moved_photo_is_still_sent_and_a_new_chat_keeps_nothing(page, image_server, tmp_path):
    reply_with(page, "A photo.")
    page.goto(image_server.url)
    page.get_by_role("tab", name="Chat").click()
    page.locator("#attached input").set_input_files(shutil.copy(PHOTO, tmp_path))
    say(page, "What is this?")
    expect(page.get_by_role("status")).to_have_text("Done")
    (tmp_path / PHOTO.name).unlink()
    page.locator("#attached input").set_input_files(PHOTO)
    page.route(CHAT, lambda route: None)  # Never answered.
    with page.expect_request(CHAT) as request:
        say(page, "And this?")
    url = request.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"]
    assert base64.b64decode(url.partition(",")[2]) == PHOTO.read_bytes()

    press(page, "New chat")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator("#chat :is(img, article)")).to_have_count(0)
