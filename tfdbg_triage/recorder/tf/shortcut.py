"""Making a Keras step by calling its traced function directly.

Finding that function again at each call takes TensorFlow longer than watching the step takes us.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tfdbg_triage.recorder.tf import batches
from tfdbg_triage.recorder.tf.patching import op_callbacks
from tfdbg_triage.recorder.tf.step import RecordedStep

_MOST_SHAPES = 256


class _Known(NamedTuple):
    owner: Any
    inputs: list[Any]
    batch_at: list[tuple[int, int]]
    """A position among the inputs, and the part of the batch that goes there."""
    logs: dict[str, int]


class Shortcut:
    """For a step of Keras's own, whose Python does nothing but make one call."""

    def __init__(self, step: Callable[[Any], Any], latest: Callable[[], RecordedStep]) -> None:
        """`latest` gives the record of the step under way."""
        self._step, self._latest = step, latest
        self._known: dict[Hashable, _Known | None] = {}

    def __call__(self, batch: Any) -> Any:
        parts = batches.parts(batch)
        is_dumped = len(op_callbacks()) > 1  # A reader of the dump goes by the usual stack.
        if is_dumped or not all(map(batches.is_tensor, parts)):
            return self._step(batch)
        shapes = tuple([part._shape_tuple() for part in parts])
        if known := self._known.get(shapes):
            inputs = known.inputs[:]
            for position, part in known.batch_at:
                inputs[position] = parts[part]
            outputs = known.owner.call_flat(*inputs)
            return {name: outputs[position] for name, position in known.logs.items()}
        logs = self._step(batch)
        if len(self._known) < _MOST_SHAPES:
            self._known[shapes] = _learn(self._latest(), parts, logs)
        return logs


def _learn(step: RecordedStep, parts: list[Any], logs: Any) -> _Known | None:
    made = [op for op in step.ops if op.repeatable]
    if len(made) != 1 or made[0].function is None or type(logs) is not dict:
        return None
    (op,), ids = made, {part._id: number for number, part in enumerate(parts)}
    results = {key: position for position, key in enumerate(op.outputs)}
    captures = op.owner.graph.function_captures
    captured = {tensor._id: tensor for tensor in captures.by_val_external.values()}
    is_plain = all(batches.is_tensor(log) and log._id in results for log in logs.values())
    if not is_plain or len(ids) < len(parts) or set(op.inputs) - {*ids, *captured}:
        return None
    return _Known(
        op.owner,
        [captured.get(key) for key in op.inputs],
        [(position, ids[key]) for position, key in enumerate(op.inputs) if key in ids],
        {name: results[log._id] for name, log in logs.items()},
    )
