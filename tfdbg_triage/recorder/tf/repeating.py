"""Making a recorded step again, on its own inputs or on others."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context, execute

from tfdbg_triage.recorder.tf import batches
from tfdbg_triage.recorder.tf.functions import CannotRerun, Function
from tfdbg_triage.recorder.tf.snapshots import Snapshot
from tfdbg_triage.recorder.tf.step import ALIAS, Op, RecordedStep, log_rows

Perform = Callable[[Op, list[Any]], Sequence[Any]]
"""Makes an op again, on these operands."""


def snapshot_for(step: RecordedStep) -> Snapshot:
    """Of the present values of what the step writes, for undoing it when it is made again."""
    calls = [(op, op.function) for op in step.ops if op.function and op.kept is not None]
    logged = {op.inputs[position] for op, function in calls for position in function.logged}
    before = Snapshot(frugal=True)
    before.expect(step.written - (logged & step.before.logged), logged & step.before.logged)
    for op, function in calls:
        log_rows(before, function, op.inputs, op.kept or ())
    return before


def make_again(
    step: RecordedStep, perform: Perform, fed: dict[int, Any] | None = None
) -> Iterator[Op]:
    """Gives each op that is not repeatable to the caller instead."""
    tensors = step.given | (fed or {})
    last_use = {key: at for at, op in enumerate(step.ops) for key in op.inputs}
    for position, op in enumerate(step.ops):
        if not op.repeatable:
            yield op
            continue
        results = perform(op, [tensors[key] for key in op.inputs])
        made = zip(op.outputs, results, strict=True)
        tensors.update((key, t) for key, t in made if key not in (fed or ()))
        for key in (*op.inputs, *op.outputs):
            if last_use.get(key, position) == position:
                tensors.pop(key, None)


def rerun(step: RecordedStep, before: Snapshot, inputs: list[Any] | None = None) -> RecordedStep:
    """From the variables' present values, and on other `inputs` if given.

    `before` is told of what it writes.
    """
    again = RecordedStep(before, keeps=False)

    def perform(op: Op, operands: list[Any]) -> Sequence[Any]:
        if (function := op.function) is None:
            outputs = run_eagerly(op, operands)
            again.add_op(op.type, op.attrs, operands, outputs)
            again.gauges.add_op(op.type, op.stack, operands, outputs)
            return outputs
        again.before_call(function, operands, True)
        kept = op.kept if inputs is None else _fetched_instead(step, function, op.kept, inputs)
        call = function.again(operands, kept, is_trial=inputs is not None)
        again.add_call(function, op.owner, operands, call)
        again.gauges.add_call(function, operands, call)
        return call.outputs

    try:
        list(make_again(step, perform, None if inputs is None else _by_id(step, inputs)))
    except tf.errors.InvalidArgumentError as error:
        again.error = error
    return again


def _by_id(step: RecordedStep, inputs: list[Any]) -> dict[int, Any]:
    fed = {
        key: tf.cast(part, step.given[key].dtype)
        for value, part_ids in zip(inputs, step.ids_of_inputs, strict=True)
        for part, keys in zip(batches.parts(value), part_ids, strict=True)
        for key in keys
    }
    if step.fed_by != "graph" and not any(key in fed for op in step.ops for key in op.inputs):
        fetches = any("fetch" in function.body.sources for function in step.functions)
        raise CannotRerun("fetches-inside" if fetches else "changed-outside")
    return fed


def _fetched_instead(
    step: RecordedStep, function: Function, kept: Sequence[Any] | None, inputs: list[Any]
) -> Sequence[Any] | None:
    if step.fed_by != "graph" or not (kept and step.source):
        return kept
    batch = batches.with_data(step.batch, inputs)
    supply = iter(structure.to_tensor_list(step.source.dataset.element_spec, batch))
    pairs = zip(function.taps.kept, kept, strict=True)
    return [next(supply) if what.kind == "fetch" else tensor for what, tensor in pairs]


def run_eagerly(op: Op, operands: list[Any]) -> Sequence[Any]:
    if op.type == ALIAS:
        return operands
    # Names alternate with values, and `None` stands for the op's default.
    pairs = zip((op.attrs or ())[::2], (op.attrs or ())[1::2], strict=True)
    attrs = tuple(item for pair in pairs if pair[1] is not None for item in pair)
    return execute.quick_execute(op.type, len(op.outputs), operands, attrs, context.context()) or ()
