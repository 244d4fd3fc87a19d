import functools

import pytest

from omnihal.models.families import open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests import chat_cases
from tests.chat_cases import SPECIAL, TAGS, save_chat_files

KINDS = {
    "qwen2": (chat_cases.QWEN2, TAGS[2:4], SPECIAL),
    "qwen3": (chat_cases.QWEN3, TAGS, SPECIAL),
    "special tags": (chat_cases.QWEN3, (), SPECIAL + TAGS),
    "spelt tags": (chat_cases.QWEN3, (), SPECIAL),
    "always thinks": (chat_cases.ALWAYS_THINKS, TAGS, SPECIAL),
    "llama": (chat_cases.LLAMA, (), SPECIAL),
    "no tools": (chat_cases.NO_TOOLS, (), SPECIAL),
    "thinks, no tools": ("{# <think> #}" + chat_cases.NO_TOOLS, (), SPECIAL),
}


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    @functools.cache
    def saved(kind):
        folder = tmp_path_factory.mktemp("chat")
        save_chat_files(folder, *KINDS[kind])
        return folder

    return saved


@pytest.fixture(scope="session")
def chat_processor(chat_folder):
    return functools.cache(lambda kind: open_processor(Checkpoint.find(chat_folder(kind)), False))
