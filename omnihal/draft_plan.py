"""Checks the `draft` setting against the model that it is for, before any weights are read."""

from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.protocols import Draws, Processor, Writes
from omnihal.platforms.errors import Error
from omnihal.runtime.engine.loaded_model import DraftSource
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG
from omnihal.runtime.settings import NGRAM, Settings

_MOST_PADDING = 1.05


def find_draft(processor: Processor, settings: Settings) -> DraftSource | None:
    """None where the drafts need no model."""
    if settings.draft is None:
        return None
    if not isinstance(processor, Writes) or isinstance(processor, Draws):
        raise InvalidRequest("draft is for text models, and not speech or image ones; leave it out")
    if settings.draft == NGRAM:
        return None
    try:
        checkpoint = find_checkpoint(settings.draft, settings.random_weights)
        drafter = open_processor(checkpoint, settings.random_weights)
    except Error as error:
        raise type(error)(f"draft must be {NGRAM!r} or a model: {error}") from error
    if not isinstance(drafter, Writes) or isinstance(drafter, Draws) or checkpoint.has(ADAPTER_CONFIG):
        raise InvalidRequest(f"the draft model {checkpoint.name} must be a text model with no adapter")
    if difference := _difference(processor, drafter):
        raise InvalidRequest(
            f"the draft model {checkpoint.name} has another tokenizer: {difference}; "
            f"choose a smaller model of the same family, or {NGRAM!r}"
        )
    return DraftSource(drafter.model_config, checkpoint)


def _difference(model: Writes, drafter: Writes) -> str | None:
    """Sizes of one family pad their vocabularies differently, and may each add a few tokens at the end."""
    shorter, longer = sorted((model.vocabulary, drafter.vocabulary))
    for id in range(shorter):
        ours, theirs = model.token_bytes(id), drafter.token_bytes(id)
        if ours and theirs and ours != theirs:
            names = (repr(text.decode(errors="replace")) for text in (theirs, ours))
            return "its id {} is {}, and the model's is {}".format(id, *names)
    if longer > shorter * _MOST_PADDING:
        return f"it has {drafter.vocabulary} ids, and the model {model.vocabulary}"
    return None
