"""The moments at which a program is about to store its weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.patching import wrap


def before_each(undo: ExitStack, check: Callable[[], None]) -> None:
    def saving(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check()
        return original(*args, **kwargs)

    for method in ("save", "write"):
        wrap(undo, tf.train.Checkpoint, method, saving)
    wrap(undo, tf.train.CheckpointManager, "save", saving)
    wrap(undo, tf.saved_model, "save", saving)
    for method in ("save", "save_weights", "get_weights"):
        keras_steps.around(undo, "Model", method, saving)
