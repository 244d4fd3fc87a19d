import json
import shutil

import pytest

from omnihal.models.text.sizes import SIZES


@pytest.fixture(scope="session")
def microphone(tmp_path_factory):
    """The wav that the browser hears, once, whenever a page opens its microphone."""
    return tmp_path_factory.mktemp("microphone") / "heard.wav"


@pytest.fixture(scope="module")
def browser(microphone):
    from tests.omnihal.server.playground.pages import expect, playwright

    paths = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(paths, None)):
        pytest.skip("there is no chromium on PATH")
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"]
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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "config.json").write_text(json.dumps(SIZES["tiny-text"]["config.json"]))
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    return folder


@pytest.fixture(scope="session")
def chat_server(chat_model):
    from tests.omnihal.server.playground.pages import MARKUP
    from tests.servers import SMALL, serve

    with serve(chat_model, "--random-weights", *SMALL, "--served-model-name", MARKUP, key="secret") as server:
        yield server
