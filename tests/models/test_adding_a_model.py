"""Runs the model of docs/contributing/adding-a-model.md, in the tree and from an installed package."""

import os
import re
import sys
from pathlib import Path

import pytest

import omnihal
from omnihal.models import families
from tests.text_cases import greedy, save_random

PAGE = (Path(__file__).parents[2] / "docs/contributing/adding-a-model.md").read_text(encoding="utf-8")
MODULE, TEST = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(ENTRY_POINT,) = re.findall(r'```toml\n\[project.entry-points."omnihal.models"\]\n(.*?)```', PAGE, re.DOTALL)


def install(site, entry_point, name="omnihal_seed_oss"):
    """Leaves in `site` what pip would."""
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[omnihal.models]\n" + entry_point.replace('"', ""))
    (site / f"{name}.py").write_text(MODULE)


def test_the_pages_model_passes_the_pages_test(tmp_path, monkeypatch):
    names = {}
    exec(MODULE + TEST, names)
    (line,) = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.setattr(families, "PROCESSORS", families.PROCESSORS | eval(f"{{{line}}}", names))
    names["test_greedy_tokens_match"]({"device": "cpu"}, tmp_path)


def test_a_family_from_another_package_is_served(tmp_path):
    pytest.importorskip("fastapi")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from tests.servers import serve

    oracle = save_random(tmp_path / "model", "seed_oss", eos_token_id=None, vocab_size=256)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    install(tmp_path / "site", ENTRY_POINT)
    flags = ("--max-batch", 1, "--max-context", 64, "--kernels", "reference", "--dtype", "float32")
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    prompt = list(range(10, 50))
    with serve(tmp_path / "model", *flags, environment={"PYTHONPATH": path}) as server:
        assert server.http.get("/v1/models").json()["data"][0]["kind"] == "text"
        reply = server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 8}).json()
    assert reply["choices"][0]["text"] == tokenizer.decode(greedy(oracle, prompt, 8))


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (["absent_module:Processor"], "absent_module:Processor, does not load"),
        (["json:JSONDecoder"], "derives from Writes, Speaks, Draws or Transcribes"),
        (["one:Processor", "other:Processor"], "uninstall all but one"),
    ],
)
def test_a_faulty_package_is_named_and_harms_no_other_family(tmp_path, monkeypatch, targets, cause):
    for number, target in enumerate(targets):
        install(tmp_path / "site", f"novel = {target}\n", f"package{number}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for kind, message in (("novel", cause), ("unknown", r"omnihal runs: llama.*novel")):
        (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
        with pytest.raises(omnihal.InvalidRequest, match=message):
            omnihal.load(tmp_path, device="cpu")
    omnihal.load("tiny-text", device="cpu", random_weights=True, max_context=16).close()
