import json
import shutil

import pytest

from omnihal.models.text import SIZES
from tests.speech_cases import CUSTOM_VOICE


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    """For random weights. It has a real tokenizer, two stop ids, and more ids than the tokenizer has."""
    folder = tmp_path_factory.mktemp("text")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(CUSTOM_VOICE / name, folder)
    added = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))["added_tokens_decoder"]
    stops = [int(id) for id, token in added.items() if token["content"] in ("<|im_end|>", "<|endoftext|>")]
    config = SIZES["tiny-text"]["config.json"] | {"vocab_size": 640, "eos_token_id": stops}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
