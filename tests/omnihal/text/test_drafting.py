"""The `draft` setting as users meet it, on real weights where the answer depends on them."""

import json
import shutil

import pytest

import omnihal
from tests.text_cases import smollm_folder

STORY = "The old baker opened his shop at dawn, lit the oven, and waited for the first customer of the day."
COPY = f"Repeat this sentence exactly: {STORY}"
CITY = {
    "type": "object",
    "properties": {
        "name_of_the_city": {"type": "string", "maxLength": 12},
        "is_a_capital_city": {"type": "boolean"},
    },
    "required": ["name_of_the_city", "is_a_capital_city"],
    "additionalProperties": False,
}
CALLS = {
    "copy": (COPY, {"temperature": 0, "max_tokens": 30}),
    "stop": (COPY, {"temperature": 0, "max_tokens": 30, "stop": "the oven"}),
    "sampled": ("Why is the sea salty?", {"temperature": 0.8, "seed": 3, "max_tokens": 16}),
    "schema": ("Describe Paris.", {"temperature": 0, "json_schema": CITY}),
}
SIZES = {"device": "cpu", "dtype": "float32", "max_batch": 2, "max_context": 256}


def replies(model):
    """By call: the reply, and how many drafts it accepted."""
    found = {}
    for name, (prompt, options) in CALLS.items():
        before = model.stats().accepted_tokens
        found[name] = model.generate(prompt, **options), model.stats().accepted_tokens - before
    return found


def compare(folder, draft):
    pytest.importorskip("llguidance")
    with omnihal.load(folder, **SIZES) as model:
        plain = replies(model)
    with omnihal.load(folder, **SIZES, draft=draft) as model:
        drafted = replies(model)
        chunks = list(model.stream_text(COPY, **CALLS["stop"][1]))
    assert {name: reply for name, (reply, _) in drafted.items()} == {
        name: reply for name, (reply, _) in plain.items()
    }
    assert [id for chunk in chunks for id in chunk.token_ids] == plain["stop"][0].token_ids
    assert plain["stop"][0].text.endswith("lit ")
    return {name: accepted for name, (_, accepted) in drafted.items()}


@pytest.mark.slow
def test_lookup_drafts_a_copy_and_a_grammar_drafts_its_own_keys():
    accepted = compare(smollm_folder(), "ngram")
    assert accepted["copy"] >= 12
    assert accepted["schema"] >= 8


@pytest.mark.large_download
def test_the_135m_drafts_for_the_360m():
    accepted = compare("HuggingFaceTB/SmolLM2-360M-Instruct", smollm_folder())
    assert min(accepted.values()) > 0


@pytest.mark.slow
def test_a_draft_model_with_another_tokenizer_is_refused_before_its_weights_are_read(tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(smollm_folder() / name, tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    ids = tokenizer["model"]["vocab"]
    ids["cat"], ids["dog"] = ids["dog"], ids["cat"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(omnihal.InvalidRequest, match=r"another tokenizer: its id \d+ is '(cat|dog)'"):
        omnihal.load(smollm_folder(), device="cpu", draft=tmp_path)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("tiny-text", {"draft": "SmolLM2-135M"}, "it has 49152 ids, and the model 512"),
        ("tiny-text", {"draft": "tiny-speech"}, "must be a text model"),
        ("tiny-text", {"draft": "./ngrams"}, "draft must be 'ngram' or a model"),
        ("tiny-text", {"draft_tokens": 3}, "draft_tokens needs a draft"),
        ("tiny-text", {"draft": "ngram", "draft_tokens": 32}, "draft_tokens must be"),
        ("tiny-speech", {"draft": "ngram"}, "draft is for text models"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(model, settings, message):
    with pytest.raises(omnihal.Error, match=message):
        omnihal.load(model, device="cpu", random_weights=True, **settings)
