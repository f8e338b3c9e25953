"""Reading the loss and the size of the gradients off every backward pass."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from tfdbg_triage.recorder.guard import Guard
from tfdbg_triage.recorder.tf.functions import has_remote_workers
from tfdbg_triage.recorder.tf.patching import using_op_callbacks, wrap


def tap(
    undo: ExitStack, is_active: Callable[[], bool], report: Callable[[float, float], None]
) -> None:
    """Call `report(loss, gradient_norm)` whenever a tape differentiates by variables."""
    guard = Guard("losses and gradient sizes will not be recorded")

    def deliver(loss: Any, norm: Any) -> None:
        report(float(loss), float(norm))

    def gradient(original: Callable[..., Any], tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(tape, *args, **kwargs)
        if guard.failed or not is_active() or has_remote_workers():  # These cannot call back.
            return result
        with guard, using_op_callbacks(), record.stop_recording():
            given = dict(zip(("target", "sources"), args, strict=False)) | kwargs
            loss, sources = given["target"], tf.nest.flatten(given["sources"])
            found = [part for part in tf.nest.flatten(result) if part is not None]
            if found and isinstance(loss, tf.Tensor) and all(map(_is_weight, sources)):
                with tf.name_scope("tfdbg_triage"):
                    figures = [tf.reduce_sum(tf.cast(loss, tf.float64)), _norm(found)]
                    tf.numpy_function(deliver, figures, [])
        return result

    wrap(undo, tf.GradientTape, "gradient", gradient)


def _is_weight(source: Any) -> bool:
    return hasattr(source, "assign")


def _norm(gradients: list[Any]) -> Any:
    # In float64, since a diverging run's squares overflow float32 long before its values do.
    values = (g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients)
    return tf.linalg.global_norm([tf.cast(value, tf.float64) for value in values])
