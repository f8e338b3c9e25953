"""One phase of a Keras model under watch."""

import functools
from collections.abc import Callable
from typing import Any

from tfdbg_triage.model.diagnosis import When
from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.step_loop import StepLoop
from tfdbg_triage.recorder.watch import Watch


class WatchedPhase:
    """Stands in for the model's train or test function. `settle` is called after each step."""

    def __init__(
        self, model: Any, kind: str, watch: Watch, settle: Callable[[], None], singly: bool = False
    ) -> None:
        self._model, self._name, self._phase = model, f"{kind}_function", keras_steps.PHASES[kind]
        self.watch, self._settle = watch, settle
        self._stepwise = keras_steps.Stepwise(
            model, kind, getattr(model, self._name), self._run, None if singly else self._run_loop
        )
        self.may_save: Callable[[int], bool] = lambda steps: False
        self.epoch: int | None = None
        self._step = self._batch = self._in_this_call = 0
        self._logs: Any = None

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self._batch = epoch, 0

    def stand_in(self) -> None:
        """For one call only, so that a `fit` which is interrupted leaves the model as it was."""
        if not self.watch.over:
            vars(self._model)[self._name] = self

    def __call__(self, iterator: Any) -> Any:
        if vars(self._model).get(self._name) is self:
            vars(self._model)[self._name] = self._stepwise.original
        self._in_this_call = 0
        return self._stepwise(iterator)

    def stop(self) -> None:
        self._model.stop_training = self._stepwise.stopped = True

    def _run(self, step: keras_steps.OneStep, batch: Any) -> Any:
        return self._watched(lambda when: self.watch.run(step, batch, when), lambda: 1)

    def _run_loop(
        self, step: keras_steps.OneStep, loop: StepLoop, iterator: Any, count: int
    ) -> tuple[Any, int]:
        fed = functools.cache(loop.last_batches)
        call = functools.partial(self.watch.run_call, step, lambda: loop(iterator, count), fed)
        return self._watched(call, lambda: len(fed()[0])), len(fed()[0])

    def _watched(self, call: Callable[[When], Any], count: Callable[[], int]) -> Any:
        in_epoch = self._batch if self._phase == "train" else None
        try:
            logs = call(When(self._phase, self._step, self.epoch, in_epoch))
            done = count()
            self._step, self._batch = self._step + done, self._batch + done
            self._in_this_call += done
            if self.may_save(self._in_this_call):
                self.watch.glance()
            if any(fault.skipped for fault in self.watch.faults):
                return self._logs or self._model.get_metrics_result()
            self._logs = logs
            return logs
        finally:
            self._settle()
