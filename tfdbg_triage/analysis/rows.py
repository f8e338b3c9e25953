"""The guilty rows of the batch: from a capture's experiment, or else from the tensors' values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tfdbg_triage.analysis.blame import Blame
from tfdbg_triage.model import values
from tfdbg_triage.model.capture import Capture, Feature
from tfdbg_triage.model.diagnosis import Facts, Input, Obstacle, RowsBasis, RowValue
from tfdbg_triage.model.step import Tensor


class Rows(NamedTuple):
    basis: RowsBasis | None = None
    rows: tuple[int, ...] | None = None
    values: tuple[RowValue, ...] = ()
    obstacle: Obstacle | None = None

    def added_to(self, facts: Facts) -> Facts:
        return replace(
            facts,
            rows=self.rows,
            row_values=self.values,
            rows_basis=self.basis,
            rows_obstacle=self.obstacle,
        )


def from_capture(capture: Capture, blame: Blame | None, inputs: Sequence[Input]) -> Rows:
    experiment, features = capture.experiment, dict(enumerate(capture.features))
    if blame and not blame.finding.is_blind and blame.rule.kind == "divergence":
        return Rows("diverging")
    if blame and blame.conditions.stalls_a_scaler and blame.rule.blameless_data:
        return Rows()
    if experiment.outcome == "confirmed":
        shown = experiment.carrying or experiment.curing or tuple(features)
        found = values.row_values({i: features[i] for i in shown if i in features}, experiment.rows)
        raised = capture.raised and not capture.watched
        return Rows("confirmed-no-error" if raised else "confirmed", experiment.rows, found)
    first = inputs[0].index if inputs and blame and blame.delivered else None
    if first in features and (rows := values.non_finite_rows(features[first])):
        found = values.row_values({first: features[first]}, rows)
        return Rows("hold-bad-values", rows, found, experiment.reason)
    return Rows(experiment.outcome, obstacle=experiment.reason)


def from_tensors(blame: Blame) -> Rows:
    origin = blame.finding.origin
    result = origin.tensor.values
    if result is None or result.dtype.kind != "f" or not blame.routes:
        return Rows()
    route = blame.routes[0]
    path = [*route.path, *([] if origin.tensor in route.path else [origin.tensor])]
    if origin.op.step.replicas > 1:
        return Rows("replicas")
    if not result.ndim or not _keeps_rows(path, len(result)):
        return Rows("not-by-row")
    rows = values.rows_where(~np.isfinite(result))
    if len(rows) == len(result) > 1 and len(path) > 1:
        return Rows("all-rows")
    index, batch = route.index, route.path[0].values
    known = {} if index is None or batch is None else {index: Feature(None, "", batch)}
    return Rows("read-from-result", rows, values.row_values(known, rows))


def _keeps_rows(path: Sequence[Tensor], size: int) -> bool:
    shapes = (array.shape for tensor in path if (array := tensor.values) is not None)
    if any(shape[:1] != (size,) for shape in shapes):
        return False
    for earlier, later in pairwise(path):
        op = later.op
        comes_first = bool(op.inputs) and op.inputs[0] is earlier
        if op.meaning.reorders or (op.meaning.gathers and comes_first):
            return False
        if op.kind == "product" and (op.backward or not comes_first):
            return False
        if op.meaning.reduces and _may_reduce_rows(earlier, later):
            return False
    return True


def _may_reduce_rows(operand: Tensor, result: Tensor) -> bool:
    """A square operand's row sums and column sums have the same shape, so ask the axis."""
    array, inputs = operand.values, result.op.inputs
    if array is None or len(array) not in array.shape[1:]:
        return False
    axes = inputs[1].values if len(inputs) > 1 else None
    return axes is None or bool((axes % array.ndim == 0).any())
