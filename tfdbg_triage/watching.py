"""`NanWatch`. Apart from `capturing`, since a Keras callback cannot be defined without Keras."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdbg_triage import capturing
from tfdbg_triage.diagnosis import Diagnosis
from tfdbg_triage.dump.files import Location
from tfdbg_triage.errors import TriageError, UsageError
from tfdbg_triage.model.diagnosis import When
from tfdbg_triage.recorder.logdir import prepare
from tfdbg_triage.recorder.session import is_recording
from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.functions import has_other_workers
from tfdbg_triage.recorder.tf.patching import Guard, notify
from tfdbg_triage.recorder.tf.step_loop import StepLoop
from tfdbg_triage.recorder.watch import Watch


class NanFound(TriageError):
    """A step wrapped by `NanWatch` gave a NaN or Inf. The weights are the last good ones."""

    def __init__(self, diagnosis: Diagnosis | None) -> None:
        super().__init__(diagnosis.summary if diagnosis else "A step gave a NaN or Inf.")
        self.diagnosis = diagnosis


class NanWatch(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Train at full speed; on a NaN or Inf, go back, dump the step that made it, and stop.

    Pass it to `fit` as a callback, or `wrap` a step function with it. It keeps one copy of the
    weights and optimizer state, taken `every` so many steps, and the batches since, up to
    `max_batch_bytes`. After a failure the model holds its last good weights, and `diagnosis`
    is set.
    """

    def __init__(
        self, logdir: Location, every: int = 100, max_batch_bytes: int = 256 << 20
    ) -> None:
        super().__init__()
        if every < 1 or max_batch_bytes < 1:
            raise UsageError("NanWatch needs `every` and `max_batch_bytes` of at least 1.")
        self._new_watch = functools.partial(Watch, prepare(logdir), every, max_batch_bytes)
        self._supports_tf_logs = True  # Spares Keras 2 converting its logs at every step.
        self._watch: Watch | None = None
        self._stepwise: keras_steps.Stepwise | None = None
        self._step = self._epoch = self._batch = 0
        self.diagnosis: Diagnosis | None = None

    def wrap(self, step_function: Callable[..., Any]) -> Callable[..., Any]:
        """Watch a function that takes a batch, trains on it, and returns the loss.

        The result raises `NanFound` at the step that fails.
        """
        watch, steps = None, 0

        def step(batch: Any) -> Any:
            return step_function(*batch[0], **batch[1])

        @functools.wraps(step_function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal watch, steps
            if watch is None:
                if _stands_aside():
                    return step_function(*args, **kwargs)
                _check_replayable((args, kwargs))
                watch = self._new_watch()
            steps += 1
            try:
                outputs = watch.run(step, (args, kwargs), When("train", steps - 1))
            finally:
                if failed := watch.failed:
                    self._report(watch)
                    watch = None
            if failed:
                raise NanFound(self.diagnosis)
            return outputs

        return watched

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch = self._stepwise = None
        if _stands_aside(self.model):
            return
        with Guard("NanWatch cannot watch this model, but training goes on"):
            original = self.model.train_function
            self._stepwise = keras_steps.Stepwise(
                self.model, "train", original, self._run, self._run_loop
            )
            self._watch = self._new_watch(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batch = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # For one call only, so that a `fit` which is interrupted leaves the model as it was.
        if self._watch is not None:
            self.model.__dict__["train_function"] = self._train_function

    def on_test_begin(self, logs: Any = None) -> None:
        self._check_state()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check_state()

    def on_train_end(self, logs: Any = None) -> None:
        if self._watch is not None:
            self._watch.finish()
            self._stop_if_failed()
        self._watch = self._stepwise = None

    def _train_function(self, iterator: Any) -> Any:
        assert self._stepwise is not None
        self.model.__dict__["train_function"] = self._stepwise.original
        return self._stepwise(iterator)

    def _run(self, step: keras_steps.OneStep, batch: Any) -> Any:
        assert self._watch is not None
        when = When("train", self._step, self._epoch, self._batch)
        self._step, self._batch = self._step + 1, self._batch + 1
        try:
            return self._watch.run(step, batch, when)
        finally:
            self._stop_if_failed()

    def _run_loop(
        self, step: keras_steps.OneStep, loop: StepLoop, iterator: Any, count: int
    ) -> tuple[Any, int]:
        assert self._watch is not None
        when = When("train", self._step, self._epoch, self._batch)
        fed = functools.cache(loop.last_batches)
        try:
            logs = self._watch.run_call(step, lambda: loop(iterator, count), fed, when)
        finally:
            self._stop_if_failed()
        done = len(fed()[0])
        self._step, self._batch = self._step + done, self._batch + done
        return logs, done

    def _check_state(self) -> None:
        """Between epochs, callbacks change what no replay would, so start from a new snapshot."""
        if self._watch is not None:
            self._watch.check()
            self._stop_if_failed()

    def _stop_if_failed(self) -> None:
        if self._watch and self._stepwise and self._watch.failed:
            self.model.stop_training = self._stepwise.stopped = True
            watch, self._watch = self._watch, None
            self._report(watch)

    def _report(self, watch: Watch) -> None:
        self.diagnosis = capturing.report(watch.dumped) if watch.dumped else None

    # Keras 2 asks these of every callback, even when `tf.keras` is Keras 3.

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def _stands_aside(model: Any = None) -> bool:
    if has_other_workers() or not keras_steps.can_split(model):
        notify("NanWatch cannot replay a step across workers; use `tfdbg-triage run` instead")
        return True
    return is_recording()  # A capture sees everything already.


def _check_replayable(arguments: Any) -> None:
    if tf.inside_function():
        raise UsageError("Wrap the outermost step function: NanWatch cannot run in a tf.function.")
    if any(hasattr(leaf, "__next__") for leaf in tf.nest.flatten(arguments)):
        raise UsageError(
            "NanWatch cannot replay a step that takes an iterator. Pass it `next(iterator)`."
        )
