"""Finding the program's variables, and taking and restoring snapshots of them."""

import gc
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import gen_resource_variable_ops as raw
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, _UnreadVariable

from tfdbg_triage.model.capture import Weight
from tfdbg_triage.recorder.tf.batches import to_numpy
from tfdbg_triage.recorder.tf.patching import (
    Guard,
    using_op_callbacks,
    wrap,
)


def handle_id(variable: Any) -> int:
    """Ids rise in order of creation, and are how ops name their variables."""
    return int(variable._handle._id)


def _is_variable(candidate: Any) -> bool:
    kind = type(candidate)  # `isinstance` would wake every lazy module that it meets.
    return (
        type.__subclasscheck__(BaseResourceVariable, kind)
        and kind is not _UnreadVariable
        and isinstance(getattr(candidate, "_handle", None), EagerTensor)
    )


def live_variables() -> list[Any]:
    return [candidate for candidate in gc.get_objects() if _is_variable(candidate)]


def read(variable: Any) -> Any:
    """Shares the variable's memory until the next update, which then makes a copy."""
    return raw.read_variable_op(variable._handle, variable.dtype)


def write(variable: Any, value: Any) -> None:
    raw.assign_variable_op(variable._handle, value)


def faults(tensor: Any) -> tuple[int, int]:
    """How many NaNs and how many Infs it holds."""
    if not tensor.dtype.is_floating:
        return 0, 0
    values = to_numpy(tensor)
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())


class Snapshot:
    """The values that some variables had at one moment."""

    def __init__(self, variables: Iterable[Any] = ()) -> None:
        self._held: dict[int, tuple[Any, Any]] = {}
        for variable in variables:
            self.add(variable)

    def add(self, variable: Any) -> None:
        if handle_id(variable) not in self._held and raw.var_is_initialized_op(variable._handle):
            self._held[handle_id(variable)] = (variable, read(variable))

    @property
    def variables(self) -> list[Any]:
        return [self._held[key][0] for key in sorted(self._held)]

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(v.dtype.size * math.prod(value.shape) for v, value in self._held.values())

    def only(self, ids: Iterable[int]) -> "Snapshot":
        narrowed = Snapshot()
        narrowed._held = {key: self._held[key] for key in sorted(ids) if key in self._held}
        return narrowed

    def restore(self) -> None:
        for variable, value in self._held.values():
            write(variable, value)

    def survey(self) -> tuple[list[Any], float | None]:
        """The variables that have gained a NaN or Inf since, and the weights' present norm."""
        spoiled, total = [], 0.0
        for variable, before in self._held.values():
            if not variable.dtype.is_floating:
                continue
            now = read(variable)
            squares = 2 * float(tf.raw_ops.L2Loss(t=now))
            if not math.isfinite(squares):  # Rare, so worth a slower look.
                (nan, inf), (old_nan, old_inf) = faults(now), faults(before)
                if nan > old_nan or inf > old_inf:
                    spoiled.append(variable)
                with np.errstate(all="ignore"):
                    squares = float(np.square(to_numpy(now), dtype=np.float64).sum())
            if variable.trainable:
                total += squares
        return spoiled, finite_or_none(math.sqrt(total))

    def weights(self) -> tuple[Weight, ...]:
        return tuple(
            Weight(variable.name, variable.dtype.name, to_numpy(value))
            for variable, value in map(self._held.__getitem__, sorted(self._held))
            if variable.dtype.is_numpy_compatible
        )


def finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


@contextmanager
def on_new_variables(found: Callable[[Any], None]) -> Iterator[None]:
    """Report each variable when it is made, and again once `tf.function` has initialised it."""
    guard = Guard("a new variable could not be followed")

    def report(variables: Iterable[Any]) -> None:
        with guard, tf.init_scope(), record.stop_recording(), using_op_callbacks():
            for variable in filter(_is_variable, variables):
                found(variable)

    def created(original: Callable[..., None], variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        if _is_variable(variable):
            report([variable])

    def initialised(original: Callable[..., Any], function: Any, initializers: Any) -> Any:
        result = original(function, initializers)
        report(variable for variable, _ in initializers)
        return result

    with ExitStack() as undo:
        wrap(undo, BaseResourceVariable, "__init__", created)
        wrap(undo, polymorphic_function.UnliftedInitializerVariable, "__init__", created)
        wrap(
            undo, polymorphic_function.Function, "_initialize_uninitialized_variables", initialised
        )
        yield


class Census:
    """Every variable that is alive, without keeping any alive."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        for variable in live_variables():
            self.add(variable)

    def add(self, variable: Any) -> None:
        self._alive[id(variable)] = variable

    def __call__(self) -> list[Any]:
        return list(self._alive.values())
