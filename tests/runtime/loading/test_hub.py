"""Downloads, by the hub's real client, from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

import omnihal
from omnihal.models.text import SIZES
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings
from tests.speech_cases import CUSTOM_VOICE

NAME, OLD, NEW = "owner/name", "a" * 40, "b" * 40
CONFIG = json.dumps(SIZES["tiny-text"]["config.json"]).encode()
Q = "base_model.model.model.layers.0.self_attn.q_proj"
LORA = save({f"{Q}.lora_A.weight": torch.ones(1, 64), f"{Q}.lora_B.weight": torch.ones(64, 1)})
ADAPTER = {
    "adapter_model.safetensors": LORA,
    "adapter_config.json": b'{"r": 1, "lora_alpha": 1, "base_model_name_or_path": "owner/base"}',
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).split("/")
        if hub.down:
            return self.reply(403)
        if parts[1] == "api":
            files = hub.commits.get(hub.listed or hub.refs.get(parts[-1], parts[-1]))
            entries = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files or ()]
            return self.reply(404 if files is None else 200, json.dumps(entries).encode())
        commit, file = hub.served or hub.refs.get(parts[4], parts[4]), "/".join(parts[5:])
        if file in hub.refusals:
            return self.reply(*hub.refusals[file])
        if commit not in hub.commits:
            return self.reply(404, code="RevisionNotFound")
        if (body := hub.commits[commit].get(file)) is None:
            return self.reply(*hub.absent, commit=commit)
        if self.command == "GET":
            hub.downloaded.add(file)
        return self.reply(200, body, commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        etag = hashlib.sha1(body).hexdigest()
        headers = {"Content-Length": len(body), "ETag": etag, "X-Error-Code": code, "X-Repo-Commit": commit}
        for name, value in headers.items():
            if value != "":
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def model(mark):
    generation = json.dumps({"mark": mark}).encode()
    return {"config.json": CONFIG, "generation_config.json": generation, "model.safetensors": mark.encode()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.refs = {OLD: model("old"), NEW: model("new")}, {"main": OLD, "v2": NEW}
        hub.downloaded, hub.refusals, hub.absent = set(), {}, (404, b"", "EntryNotFound")
        hub.down, hub.listed, hub.served = False, None, None
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def plan(model=NAME, **settings):
    return Plan.make(model, Settings.parse(device="cpu", **settings))


def marks(plan):
    """The commits that its configs and its weights came from."""
    checkpoint = plan.download().checkpoint
    return checkpoint.json("generation_config.json")["mark"], checkpoint.text("model.safetensors")


def test_no_mistake_waits_for_the_weights_to_download(hub):
    for settings in ({"device": "tpu"}, {"max_context": 10**6}):
        with pytest.raises(omnihal.Error):
            omnihal.load(NAME, **settings)
    assert hub.downloaded == {"config.json", "generation_config.json"}


def test_a_push_between_the_configs_and_the_weights_changes_nothing(hub):
    first = plan()
    hub.refs["main"] = NEW
    assert marks(first) == ("old", "old")
    assert marks(plan()) == ("new", "new")


@pytest.mark.parametrize("absent", [(404, b"", "EntryNotFound"), (404,), (403,)], ids=["hub", "404", "403"])
def test_a_mirror_whose_listing_runs_ahead_gives_the_commit_that_it_holds(hub, absent):
    hub.listed, hub.absent = NEW, absent
    del hub.commits[NEW]["generation_config.json"]
    hub.commits[NEW]["model-1.safetensors"] = hub.commits[NEW].pop("model.safetensors")
    assert marks(plan()) == ("old", "old")


def test_a_mirror_that_answers_with_another_commit_is_refused(hub):
    first, hub.served = plan(), NEW
    with pytest.raises(omnihal.CheckpointError, match=f"came from commit {NEW}"):
        first.download()


@pytest.mark.parametrize("revision", ["v2", NEW])
def test_revision_chooses_the_commit(hub, revision):
    assert marks(plan(revision=revision)) == ("new", "new")


def test_a_revision_that_cannot_apply_is_refused(hub):
    for name, settings, cause in [
        (NAME, {"revision": "v3"}, "no branch, tag or commit 'v3'"),
        (NAME, {"revision": ""}, "revision is empty"),
        (CUSTOM_VOICE, {"revision": "v2"}, "is a folder; leave it out"),
        ("tiny-text", {"revision": "v2", "random_weights": True}, "leave revision out"),
    ]:
        with pytest.raises(omnihal.InvalidRequest, match=cause):
            plan(name, **settings)


def test_only_the_files_that_are_used_are_downloaded_and_their_links_load(hub):
    files = {f.relative_to(CUSTOM_VOICE).as_posix(): f.read_bytes() for f in CUSTOM_VOICE.rglob("*.*")}
    config = json.loads(files["config.json"]) | {"auto_map": {"AutoModel": "remote.Model"}}
    unused = "remote.py pytorch_model.bin ema.safetensors checkpoint-500/config.json trainer_state.json"
    unused = dict.fromkeys([*unused.split(), "checkpoint-500/model.safetensors"], b"raise SystemExit")
    hub.commits[OLD] = files | unused | {"config.json": json.dumps(config).encode()}
    omnihal.load(NAME, device="cpu").close()
    assert "speech_tokenizer/model.safetensors" in hub.downloaded and not hub.downloaded & unused.keys()


def test_only_the_shards_of_the_index_are_downloaded(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    shards = {f"{number}.safetensors": bytes([number]) for number in (1, 2, 3)}
    hub.commits[OLD] = {"config.json": CONFIG, "model.safetensors.index.json": index, **shards}
    plan().download()
    assert hub.downloaded == hub.commits[OLD].keys() - {"3.safetensors"}


def test_an_optional_file_that_fails_to_download_is_not_taken_for_absent(hub):
    hub.refusals["generation_config.json"] = (403,)
    with pytest.raises(omnihal.CheckpointError, match="does not download"):
        plan()


def test_the_cache_serves_while_the_hub_is_down_if_it_has_the_weights(hub):
    hub.absent = (403,)  # So the cache does not record which files are absent.
    plan()
    hub.down = True
    with pytest.raises(omnihal.CheckpointError, match="does not download"):
        plan().download()
    hub.down = False
    plan().download()
    hub.down = True
    assert marks(plan()) == ("old", "old")


@pytest.mark.parametrize(("code", "cause"), [("GatedRepo", "is gated"), ("RepoNotFound", "private")])
def test_a_repository_that_needs_a_token_says_so(hub, code, cause):
    hub.refusals["config.json"] = (401, b"", code)
    with pytest.raises(omnihal.CheckpointError, match=cause) as caught:
        plan()
    assert "HF_TOKEN" in str(caught.value)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"q4.gguf": b"GGUF"}, "holds GGUF files"),
        ({"q4.gguf": b"GGUF", "config.json": b'{"model_type": "llama"}'}, "holds GGUF files"),
        ({"q4.gguf": b"GGUF", "config.json": CONFIG}, "holds GGUF files"),
        (ADAPTER, "is an adapter, not a whole model; load owner/base, and set lora to"),
        (ADAPTER | {"config.json": CONFIG}, "is an adapter, not a whole model"),
        ({"README.md": b"a"}, "has no config.json"),
    ],
)
def test_what_is_not_a_whole_model_is_named_on_the_hub_and_on_disk(hub, tmp_path, files, cause):
    hub.commits[OLD] = files
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name in (NAME, tmp_path):
        with pytest.raises(omnihal.CheckpointError, match=cause):
            omnihal.load(name, device="cpu")
    assert "q4.gguf" not in hub.downloaded


def test_a_gguf_file_is_named():
    with pytest.raises(omnihal.CheckpointError, match=r"is a GGUF file.*load the safetensors"):
        plan("owner/name/q4.gguf")


def test_a_repository_that_may_have_its_adapter_merged_in_needs_lora_to_say_otherwise(hub):
    hub.commits[OLD] |= ADAPTER
    with pytest.raises(omnihal.CheckpointError, match="load owner/base, and set lora to owner/name"):
        plan()
    assert plan(lora=NAME).settings.lora.endswith("adapter_model.safetensors")


def test_only_the_adapter_that_is_named_is_downloaded_with_its_own_files(hub):
    wanted = {"sub/b[1].safetensors": LORA, "sub/chat_template.jinja": b"b"}
    wanted["sub/adapter_config.json"] = ADAPTER["adapter_config.json"]
    hub.commits[OLD] = {"a.safetensors": b"a", "README.md": b"a", **wanted}
    with pytest.raises(omnihal.CheckpointError, match=r"several adapters .* as in owner/name/a\.safetensors"):
        plan("tiny-text", random_weights=True, lora=NAME)
    named = plan("tiny-text", random_weights=True, lora=f"{NAME}/sub/b[1].safetensors")
    assert hub.downloaded == wanted.keys() and named.checkpoint.text("chat_template.jinja") == "b"
    hub.down = True
    assert plan("tiny-text", random_weights=True, lora=NAME).settings.lora == named.settings.lora
