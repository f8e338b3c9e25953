"""Temporary changes to TensorFlow, and the guard that keeps our faults out of the training."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


def add_op_callback(callback: Any) -> None:
    if callback not in op_callbacks():
        execute.execute = execute.execute_with_callbacks  # As TensorFlow does, for good.
        op_callbacks().append(callback)


@contextmanager
def using_op_callbacks(*callbacks: Any) -> Iterator[None]:
    """With no callbacks, whatever runs inside stays out of the dump."""
    execute.execute = execute.execute_with_callbacks  # As `add_op_callback` does, for good.
    installed = op_callbacks()
    before = installed[:]
    installed[:] = callbacks
    try:
        yield
    finally:
        installed[:] = before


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


def notify(message: str) -> None:
    print(f"tfdbg-triage: {message}", file=sys.stderr)


class Guard:
    """Swallows a fault in the block, says so, and remembers that the job is off."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self.failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.failed:
            notify(f"{self._consequence} ({type(error).__name__}: {error})")
        self.failed = True
        return True
