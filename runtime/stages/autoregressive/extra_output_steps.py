"""The device work behind the extra outputs: small steps that read the saved activations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnihal.runtime.errors import InvalidRequest, NonFiniteLogits
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import StagingBuffers, StepOutput
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors, padded
from omnihal.runtime.extra_outputs import (
    KEPT_AT_FIRST,
    KEPT_PER_TOKEN,
    MOST_LIKELIEST,
    MOST_NAMED,
    ExtraOutputs,
    Logprobs,
)
from omnihal.runtime.kv.slot_table import SlotTable
from omnihal.runtime.layers.pipeline import Autoregressive
from omnihal.runtime.stages.autoregressive.grammars import mask_ids
from omnihal.runtime.stages.autoregressive.saved_activations import SavedActivations, Span

BLOCK = 64
"""Tokens of a prompt whose logits exist at one time."""
_LIKELIEST = 1 + MOST_NAMED  # A row of scores has the next id's, the named ids', and from here the likeliest.


class _Position(NamedTuple):
    row: int
    span: Span


class ExtraOutputSteps:
    """Results lie at the row of their position. The last row is spare, for padding."""

    def __init__(
        self, model: Autoregressive, graphs: GraphRegistry, slots: SlotTable, saved: SavedActivations
    ) -> None:
        self._model, self._graphs, self._slots, self._saved = model, graphs, slots, saved
        self._spare, device = len(saved.hidden), saved.hidden.device
        self._likeliest = min(MOST_LIKELIEST, model.shape.vocabulary)

        def results(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(self._spare + 1, width, dtype=dtype, device=device)

        self._results = {
            "scores": results(_LIKELIEST + self._likeliest, torch.float32),
            "likeliest": results(self._likeliest, torch.int64),
            "faults": results(1, torch.int64),
            "states": results(model.shape.hidden, torch.float32),
        }
        self._batches = bucket_sizes(1, len(slots.results) - 1)
        block = min(BLOCK, self._spare)
        self._blocks = bucket_sizes(block if graphs.enabled else 1, block)  # Eager steps have no padding.
        largest = [self._output_inputs(self._batches[-1], ()), self._prompt_inputs(block, ())]
        self._runner = StepRunner(graphs, StepInputs(largest, device))

    def launch(self, staging: StagingBuffers, spans: Sequence[Span]) -> None:
        """Comes after the spans' sampling."""
        outputs, prompts, states = [], [], []
        for span in spans:
            options = span.sequence.request.output_options
            if options.logprobs is not None and span.logits_row is not None:
                outputs.append(_Position(span.rows[-1], span))
            if options.prompt_logprobs is not None:
                prompts += [_Position(row, span) for row in span.prompt_rows]
            if options.hidden_states:
                states += [_Position(row, span) for row in span.rows]
        self._run(staging, self._output_step, self._batches, outputs)
        self._run(staging, self._prompt_step, self._blocks, prompts)
        self._run(staging, self._state_step, self._blocks, states)

    def results(self, spans: Sequence[Span]) -> dict[str, StepOutput]:
        """What to download after `launch`, for `read_prompt` and `read_output`."""
        asked = [span.sequence.request.output_options for span in spans]
        prompts = any(
            s.prompt_rows and s.sequence.request.output_options.prompt_logprobs is not None for s in spans
        )
        scores = prompts or any(options.logprobs is not None for options in asked)
        states = any(options.hidden_states for options in asked)
        used = {"scores": scores, "likeliest": scores, "faults": prompts, "states": states}
        tensors = {name: tensor for name, tensor in self._results.items() if used[name]}
        if self._saved.routes is not None and any(options.routed_experts for options in asked):
            tensors["routes"] = self._saved.routes
        end = max(span.rows.stop for span in spans)
        results = {name: StepOutput(tensor[:end], "token") for name, tensor in tensors.items()}
        if any(options.kept_tokens for options in asked):
            results["kept"] = StepOutput(self._saved.kept[: max(s.samples.stop for s in spans)], "sample")
        return results

    def warm_ups(self) -> Iterator[WarmUp]:
        yield from self._runner.warm_ups(map(self._prompt_step, reversed(self._blocks)))
        yield from self._runner.warm_ups(map(self._output_step, reversed(self._batches)))
        yield from self._runner.warm_ups(map(self._state_step, reversed(self._blocks)))

    def read_prompt(self, span: Span, results: Mapping[str, NDArray[Any]]) -> ExtraOutputs:
        """`results` are the span's own rows."""
        options, count = span.sequence.request.output_options, len(span.prompt_rows)
        if options.prompt_logprobs is not None and count and (faults := int(results["faults"][:count].sum())):
            raise NonFiniteLogits(faults)
        ids = [self._next_id(_Position(row, span)) for row in span.prompt_rows]
        return _extras(span, results, 0, ids, options.prompt_logprobs)

    def read_output(self, span: Span, results: Mapping[str, NDArray[Any]], id: int) -> ExtraOutputs:
        sequence, options = span.sequence, span.sequence.request.output_options
        extras = _extras(span, results, len(span.rows) - 1, [id], options.logprobs)
        if not options.kept_tokens:
            return extras
        kept = (
            mask_ids(results["kept"][0])
            if sequence.request.sampling[0].temperature
            else np.array([id], np.int32)
        )
        sequence.kept_count += len(kept)
        if sequence.kept_count > (most := KEPT_AT_FIRST + KEPT_PER_TOKEN * len(sequence.outputs)):
            raise InvalidRequest(
                f"kept_tokens would hold over {most} ids; set top_k to {KEPT_PER_TOKEN} or less"
            )
        return replace(extras, kept_tokens=[kept])

    def _run(
        self,
        staging: StagingBuffers,
        step: Callable[[int], Step[_Position]],
        sizes: list[int],
        items: list[_Position],
    ) -> None:
        for start in range(0, len(items), sizes[-1]):
            block = items[start : start + sizes[-1]]
            self._runner.run(staging, step(self._graphs.bucket(len(block), sizes)), block)

    def _output_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            sampled = self._slots.results[:, :1].index_select(0, inputs["slots"])
            logits = self._saved.logits.index_select(0, inputs["logits_of"]).float()
            self._score(logits, torch.cat([sampled, inputs["named"]], 1), inputs["to"])

        return Step(f"the logprobs of {size} outputs", partial(self._output_inputs, size), work)

    def _prompt_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            logits = self._model.logits(self._saved.hidden.index_select(0, inputs["from"])).float()
            faults = (~(logits.abs() < torch.inf)).sum(-1, keepdim=True)
            self._results["faults"].index_copy_(0, inputs["to"], faults)
            self._score(logits, torch.cat([inputs["next"][:, None], inputs["named"]], 1), inputs["to"])

        return Step(f"the logprobs of {size} prompt tokens", partial(self._prompt_inputs, size), work)

    def _state_step(self, size: int) -> Step[_Position]:
        def work(inputs: Tensors) -> None:
            states = self._model.normalise(self._saved.hidden.index_select(0, inputs["from"]))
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
            ids = span.sequence.request.output_options.named
            named[index, : len(ids)] = ids
        return self._row_inputs(size, positions) | {"named": named}

    def _output_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        return self._score_inputs(size, positions) | {
            "slots": padded([span.sequence.slot for _, span in positions], size),
            "logits_of": padded([span.logits_row for _, span in positions], size),
        }

    def _prompt_inputs(self, size: int, positions: Sequence[_Position]) -> Arrays:
        ids = [max(self._next_id(position), 0) for position in positions]
        return self._score_inputs(size, positions) | {"next": padded(ids, size)}

    def _next_id(self, position: _Position) -> int:
        """What the prompt's next token has in the place of an output's first id. Negative if it has none."""
        row, span = position
        index = span.start + row - span.rows.start + 1
        return int(span.sequence.request.prompt.inputs[index, self._model.shape.streamed_width])


def _extras(
    span: Span, results: Mapping[str, NDArray[Any]], start: int, ids: list[int], top: int | None
) -> ExtraOutputs:
    """Of the positions from `start` on, which `ids` follow."""
    options = span.sequence.request.output_options

    def logprobs(row: int, id: int) -> Logprobs:
        scores = results["scores"][row].tolist()
        likeliest = dict(zip(results["likeliest"][row, :top].tolist(), scores[_LIKELIEST:], strict=False))
        named = dict(zip(options.named, scores[1:], strict=False))
        return Logprobs(id, scores[0] if id >= 0 else float("nan"), likeliest, named)

    return ExtraOutputs(
        None if top is None else [logprobs(row, id) for row, id in enumerate(ids, start)],
        results["states"][start : start + len(ids)] if options.hidden_states else None,
        results["routes"][start : start + len(ids)] if options.routed_experts else None,
    )
