"""`NanWatch`. Apart from `capturing`, since a Keras callback cannot be defined without Keras."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import tensorflow as tf

from tfdbg_triage import capturing
from tfdbg_triage.diagnosis import Diagnosis
from tfdbg_triage.dump.files import Location
from tfdbg_triage.errors import TriageError, UsageError
from tfdbg_triage.model.diagnosis import When
from tfdbg_triage.recorder.keras_watch import WatchedPhase
from tfdbg_triage.recorder.logdir import prepare
from tfdbg_triage.recorder.script import other_backend
from tfdbg_triage.recorder.session import is_recording
from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.functions import has_other_workers
from tfdbg_triage.recorder.tf.keras_callbacks import Neighbours, replace_test_function
from tfdbg_triage.recorder.tf.patching import Guard, notify
from tfdbg_triage.recorder.watch import Bounds, Remedy, Watch

OnHarm = Literal["stop", "raise", "skip"]


class NanFound(TriageError):
    """A step under `NanWatch` gave a NaN or Inf. The variables have been put back."""

    def __init__(self, diagnosis: Diagnosis | None) -> None:
        super().__init__(diagnosis.summary if diagnosis else "A step gave a NaN or Inf.")
        self.diagnosis = diagnosis


class NanWatch(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Train at full speed; on a NaN or Inf, go back and dump the step that made it.

    Pass it to `fit` as a callback, or `wrap` a step function with it. It takes a snapshot of the
    variables `every` so many steps, and keeps the batches since, up to `max_batch_bytes`. After a
    fault the variables are as they were before it, and `diagnosis` is set.

    Args:
        on_harm: "stop" ends `fit`; "raise" raises `NanFound`; "skip" drops the batch, adds its
            step to `skipped`, and goes on for as long as that helps.
    """

    def __init__(
        self,
        logdir: Location,
        every: int = 100,
        max_batch_bytes: int = 256 << 20,
        *,
        on_harm: OnHarm = "stop",
    ) -> None:
        super().__init__()
        if every < 1 or max_batch_bytes < 1:
            raise UsageError("NanWatch needs `every` and `max_batch_bytes` of at least 1.")
        if on_harm not in get_args(OnHarm):
            raise UsageError(f'`on_harm` is "stop", "raise" or "skip", not {on_harm!r}.')
        self._new_watch = functools.partial(
            Watch, prepare(logdir), Bounds(every, max_batch_bytes), capturing.diverged
        )
        self._on_harm = on_harm
        self._remedy: Remedy = "skip" if on_harm == "skip" else "go-back"
        self._supports_tf_logs = True  # Spares Keras 2 converting its logs at every step.
        self._training: WatchedPhase | None = None
        self._validation: WatchedPhase | None = None
        self.diagnosis: Diagnosis | None = None
        self.skipped: list[When] = []

    def wrap(self, step_function: Callable[..., Any]) -> Callable[..., Any]:
        """Watch a function that takes a batch and trains on it.

        The result raises `NanFound` at a step that fails and is not skipped.
        """
        watch, steps = None, 0

        def step(batch: Any) -> Any:
            return step_function(*batch[0], **batch[1])

        @functools.wraps(step_function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal watch, steps
            if watch is None or watch.over:
                if _stands_aside():
                    return step_function(*args, **kwargs)
                _check_replayable((args, kwargs))
                is_graph = hasattr(step_function, "get_concrete_function")
                watch = self._new_watch(
                    self._remedy, is_graph and not tf.config.functions_run_eagerly()
                )
            steps += 1
            try:
                outputs = watch.run(step, (args, kwargs), When("train", steps - 1))
                watch.glance()  # The caller may save a checkpoint after any step.
            finally:
                self._report(watch)
            if watch.over:
                watch.close()
                raise NanFound(self.diagnosis)
            return outputs

        return watched

    def on_train_begin(self, logs: Any = None) -> None:
        self._training = self._validation = self.diagnosis = None
        self.skipped = []
        if _stands_aside(self.model):
            return
        with Guard("NanWatch cannot watch this model, but training goes on"):
            self._neighbours, skips = Neighbours(self), self._remedy == "skip"
            watch = self._new_watch(self._remedy, not self.model.run_eagerly, self.model)
            self._training = WatchedPhase(self.model, "train", watch, self._settle, skips)
            self._training.may_save = (lambda _: True) if skips else self._neighbours.may_save

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._training:
            self._training.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._training:
            self._training.stand_in()

    def on_test_begin(self, logs: Any = None) -> None:
        self._check_state()
        self._replaces_test_function = False
        if not self._training:
            return
        with Guard("NanWatch cannot watch validation, but it goes on"):
            if self._validation is None:
                watch = self._new_watch("none", not self.model.run_eagerly, self.model)
                report = functools.partial(self._report, watch)
                self._validation = WatchedPhase(self.model, "test", watch, report)
            self._validation.epoch = self._training.epoch
            if not self._validation.watch.over:
                self._replaces_test_function = not replace_test_function(self._validation)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._validation and self._replaces_test_function:
            self._validation.stand_in()

    def on_test_end(self, logs: Any = None) -> None:
        if self._validation:
            self._validation.watch.check()
            self._report(self._validation.watch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check_state()

    def on_train_end(self, logs: Any = None) -> None:
        self._end()

    def _check_state(self) -> None:
        if self._training:
            self._training.watch.check()
            self._settle()

    def _settle(self) -> None:
        if self._training is None:
            return
        if self._training.watch.over:
            self._end()
        else:
            self._report(self._training.watch)

    def _end(self) -> None:
        training, validation = self._training, self._validation
        self._training = self._validation = None
        for phase in filter(None, (validation, training)):
            phase.watch.close()
        if training and training.watch.over:
            training.stop()
            self._neighbours.spare_files(self.model, training.watch.faults[-1].ruined)
            self._report(training.watch)
            if self._on_harm == "raise":
                raise NanFound(self.diagnosis)

    def _report(self, watch: Watch) -> None:
        while watch.faults:
            fault = watch.faults.pop(0)
            self.skipped += [fault.when] * fault.skipped
            if fault.dumped:
                self.diagnosis = capturing.report(fault.dumped)

    # Keras 2 asks these of every callback, even when `tf.keras` is Keras 3.

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def _stands_aside(model: Any = None) -> bool:
    if model is not None and (backend := other_backend()):
        notify(f"NanWatch stands aside: it needs Keras's TensorFlow backend, and this is {backend}")
        return True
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
