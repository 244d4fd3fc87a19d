"""Which token may follow which. The rules' state travels in each output, so no step waits for the host.

A prompt ends with the start token, where the model tells whether it hears speech, and in which language.
The tags that follow it are outputs, which the rules dictate.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from omnihal.models.whisper.vocabulary import Vocabulary
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.tokens import Ints

TOKEN, CHANCE, NO_SPEECH, STATE, LAST_TIME, TAGS = range(6)
"""An output's columns. The tags that have yet to come fill the rest, and then zeros."""
ROW_WIDTH = TAGS + 3
CERTAIN = 2.0**40
"""What the probabilities in `CHANCE` and `NO_SPEECH` are multiplied by."""
DETECT = -1
"""The tag that stands for the likeliest language."""


class _State(IntEnum):
    """Where the text is. With timestamps, each segment is a time, its text, and a time."""

    PLAIN_START = 0
    PLAIN = 1
    START = 2
    OPENED = 3
    INSIDE = 4
    CLOSED = 5


_AFTER = {
    _State.PLAIN_START: (_State.PLAIN, _State.PLAIN),
    _State.PLAIN: (_State.PLAIN, _State.PLAIN),
    _State.START: (_State.INSIDE, _State.OPENED),
    _State.OPENED: (_State.INSIDE, _State.OPENED),
    _State.INSIDE: (_State.INSIDE, _State.CLOSED),
    _State.CLOSED: (_State.INSIDE, _State.OPENED),
}
"""The next state, after text and after a timestamp."""


def prompt_rows(ids: Sequence[int], tags: Sequence[int], timestamps: bool) -> Ints:
    rows = np.zeros((len(ids), ROW_WIDTH), np.int64)
    rows[:, TOKEN] = ids
    rows[-1, STATE] = _State.START if timestamps else _State.PLAIN_START
    rows[-1, TAGS : TAGS + len(tags)] = tags
    return rows


class Rules:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._vocabulary, times = vocabulary, vocabulary.first_time
        banned = np.zeros((len(_State), vocabulary.size), np.bool_)
        banned[:, list(vocabulary.suppressed)] = True
        banned[_State.PLAIN_START, list(vocabulary.suppressed_first)] = True
        banned[_State.START :, vocabulary.no_timestamps] = True
        banned[_State.START, :times] = banned[_State.START, vocabulary.latest_opening + 1 :] = True
        banned[_State.OPENED, times:] = banned[_State.CLOSED, : vocabulary.stop] = True
        self._banned = torch.from_numpy(banned).to(device)
        self._after = torch.from_numpy(np.array([_AFTER[s] for s in _State], np.int64).ravel()).to(device)
        self._times = torch.arange(times, vocabulary.size, device=device)

    def choose(self, logits: Tensor, sampler: Sampler) -> Tensor:
        vocabulary, last, scores = self._vocabulary, sampler.last_inputs(), logits.float()
        state, last_time, tag = (last[:, column, None] for column in (STATE, LAST_TIME, TAGS))
        times, languages, timed = vocabulary.first_time, vocabulary.languages, state >= int(_State.START)

        banned = self._banned.index_select(0, last[:, STATE])
        # Time runs forward, and only the next segment's start may repeat a timestamp.
        banned[:, times:] |= self._times < last_time + (state != int(_State.CLOSED)).long()
        chances = scores.masked_fill(banned, -torch.inf).softmax(-1)
        # A timestamp comes when all of them together are likelier than any one other token.
        due = chances[:, times:].sum(-1, keepdim=True) > chances[:, :times].amax(-1, keepdim=True)
        banned[:, :times] |= due & timed
        sampled = sampler.sample(logits, allowed=~banned)[:, None]

        language = scores[:, languages.start : languages.stop].argmax(-1, keepdim=True) + languages.start
        in_text, is_time = tag == 0, sampled >= times
        after = self._after.index_select(0, (2 * state + is_time.long()).view(-1))[:, None]
        no_speech = scores.softmax(-1)[:, vocabulary.no_speech, None]
        columns = [
            torch.where(in_text, sampled, torch.where(tag == DETECT, language, tag)),
            (torch.cat([chances.gather(1, sampled), no_speech], 1) * CERTAIN).long(),
            torch.where(in_text, after, state),
            torch.where(in_text & is_time & timed, sampled, last_time),
            last[:, TAGS + 1 :],
            tag * 0,
        ]
        return torch.cat(columns, 1)
