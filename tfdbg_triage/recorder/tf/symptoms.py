"""What a step shows from outside: any NaN or Inf in what it returned, stored or decided by."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from tensorflow.python.eager import record

from tfdbg_triage.model.ops import meaning_of
from tfdbg_triage.recorder.tf import batches, taps, variables
from tfdbg_triage.recorder.tf.functions import Call, Function
from tfdbg_triage.recorder.tf.patching import using_op_callbacks
from tfdbg_triage.recorder.tf.snapshots import Snapshot
from tfdbg_triage.recorder.tf.variables import faults, is_inexact

_MOST_BYTES_HELD = 64 << 20


class Symptom(NamedTuple):
    kind: Literal["result", "variable", "decision"]
    where: Hashable
    """For a variable, the id of its handle."""
    is_nan: bool


class Gauges:
    def __init__(self) -> None:
        self.values: dict[int, float] = {}
        """Of scalar results by their ids, and of scalar variables by those of their handles."""
        self.vectors: list[Any] = []
        self.unchecked: set[int] = set()
        """Variables that were written with no gauge on it."""
        self._tripped: set[Symptom] = set()
        self._results: dict[int, tuple[Hashable, Any, bool]] = {}
        self._bytes_held = 0
        self._found: dict[Symptom, int | None] = {}

    def add_call(self, function: Function, inputs: Sequence[Any], call: Call) -> None:
        for position in function.data if self._results else ():
            self._use(inputs[position])
        if call.gauges is None or function.name.startswith("__forward_"):
            for slot, tensor in enumerate(call.outputs):
                self._hold((function.name, slot), tensor, function.name.startswith("__inference_"))
        if call.gauges is None:
            self.unchecked.update(inputs[position]._id for position in function.written)
            return
        self.vectors.append(call.gauges)
        numbers, places = call.gauges.tolist(), function.places
        self.values.update((call.outputs[at]._id, numbers[n]) for n, at in places["result"])
        self.values.update((inputs[at]._id, numbers[n]) for n, at in places["scalar"])
        if math.isfinite(sum(numbers)):
            return
        for index in np.flatnonzero(~np.isfinite(call.gauges)).tolist():
            gauge, is_nan = function.taps.gauges[index], math.isnan(numbers[index])
            if gauge.kind == "result":
                self._hold((function.name, gauge.position), call.outputs[gauge.position or 0], True)
            elif gauge.kind == "write" and gauge.position is not None:
                self._tripped.add(Symptom("variable", inputs[gauge.position]._id, is_nan))
            elif gauge.kind == "index" or (gauge.kind == "rank" and is_nan):
                self._found[Symptom("decision", (function.name, gauge.name), is_nan)] = None

    def add_op(self, op_type: str, stack: Any, inputs: Sequence[Any], outputs: Any) -> None:
        for tensor in inputs if not meaning_of(op_type).shape_only else ():
            self._use(tensor)
        for slot, tensor in enumerate(outputs):
            if slot not in meaning_of(op_type).opaque:
                self._hold((op_type, slot, stack), tensor, False)
        if inputs and outputs and meaning_of(op_type).kind in ("cast", "decide", "compare"):
            self._check_decision(op_type, stack, inputs[0], outputs[-1])

    def _check_decision(self, op_type: str, stack: Any, taken: Any, given: Any) -> None:
        dtypes = taken.dtype.as_datatype_enum, given.dtype.as_datatype_enum
        if kind := taps.decision_of(op_type, *dtypes, record.could_possibly_record()):
            nan, inf = faults(taken)
            if nan or (inf and kind == "index"):
                self._found[Symptom("decision", (op_type, stack), bool(nan))] = None

    def _hold(self, where: Hashable, tensor: Any, lasting: bool) -> None:
        """Scalars and what functions return may be the program's results even if ops use them."""
        if is_inexact(tensor):
            self._results[tensor._id] = where, tensor, lasting or not tensor._rank()
            self._bytes_held += batches.byte_size(tensor)
            while self._bytes_held > _MOST_BYTES_HELD and len(self._results) > 1:
                self._check_result(next(iter(self._results)))

    def _use(self, tensor: Any) -> None:
        if (held := self._results.get(tensor._id)) and not held[2]:
            del self._results[tensor._id]
            self._bytes_held -= batches.byte_size(tensor)

    def _check_result(self, key: int) -> None:
        where, tensor, _ = self._results.pop(key)
        self._bytes_held -= batches.byte_size(tensor)
        if not np.isfinite(batches.to_numpy(tensor)).all():
            self._found[Symptom("result", where, bool(faults(tensor)[0]))] = key

    @property
    def spoiled(self) -> set[Hashable]:
        """The variables among the symptoms that have been found."""
        return {symptom.where for symptom in self._found if symptom.kind == "variable"}

    @property
    def has_tripped(self) -> bool:
        """Whether a call may have spoiled a variable. It is quick to ask."""
        return bool(self._tripped)

    def symptoms(self, before: Snapshot, known: set[Symptom]) -> dict[Symptom, int | None]:
        """Those that are not `known`, each result with its id. Ask before anything else runs."""
        if not (self._results or self._tripped or self.unchecked or self._found):
            return {}
        return dict(self.each_symptom(before, known))

    def each_symptom(
        self, before: Snapshot, known: set[Symptom]
    ) -> Iterator[tuple[Symptom, int | None]]:
        """The cheapest to find come first."""
        for key in list(self._results):
            self._check_result(key)
        yield from [pair for pair in self._found.items() if pair[0] not in known]
        tripped, unchecked = self._tripped - known, self.unchecked
        self._tripped, self.unchecked = set(), set()
        for variable in variables.alive({*(symptom.where for symptom in tripped), *unchecked}):  # type: ignore[arg-type]
            with using_op_callbacks(), record.stop_recording():
                if not before.has_gained(variable):
                    continue
                symptom = Symptom("variable", variables.handle_id(variable), True)
                if symptom not in tripped:
                    symptom = symptom._replace(is_nan=bool(faults(variables.read(variable))[0]))
            self._found[symptom] = None
            yield from [(symptom, None)] * (symptom not in known)
