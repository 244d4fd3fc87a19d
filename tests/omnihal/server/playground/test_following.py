"""The page follows its server: its models, its absence and its key."""

import pytest

from tests.omnihal.server.playground.pages import (
    CHAT,
    INFO,
    expect,
    posing,
    press,
    say,
    unlock,
)

pytestmark = pytest.mark.browser

SPEAKS = {"task": "custom_voice", "languages": [], "sample_rate": 24_000}


def test_a_restart_brings_the_new_models_and_takes_the_error_down(page, chat_server):
    unlock(page, chat_server)
    expect(page.get_by_role("tab")).to_have_count(0)
    for url in (CHAT, INFO):
        page.route(url, lambda route: route.abort())
    say(page, "Still there?")
    expect(page.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    expect(page.locator("#away")).to_be_visible()

    voices = [(id, "speech", SPEAKS | {"voices": [id * 2]}) for id in "ab"]
    others = [("new", "text"), ("sees", "image", {"defaults": {}}), ("hears", "transcription")]
    posing(page, chat_server, *voices, *others, conversation=True)
    expect(page.get_by_role("tab")).to_have_text(["Talk", "Speech", "Image", "Chat", "Transcribe"])
    expect(page.locator("[role=alert]:not(:empty), #away:visible")).to_have_count(0)
    with page.expect_request(CHAT) as request:
        press(page, "Send")
    assert request.value.post_data_json["model"] == "new"
    page.get_by_role("combobox", name="Model").select_option("sees")
    expect(page.get_by_role("button", name="Attach a photo")).to_be_visible()
    page.get_by_role("tab", name="Speech").click()
    page.get_by_role("combobox", name="Model").select_option("b")
    expect(page.get_by_label("Voice")).to_have_value("bb")

    posing(page, chat_server, ("only", "text"))  # With no request to notice it by.
    expect(page.get_by_label("Message")).to_be_visible()
    expect(page.locator("#facts .model")).to_have_text(["only"])


def test_the_right_key_leaves_no_word_of_the_wrong_one(page, chat_server):
    unlock(page, chat_server)
    for url in (CHAT, INFO):
        page.route(url, lambda route: route.fulfill(status=401, json={"error": {"message": "wrong key"}}))
    say(page, "Hello?")
    expect(page.get_by_role("alert")).to_have_text("The server did not accept that key.")
    page.unroute(INFO)
    press(page, "Continue")
    expect(page.get_by_label("Message")).to_have_value("Hello?")
    expect(page.locator("[role=alert]:not(:empty)")).to_have_count(0)


def test_a_refusal_goes_when_the_form_changes(page, chat_server):
    unlock(page, chat_server)
    say(page, "word " * 600)
    expect(page.get_by_role("alert")).to_contain_text("context")
    page.get_by_label("Message").fill("word")
    expect(page.locator("[role=alert]:not(:empty)")).to_have_count(0)


def test_no_cell_of_the_kernel_table_is_clipped(page, chat_server):
    use = {"op": "packed_attention" * 2, "dtype": "bfloat16", "kernel": "long_name" * 5, "shapes": 1000}
    posing(page, chat_server, ("a", "text"), kernels=[use | {"reason": "why" * 30}])
    page.goto(chat_server.url)
    expect(page.get_by_role("cell")).to_have_count(5)
    fits = "all => all.map(each => each.scrollWidth <= each.clientWidth)"
    assert page.locator("#engine :is(.scroll, td)").evaluate_all(fits) == [True] * 6
