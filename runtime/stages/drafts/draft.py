"""A sequence's draft: the guesses that its constraint allows, and the tokens that its grammar forces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omnihal.platforms.errors import Error
from omnihal.runtime.stages.autoregressive.constraint import everything
from omnihal.runtime.stages.autoregressive.grammars import Grammars, mask_ids
from omnihal.runtime.stages.autoregressive.sequence import SequenceState

Mask = NDArray[np.int32]
_MOST_FORCED_WORDS = 64
"""A mask with more words that allow an id leaves the model a choice, and is not worth spelling out."""


class Draft(NamedTuple):
    sequence: SequenceState
    ids: list[int]
    masks: list[Mask]
    """For the next output, and for the one after each id."""

    @property
    def is_plain(self) -> bool:
        """No sample depends on the ones before it, and only its id is wanted. So all can be drawn at once."""
        return not self.sequence.saves_activations and self.sequence.request.repetition_penalty == 1


def make_draft(
    sequence: SequenceState, guess: Sequence[int], most: int, vocabulary: int, grammars: Grammars | None
) -> Draft:
    """It stops short of any id that would end the reply, since no output follows that one."""
    request, constraint = sequence.request, sequence.constraint
    draft = Draft(sequence, [], [])
    while True:
        count = len(draft.ids)
        applies = constraint and constraint.applies_to(len(sequence.outputs) + count)
        draft.masks.append(mask := constraint.mask if constraint and applies else everything(vocabulary))
        if count == most:
            return draft
        id = guess[count] if count < len(guess) else None
        if id is None or id >= vocabulary or not mask.item(id // 32) >> id % 32 & 1:
            id, guess = _forced(mask, grammars) if grammars and request.grammar else None, ()
        if id is None or id in request.stop_ids:
            return draft
        if constraint:
            constraint = constraint if count else constraint.fork()
            try:
                if constraint.advance(id):
                    return draft
            except Error:  # The request fails if it does sample this id.
                return draft
        draft.ids.append(id)


def _forced(mask: Mask, grammars: Grammars) -> int | None:
    """The longest token that every allowed one begins, or begins with. Its text comes whatever is sampled."""
    if np.count_nonzero(mask) > _MOST_FORCED_WORDS:
        return None
    texts = {id: grammars.spell(id) for id in mask_ids(mask).tolist()}
    if len(texts) > 1 and not all(texts.values()):  # A stop or a tag is among the choices.
        return None
    for id in sorted(texts, key=lambda id: -len(texts[id])):
        if all(texts[id].startswith(text) or text.startswith(texts[id]) for text in texts.values()):
            return id
    return None
