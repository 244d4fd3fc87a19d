"""The tags that set a thought, a call or a tool's result apart. Most tokenizers have a token for each."""

from collections.abc import Mapping

from omnihal.models.tokenizer import Tokenizer

THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
CALL, END_OF_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TAGS = (THOUGHT, END_OF_THOUGHT, CALL, END_OF_CALL, "<tool_response>", "</tool_response>")
AFTER_THOUGHT = "\n\n"

TagIds = Mapping[str, int]
"""A tag that has a token counts only as that token, so a model can quote it. Any other counts as text."""


def tag_ids(tokenizer: Tokenizer) -> TagIds:
    encoded = {tag: tokenizer.encode_markup(tag) for tag in (*TAGS, PYTHON_TAG)}
    return {tag: ids[0] for tag, ids in encoded.items() if len(ids) == 1}
