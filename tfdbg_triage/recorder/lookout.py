"""The recorder behind `run`, `capture` and `NanWatch`: it hands the program's steps to a watch."""

from collections.abc import Callable, Sequence
from typing import Any

from tfdbg_triage.model.capture import FedBy
from tfdbg_triage.model.diagnosis import Phase
from tfdbg_triage.recorder.recovery import Fault
from tfdbg_triage.recorder.sizer import Sizer
from tfdbg_triage.recorder.tf import keras_steps
from tfdbg_triage.recorder.tf.functions import Call, Function
from tfdbg_triage.recorder.tf.patching import using_op_callbacks
from tfdbg_triage.recorder.tf.snapshots import Snapshot
from tfdbg_triage.recorder.tf.step import RecordedStep
from tfdbg_triage.recorder.tf.step_loop import StepLoop
from tfdbg_triage.recorder.tf.stepping import Stepper
from tfdbg_triage.recorder.watch import Settings, Watch

Settle = Callable[[Fault, RecordedStep], None]
"""Told of each fault and its step. Whatever it raises reaches the program."""


class Lookout(Stepper):
    def __init__(self, settings: Settings, settle: Settle) -> None:
        super().__init__()
        self.watch, self._settle = Watch(settings), settle
        self._fault: tuple[Fault, RecordedStep] | None = None
        self._was_skipped = False
        self._logs: Any = None
        self.sizer = Sizer(self.watch.logbook)

    def next_before(self) -> Snapshot:
        return self.watch.before()

    def finished(self, step: RecordedStep) -> None:
        if step.loop and step.count and self.sizer.is_due:
            self.sizer.sample_loop(*step.loop)
        fault = self.watch.finished(step)
        self._fault = fault and (fault, step)
        self.sizer.end_step(step, is_healthy=fault is None)

    def after_cut(self) -> None:
        found, self._fault = self._fault, None
        self._was_skipped = found is not None and found[0].outcome == "skipped"
        if self.watch.over:
            self.ear.close()
        if found:
            self._settle(*found)

    def end(self, looks_inside: bool) -> None:
        """It may raise what `settle` does."""
        self.cut()
        with self.guard, using_op_callbacks():
            fault = None if self.guard.failed else self.watch.end(looks_inside)
            self._fault = fault and (fault, self.step)
        self.after_cut()

    def make_step(
        self,
        phase: Phase,
        model: Any,
        make: keras_steps.OneStep,
        batch: Any,
        fed_by: FedBy,
        iterator: Any = None,
    ) -> Any:
        self._was_skipped = False
        logs = super().make_step(phase, model, make, batch, fed_by, iterator)
        if model is not None and phase == "train":
            if self._was_skipped:
                return self._logs or model.get_metrics_result()
            self._logs = logs
        return logs

    def run_loop(
        self, phase: Phase, model: Any, loop: StepLoop, iterator: Any, count: int
    ) -> tuple[Any, int] | None:
        if not self.is_cutting or self.watch.settings.remedy == "skip" or not loop.is_repeatable:
            return None
        made: list[Callable[[], Any]] = []

        def steps(_: object) -> Any:
            try:
                return loop(iterator, count)
            finally:
                with using_op_callbacks():
                    made[:], self.step.size = loop.last_batches()
                self.step.loop = loop.single, made

        return self.make_step(phase, model, steps, None, "iterator", iterator), len(made)

    def on_op(self, op_type: str, attrs: Any, inputs: Any, outputs: Any) -> None:
        if not self.step.has_work and self.step.keeps and self.sizer.is_due:
            self.step.sizes = {}
        super().on_op(op_type, attrs, inputs, outputs)

    def after_call(
        self, function: Function, owner: Any, inputs: Sequence[Any], call: Call, error: Any
    ) -> None:
        super().after_call(function, owner, inputs, call, error)
        if call.kept is not None and self.step.keeps and self.sizer.is_due:
            self.sizer.sample_call(function, inputs, call.kept)
