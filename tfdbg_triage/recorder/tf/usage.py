"""Which variables the steps use, and which of them anything else may have changed meanwhile."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from tfdbg_triage.model.ops import types_where
from tfdbg_triage.recorder.tf.patching import add_op_callback, op_callbacks

_ONLY_LOOK = types_where(lambda meaning: meaning.reads or meaning.shape_only)
_RESOURCE = tf.resource.as_datatype_enum
_open: "weakref.WeakSet[Usage]" = weakref.WeakSet()


class Usage:
    """Variables go by the ids of their handles. A call may change any that it is given."""

    def __init__(self) -> None:
        self.in_steps: set[int] = set()
        self._between: set[int] = set()
        self._is_stepping = False

    @contextmanager
    def step(self) -> Iterator[None]:
        _open.add(self)
        add_op_callback(_note)
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def changed(self) -> set[int]:
        """Outside the steps, since this was last asked."""
        found, self._between = self._between, set()
        return found

    def note(self, op_type: str, handles: list[int]) -> None:
        if self._is_stepping:
            self.in_steps.update(handles)
        elif op_type not in _ONLY_LOOK:
            self._between.update(handles)

    def close(self) -> None:
        _open.discard(self)
        if not _open and _note in op_callbacks():
            op_callbacks().remove(_note)


def _note(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **named: Any) -> Any:
    """Every eager op of the program comes through here, so it does little."""
    handles = [t._id for t in inputs if type(t) is EagerTensor and t._datatype_enum() == _RESOURCE]
    for usage in _open if handles else ():
        usage.note(op_type, handles)
    return list(outputs or ())
