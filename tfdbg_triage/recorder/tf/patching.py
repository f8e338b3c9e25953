"""Temporary changes to TensorFlow, and its op callbacks."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

from tensorflow.python.eager import context, execute


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of `owner.name` to `wrapper(original, ...)` until `undo` closes."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["autograph_info__"] = None  # AutoGraph must not rewrite it.
    undo.enter_context(mock.patch.object(owner, name, wrapped))


def op_callbacks() -> list[Any]:
    """This thread's op callbacks. Replica threads start with a copy."""
    callbacks: list[Any] = context.context().op_callbacks
    return callbacks


def set_op_callbacks(*callbacks: Any) -> None:
    if callbacks:
        execute.execute = execute.execute_with_callbacks  # As TensorFlow does, for good.
    op_callbacks()[:] = callbacks


def remove_op_callback(callback: Any, callbacks: list[Any]) -> None:
    callbacks[:] = [other for other in callbacks if other is not callback]


class using_op_callbacks:
    """With no callbacks, whatever runs inside goes unrecorded."""

    def __init__(self, *callbacks: Any) -> None:
        self._callbacks = callbacks

    def __enter__(self) -> None:
        self._before = op_callbacks()[:]
        set_op_callbacks(*self._callbacks)

    def __exit__(self, *_: object) -> None:
        op_callbacks()[:] = self._before


class Made(NamedTuple):
    """An op that was just run eagerly, or added to `graph`."""

    type: Any
    inputs: Any
    attrs: Any
    outputs: Any
    op_name: str | None = None
    graph: Any = None


def op_callback(handle: Callable[[Made], Any]) -> Callable[..., list[Any]]:
    """`handle` may return outputs to replace the op's."""

    def callback(*args: Any, **kwargs: Any) -> list[Any]:
        op = Made(*args, **kwargs)
        return list(handle(op) or op.outputs or ())  # `None` would reach the next callback.

    return callback
