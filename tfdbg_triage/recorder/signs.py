"""Whether a step did harm, going by what it returned and what it stored."""

from collections.abc import Mapping
from typing import Any, Literal

from tfdbg_triage.recorder.outline import Results, find_harm
from tfdbg_triage.recorder.tf.owners import MetricVariables
from tfdbg_triage.recorder.tf.variables import handle_id

Sign = Literal["loss", "state", "error"]


class Signs:
    def __init__(self, returns_logs: bool) -> None:
        """Keras's logs are metrics, whatever their shape, and the loss."""
        self._returns_logs = returns_logs
        self.metrics = MetricVariables()
        self.harmful_scalars: frozenset[int] = frozenset()

    def results(self, outputs: Any) -> Results:
        if self._returns_logs and isinstance(outputs, Mapping) and "loss" in outputs:
            return Results({"loss": outputs["loss"]})
        return Results(outputs)

    def of(self, results: Results, spoiled: list[Any]) -> Sign | None:
        state, metrics = self.metrics.split(spoiled)
        # A lone number, such as a running total, counts as a metric until a step is seen to use it.
        totals = [
            v
            for v in state
            if not (v.trainable or v.shape.rank or handle_id(v) in self.harmful_scalars)
        ]
        state = [v for v in state if all(v is not total for total in totals)]
        kinds = {harm.kind for harm in find_harm(results, state, [*metrics, *totals])}
        return "loss" if kinds - {"variable"} else "state" if kinds else None
