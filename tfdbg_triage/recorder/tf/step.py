"""One step as the list of eager ops and function calls that it made, which can be made again."""

import dataclasses
import functools
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute, record
from tensorflow.python.framework import op_def_registry

from tfdbg_triage.model.capture import FedBy
from tfdbg_triage.model.diagnosis import Phase
from tfdbg_triage.model.ops import FIRST, NONE, Meaning, meaning_of
from tfdbg_triage.recorder.tf import batches
from tfdbg_triage.recorder.tf.functions import CannotRerun, muted_copy
from tfdbg_triage.recorder.tf.patching import using_op_callbacks
from tfdbg_triage.recorder.tf.variables import Snapshot, faults, handle_id, read

_ALIAS = "(alias)"
_MAX_COPY = 128 << 20

BadResult = tuple[str, int, Literal["NaN", "Inf"]]
"""An op type, its output slot, and what that output held."""


@dataclass(frozen=True, slots=True)
class _Op:
    type: str
    attrs: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@functools.cache
def _is_repeatable(op_type: str) -> bool:
    """Other ops (random draws, input, output) are not made again: their results are reused."""
    definition = op_def_registry.get(op_type)
    if definition is None:
        return "initialize_variables" not in op_type
    if "Dataset" in op_type:
        return False
    touches_state = op_type.startswith(("Resource", "LookupTableFind")) or "VariableOp" in op_type
    return touches_state or not definition.is_stateful


def _value_operands(meaning: Meaning) -> slice:
    if meaning.gathers or meaning.kind == "label-loss":
        return slice(1, 2)
    takes_values = meaning.moves or meaning.kind in ("cast", "one-hot", "compare")
    return (meaning.floats or FIRST) if takes_values else NONE


class RecordedStep:
    """Holds the step's inputs and results, but none of the tensors in between."""

    def __init__(self, before: Snapshot) -> None:
        self.before = before
        self.started = time.time()
        self.ended = self.started
        self.phase: Phase | None = None
        """Known where Keras runs the step."""
        self.batch: Any = None
        self.fed_by: FedBy | None = None
        self.inputs: list[Any] = []
        self.names: list[str | None] = []
        self.batch_length = 0
        """How many of `inputs` are the batch. The rest came beside it."""
        self.graph_fetches = 0
        self.iterator: int | None = None
        """The id of the one iterator that a function of the step was handed."""
        self.entered: set[Hashable] = set()
        self.scopes: dict[int, str] = {}
        self.gradients: list[tuple[float, float]] = []
        """The loss and the gradient norm of each backward pass."""
        self.returned: Any = None
        """By its last call of a function."""
        self.error: Any = None
        self.ops: list[_Op] = []
        self._given: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        self._made: set[int] = set()
        self._from_inputs: set[int] = set()
        self._from_state: set[int] = set()
        self._not_data: set[int] = set()
        self._used_as_values: set[int] = set()
        """As labels and ids are, and shapes and axes are not."""
        self._resources: set[int] = set()
        self._written: dict[int, Any] = {}
        self._results: dict[int, tuple[str, int, Any]] = {}

    def feed(self, batch: Any, fed_by: FedBy) -> None:
        """Declare what is new in `batch` as input. The first to be declared is the batch."""
        is_first = self.fed_by is None
        for name, value in batches.named_data(batch):
            if is_first or self.is_new(value):
                # The program may refill its array for the next step.
                self.inputs.append(value.copy() if isinstance(value, np.ndarray) else value)
                self.names.append(name)
                self._from_inputs.update(batches.tensor_ids(value))
        if is_first and self.inputs:
            self.batch, self.fed_by, self.batch_length = batch, fed_by, len(self.inputs)

    def feed_from_graph(self, batch: Any) -> None:
        self.graph_fetches += 1
        if self.graph_fetches == 1 and self.fed_by is None:
            self.feed(batch, "graph")
        elif self.fed_by == "graph":  # One call, several steps: which of them failed is unknown.
            self.batch, self.inputs, self.names, self.batch_length = None, [], [], 0

    @property
    def is_single(self) -> bool:
        """False for a call that loops over batches by itself."""
        return self.graph_fetches <= 1 and bool(self.inputs or len(self.gradients) <= 1)

    def is_new(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return not any(_same_values(value, known) for known in self.inputs)
        return self._from_inputs.isdisjoint(batches.tensor_ids(value)) and not self.computed(value)

    def computed(self, value: Any) -> bool:
        """Whether it depends on a variable, as activations and gradients do."""
        return not self._from_state.isdisjoint(batches.tensor_ids(value))

    def add_op(self, op_type: str, attrs: Any, inputs: Any, outputs: Any) -> None:
        for tensor in inputs if self._written else ():
            self._add_hidden_read(tensor)
        op = _Op(op_type, attrs, tuple(t._id for t in inputs), tuple(t._id for t in outputs))
        resources = {tensor._id for tensor in inputs if tensor.dtype == tf.resource}
        if resources or not self._from_state.isdisjoint(op.inputs):
            self._from_state.update(op.outputs)
        if not self._from_inputs.isdisjoint(op.inputs):
            self._from_inputs.update(op.outputs)
        if scope := context.context().scope_name.strip("/"):
            self.scopes.update(dict.fromkeys(op.outputs, scope))
        if op_type == "AssignVariableOp":
            self._not_data.update(op.inputs)
        if not _is_repeatable(op_type):
            self._not_data.update(op.outputs)
            return
        self.ops.append(op)
        self._used_as_values.update(op.inputs[_value_operands(meaning_of(op_type))])
        self._resources |= resources
        for variable in self.before.only(
            resources if op_type != "ReadVariableOp" else ()
        ).variables:
            self._written.pop(handle_id(variable), None)
            self._written[handle_id(variable)] = variable
        for tensor in inputs:
            if tensor._id not in self._made:
                self._keep_given(tensor)
            elif (result := self._results.get(tensor._id)) and _is_passing(result[0], tensor):
                del self._results[tensor._id]
        self._made.update(op.outputs)
        for slot, tensor in enumerate(outputs):
            if tensor.dtype.is_floating:
                self._results[tensor._id] = (op_type, slot, tensor)

    def _add_hidden_read(self, tensor: Any) -> None:
        """An eager op that is handed a variable reads it unseen. Match by value, newest first."""
        known = (self._made, self._given, self._from_inputs)
        if not tensor.dtype.is_floating or any(tensor._id in ids for ids in known):
            return
        for variable in reversed(self._written.values()):
            if variable.dtype == tensor.dtype and variable.shape == tensor.shape:
                with using_op_callbacks(), record.stop_recording():
                    stored = batches.to_numpy(read(variable))
                if np.array_equal(stored, batches.to_numpy(tensor), equal_nan=True):
                    dtype = ("dtype", tensor.dtype.as_datatype_enum)
                    self.add_op("ReadVariableOp", dtype, [variable._handle], [tensor])
                    return

    def _keep_given(self, tensor: Any) -> None:
        key = tensor._id
        # A tensor made from an array may share its memory, which the program may refill.
        is_new = key not in self._given and key not in self._from_inputs
        is_numbers = tensor.dtype.is_floating or tensor.dtype.is_integer
        if is_new and is_numbers and tensor.shape.rank and batches.byte_size(tensor) < _MAX_COPY:
            self._copies[key] = tensor.numpy().copy()
        self._given[key] = tensor

    def add_failed_call(self, name: str, attrs: Any, inputs: Any, outputs: int, error: Any) -> None:
        self.add_op(name, attrs, inputs, ())
        self.ops[-1] = dataclasses.replace(self.ops[-1], outputs=tuple(range(-outputs, 0)))
        self.error = error

    def add_alias(self, source: Any, copy: Any) -> None:
        """Eager `tf.identity` is no op, yet gives the tensor a new id."""
        self.add_op(_ALIAS, (), [source], [copy])

    def end(self) -> None:
        self.ended = time.time()
        self.before = self.before.only(self._resources)
        self._given.update({key: tf.constant(values) for key, values in self._copies.items()})
        self._copies = {}
        if self.fed_by is None:
            self._adopt_given_arrays()

    def _adopt_given_arrays(self) -> None:
        """Eager code fed from NumPy declares nothing: take the arrays that its ops were given."""
        arrays = [t for key, t in self._given.items() if key not in self._not_data]
        arrays = [t for t in arrays if batches.is_data(t) and t.shape.rank]
        size = next((len(t) for t in arrays if t.shape.rank > 1), None)
        rows = [tensor for tensor in arrays if len(tensor) == size]
        self.inputs = [t for t in rows if not t.dtype.is_integer or t._id in self._used_as_values]
        self.names = [None] * len(self.inputs)

    def bad_results(self) -> dict[int, BadResult]:
        """The results that are not finite, by tensor id."""
        counted = ((key, result, faults(result[2])) for key, result in self._results.items())
        return {
            key: (op_type, slot, "NaN" if nan else "Inf")
            for key, (op_type, slot, _), (nan, inf) in counted
            if nan or inf
        }

    def ids_of_inputs(self) -> list[list[list[int]]]:
        """For each part of each input, the ids under which ops received it."""
        declared = {key for value in self.inputs for key in batches.tensor_ids(value)}
        others = {key: tensor for key, tensor in self._given.items() if key not in declared}
        return [
            [
                batches.tensor_ids(part) + [k for k, t in others.items() if _same_values(part, t)]
                for part in batches.parts(value)
            ]
            for value in self.inputs
        ]

    def rerun(self, inputs: list[Any], ids: list[list[list[int]]]) -> dict[int, Any]:
        """Make the ops again, from the state before, and return the tensors by id."""
        fed = {}
        for value, part_ids in zip(inputs, ids, strict=True):
            for part, keys in zip(batches.parts(value), part_ids, strict=True):
                for key in keys:
                    dtype = self._given[key].dtype if key in self._given else None
                    fed[key] = tf.cast(part, dtype) if dtype else tf.convert_to_tensor(part)
        may_fetch = self.fed_by == "graph" and self.iterator is not None
        if self.fed_by == "graph":
            if self.iterator is None:
                raise CannotRerun("fetches-inside")
            source = iter(tf.data.Dataset.from_tensors(batches.with_data(self.batch, inputs)))
            fed[self.iterator] = source._iterator_resource
        if not any(key in fed for op in self.ops for key in op.inputs):
            raise CannotRerun("changed-outside")
        self.before.restore()
        tensors = self._given | fed
        for op in self.ops:
            outputs = operands = [tensors[key] for key in op.inputs]
            if op.type != _ALIAS:
                name = op.type if op_def_registry.get(op.type) else muted_copy(op.type, may_fetch)
                attrs = _without_defaults(op.attrs or ())
                outputs = execute.execute(name, len(op.outputs), operands, attrs, context.context())
            made = zip(op.outputs, outputs or (), strict=True)
            tensors.update({key: tensor for key, tensor in made if key not in fed})
        return tensors


def _without_defaults(attrs: Any) -> tuple[Any, ...]:
    """Names alternate with values, and `None` stands for the op's default."""
    pairs = zip(attrs[::2], attrs[1::2], strict=True)
    return tuple(item for pair in pairs if pair[1] is not None for item in pair)


def _is_passing(op_type: str, tensor: Any) -> bool:
    """Scalars and what functions return may be the program's results even if ops use them."""
    return bool(tensor.shape.rank) and not op_type.startswith("__inference_")


def _same_values(first: Any, second: Any) -> bool:
    """Whether `second` could be `first` after a trip through NumPy."""
    pair = (first, second)
    if not all(isinstance(v, np.ndarray | tf.Tensor) and batches.is_data(v) for v in pair):
        return False
    if tuple(first.shape) != tuple(second.shape) or not len(first.shape):
        return False
    left, right = (batches.to_numpy(batches.joined(value)) for value in pair)
    if object in (left.dtype, right.dtype):
        return bool(np.array_equal(left, right))
    with np.errstate(all="ignore"):
        left = left.astype(right.dtype) if right.dtype.kind == "f" else left
    return bool(np.array_equal(left, right, equal_nan=True))
