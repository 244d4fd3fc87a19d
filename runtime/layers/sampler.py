"""A step's seeded, on-device sampling: the settings that go up, and the ids that a model samples."""

from collections.abc import Mapping

from torch import Tensor

from omnihal.platforms.ops.sampling import Draw, Penalty, adjusted_logits, final_scores
from omnihal.platforms.ops.table import OpTable


class Sampler:
    def __init__(
        self, ops: OpTable, inputs: Mapping[str, Tensor], seen: Tensor, results: Tensor | None = None
    ) -> None:
        """`seen` and `results` are the slot table's."""
        self._ops, self._inputs, self._results = ops, inputs, results
        self._penalty = Penalty(inputs["penalty"], seen, inputs["slots"])
        self.may_stop = inputs["may_stop"]
        """int64 [rows]: 0 where the model must rule out its stop, else 1."""
        self.faults = inputs["faults"]
        """int64 [rows]: non-finite logits so far in this step."""
        self.logits: Tensor | None = None
        """Those that each row's first id was sampled from, as the model gave them."""

    def last_inputs(self) -> Tensor:
        """For a model with a source: int64 [rows, width], the token that each row's logits follow."""
        assert self._results is not None
        return self._results[:, :-1].index_select(0, self._inputs["slots"])

    def sample(
        self, logits: Tensor, codebook: int = 0, sampler: int = 0, allowed: Tensor | None = None
    ) -> Tensor:
        """Id number `codebook` of each row's output. The repetition penalty applies to the first."""
        if codebook == 0:
            self.logits = logits
        penalty = self._penalty if codebook == 0 else None
        return self._ops.sample(logits, self._settings(sampler), codebook, penalty, allowed)

    def truncated_scores(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """Each first id's log-probability less the likeliest's. -inf where top-k or top-p leaves it out."""
        settings = self._settings(0)._replace(faults=self.faults.clone())  # The sample itself counts them.
        return final_scores(adjusted_logits(logits, settings, self._penalty, allowed), settings)

    def _settings(self, sampler: int) -> Draw:
        inputs = self._inputs
        own = (inputs[f"{name}{sampler}"] for name in ("temperature", "top_k", "top_p"))
        return Draw._make((*own, inputs["seed"], inputs["step"], self.faults))
