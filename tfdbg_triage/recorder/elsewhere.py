"""Training that happens outside the recording thread: follow it, or admit that it went unseen."""

import multiprocessing.process
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import tensorflow as tf

from tfdbg_triage.model.capture import Unwatched
from tfdbg_triage.recorder.stopping import Stop
from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.patching import wrap


class Elsewhere:
    def __init__(
        self, is_recorded: Callable[[], bool], move_here: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Both are about the thread that calls them."""
        self._is_recorded, self._move_here = is_recorded, move_here
        self._fitting = threading.RLock()
        self._sure: Unwatched | None = None
        self._possible: Unwatched | None = None

    def install(self, undo: ExitStack) -> None:
        keras_steps.around(undo, "Model", "fit", self._on_fit)
        wrap(undo, tf.GradientTape, "gradient", self._on_gradient)
        wrap(undo, type(tf.function(print)), "__call__", self._on_call)
        wrap(undo, multiprocessing.process.BaseProcess, "start", self._on_process)
        wrap(undo, subprocess.Popen, "__init__", self._on_command)
        wrap(undo, threading, "excepthook", _unless_stopped)

    def unwatched(self, saw_training: bool) -> Unwatched | None:
        """Beside training that was seen, a child or a thread is taken to be loading its data."""
        return self._sure or (None if saw_training else self._possible)

    def _on_fit(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if self._fitting.acquire(blocking=False):
                undo.callback(self._fitting.release)
                if not self._is_recorded():
                    undo.enter_context(self._move_here())
            else:
                self._sure = "thread"
            return original(*args, **kwargs)

    def _on_gradient(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._sure = self._sure if self._is_recorded() else "thread"
        return original(*args, **kwargs)

    def _on_call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._possible = self._possible if self._is_recorded() else "thread"
        return original(*args, **kwargs)

    def _on_process(self, original: Callable[..., Any], process: Any) -> Any:
        self._possible = "process"
        return original(process)

    def _on_command(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        command = str(args[0].args)
        if sys.executable in command or "python" in command:
            self._possible = "process"


def _unless_stopped(original: Callable[..., Any], failure: Any) -> None:
    if not issubclass(failure.exc_type, Stop):
        original(failure)
