"""The device work behind logprobs and hidden states: small steps that read the kept rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.runtime.errors import NonFiniteLogits
from omnihal.runtime.graph_registry import GraphRegistry, powers_of_two
from omnihal.runtime.kept_rows import KeptRows, Span
from omnihal.runtime.pipeline import Autoregressive
from omnihal.runtime.readings import MOST_LIKELIEST, MOST_NAMED, Logprobs, Readings
from omnihal.runtime.slot_table import SlotTable
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Step, StepRunner
from omnihal.runtime.step_inputs import Arrays, StepInputs, Tensors, padded

BLOCK = 64
"""Rows of a prompt whose logits exist at one time."""
_LIKELIEST = 1 + MOST_NAMED  # A row of scores has the next id's, the named ids', and from here the likeliest.


class _Position(NamedTuple):
    row: int
    span: Span


class ReadingSteps:
    """Results lie at the row of their position. The last row is spare, for padding."""

    def __init__(
        self, model: Autoregressive, graphs: GraphRegistry, slots: SlotTable, kept: KeptRows
    ) -> None:
        self._model, self._graphs, self._slots, self._kept = model, graphs, slots, kept
        self._spare, device = len(kept.hidden), kept.hidden.device
        self._likeliest = min(MOST_LIKELIEST, model.shape.vocabulary)

        def results(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(self._spare + 1, width, dtype=dtype, device=device)

        self._results = {
            "scores": results(_LIKELIEST + self._likeliest, torch.float32),
            "likeliest": results(self._likeliest, torch.int64),
            "faults": results(1, torch.int64),
            "states": results(model.shape.hidden, torch.float32),
        }
        self._batches = powers_of_two(1, len(kept.logits))
        block = min(BLOCK, self._spare)
        self._blocks = powers_of_two(block if graphs.enabled else 1, block)  # Eager steps have no padding.
        largest = [self._draw_inputs(self._batches[-1], ()), self._prompt_inputs(block, ())]
        self.runner = StepRunner(graphs, StepInputs(largest, device))

    def launch(self, lease: Lease, spans: Sequence[Span]) -> dict[str, Tensor]:
        """Comes after the draws. Gives the results to download, for `read`."""
        draws, prompts, states = [], [], []
        for span in spans:
            wanted = span.generation.request.wanted
            if wanted.logprobs is not None and span.logits_row is not None:
                draws.append(_Position(span.rows[-1], span))
            if wanted.prompt_logprobs is not None:
                prompts += [_Position(row, span) for row in span.prompt_rows]
            if wanted.hidden_states:
                states += [_Position(row, span) for row in span.rows]
        self._run(lease, self._draw_step, self._batches, draws)
        self._run(lease, self._prompt_step, self._blocks, prompts)
        self._run(lease, self._state_step, self._blocks, states)
        used = {
            "scores": draws or prompts,
            "likeliest": draws or prompts,
            "faults": prompts,
            "states": states,
        }
        end = max((span.rows.stop for span in spans), default=0)
        return {name: tensor[:end] for name, tensor in self._results.items() if used[name]}

    def all_steps(self) -> Iterator[Step[_Position]]:
        yield from map(self._prompt_step, reversed(self._blocks))
        yield from map(self._draw_step, reversed(self._batches))
        yield from map(self._state_step, reversed(self._blocks))

    def read_prompt(self, span: Span, results: Mapping[str, NDArray[Any]]) -> Readings:
        """`results` are the span's own rows."""
        wanted, count = span.generation.request.wanted, len(span.prompt_rows)
        if wanted.prompt_logprobs is not None and count and (faults := int(results["faults"][:count].sum())):
            raise NonFiniteLogits(faults)
        ids = [self._next_id(_Position(row, span)) for row in span.prompt_rows]
        return _readings(span, results, 0, ids, wanted.prompt_logprobs)

    def read_draw(self, span: Span, results: Mapping[str, NDArray[Any]], id: int) -> Readings:
        return _readings(span, results, len(span.rows) - 1, [id], span.generation.request.wanted.logprobs)

    def _run(
        self, lease: Lease, step: Callable[[int], Step[_Position]], sizes: list[int], items: list[_Position]
    ) -> None:
        for start in range(0, len(items), sizes[-1]):
            block = items[start : start + sizes[-1]]
            self.runner.run(lease, step(self._graphs.bucket(len(block), sizes)), block)

    def _draw_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            drawn = self._slots.results[:, :1].index_select(0, inputs["slots"])
            logits = self._kept.logits.index_select(0, inputs["logits_of"]).float()
            self._score(logits, torch.cat([drawn, inputs["named"]], 1), inputs["to"])

        return Step(f"the logprobs of {size} draws", partial(self._draw_inputs, size), work)

    def _prompt_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            logits = self._model.logits(self._kept.hidden.index_select(0, inputs["from"])).float()
            faults = (~(logits.abs() < torch.inf)).sum(-1, keepdim=True)
            self._results["faults"].index_copy_(0, inputs["to"], faults)
            self._score(logits, torch.cat([inputs["next"][:, None], inputs["named"]], 1), inputs["to"])

        return Step(f"the logprobs of {size} prompt rows", partial(self._prompt_inputs, size), work)

    def _state_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            states = self._model.normalise(self._kept.hidden.index_select(0, inputs["from"]))
            self._results["states"].index_copy_(0, inputs["to"], states.float())

        return Step(f"the hidden states of {size} rows", partial(self._row_inputs, size), work)

    def _score(self, logits: Tensor, ids: Tensor, to: Tensor) -> None:
        logprobs = logits.log_softmax(-1)
        best, likeliest = logprobs.topk(self._likeliest)
        self._results["scores"].index_copy_(0, to, torch.cat([logprobs.gather(1, ids), best], 1))
        self._results["likeliest"].index_copy_(0, to, likeliest)

    def _row_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        rows = [position.row for position in positions]
        return {"from": padded(rows, size), "to": padded(rows, size, self._spare)}

    def _score_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        named = np.zeros((size, MOST_NAMED), np.int64)
        for index, (_, span) in enumerate(positions):
            ids = span.generation.request.wanted.named
            named[index, : len(ids)] = ids
        return self._row_inputs(size, positions) | {"named": named}

    def _draw_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        return self._score_inputs(size, positions) | {
            "slots": padded([span.generation.slot for _, span in positions], size),
            "logits_of": padded([span.logits_row for _, span in positions], size),
        }

    def _prompt_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        ids = [max(self._next_id(position), 0) for position in positions]
        return self._score_inputs(size, positions) | {"next": padded(ids, size)}

    def _next_id(self, position: _Position) -> int:
        """What the prompt's next row has in the place of an output's first id. Negative if it has none."""
        row, span = position
        index = span.start + row - span.rows.start + 1
        return int(span.generation.request.prompt.inputs[index, self._model.shape.cue_width])


def _readings(
    span: Span, results: Mapping[str, NDArray[Any]], start: int, ids: list[int], top: int | None
) -> Readings:
    """Of the positions from `start` on, which `ids` follow."""
    wanted = span.generation.request.wanted

    def logprobs(row: int, id: int) -> Logprobs:
        scores = results["scores"][row].tolist()
        likeliest = dict(zip(results["likeliest"][row, :top].tolist(), scores[_LIKELIEST:], strict=False))
        named = dict(zip(wanted.named, scores[1:], strict=False))
        return Logprobs(id, scores[0] if id >= 0 else float("nan"), likeliest, named)

    return Readings(
        None if top is None else [logprobs(row, id) for row, id in enumerate(ids, start)],
        results["states"][start : start + len(ids)] if wanted.hidden_states else None,
    )
