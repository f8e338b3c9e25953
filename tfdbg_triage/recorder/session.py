"""Recording a whole program, and keeping the step in which harm was done."""

import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdbg_triage.dump import sidecar
from tfdbg_triage.dump.tailing import Tail
from tfdbg_triage.errors import UsageError
from tfdbg_triage.model.capture import Capture, Experiment
from tfdbg_triage.model.diagnosis import Phase, RunUpPoint, When
from tfdbg_triage.recorder.elsewhere import Elsewhere
from tfdbg_triage.recorder.experiment import find_rows
from tfdbg_triage.recorder.saving import RUN_UP_STEPS, describe, save
from tfdbg_triage.recorder.stopping import Stop
from tfdbg_triage.recorder.tf import batches, gradients
from tfdbg_triage.recorder.tf.dumping import DumpWriter
from tfdbg_triage.recorder.tf.owners import MetricVariables
from tfdbg_triage.recorder.tf.patching import Guard, notify, using_op_callbacks
from tfdbg_triage.recorder.tf.step import BadResult, RecordedStep
from tfdbg_triage.recorder.tf.stepping import Stepper
from tfdbg_triage.recorder.tf.variables import Snapshot, faults, finite_or_none, handle_id

_KINDS_OF_BATCH = 4

Judge = Callable[[str], int | None]
"""Given a dump's prefix: where in its executions the step that did harm ends, if one did."""

_recording = threading.Lock()


def is_recording() -> bool:
    return _recording.locked()


@dataclass(frozen=True)
class _Suspect:
    step: RecordedStep
    start: int
    """Of its records, in the executions file."""
    spoiled_state: bool
    bad_results: list[int]
    healthy: list[Any] | None
    history: tuple[RunUpPoint, ...]


class Session(Stepper):
    _taps_fetches = True

    def __init__(self, root: Path, judge: Judge, keep_going: bool) -> None:
        super().__init__()
        self._root, self._judge, self._keep_going = root, judge, keep_going
        self._healthy: dict[Hashable, list[Any]] = {}
        self._history: deque[RunUpPoint] = deque(maxlen=RUN_UP_STEPS)
        self._seen: Counter[Hashable] = Counter()
        self._done: Counter[Phase] = Counter()
        self._trainers: set[Hashable] = set()
        self._cleared: set[BadResult] = set()
        self._earlier: _Suspect | None = None
        self._fatal: BaseException | None = None
        self._saved = False
        self._metrics = MetricVariables()
        self._elsewhere = Elsewhere(self.follows_this_thread, self.following_here)

    @contextmanager
    def recording(self) -> Iterator[DumpWriter]:
        if not _recording.acquire(blocking=False):
            raise UsageError("A capture is already under way. Do not nest one in another.")
        with ExitStack() as undo:
            undo.callback(_recording.release)
            self._dump = dump = DumpWriter(self._root)
            self._tail = Tail(dump.prefix)
            undo.enter_context(dump.recording())
            undo.enter_context(_flushing_on_sigterm(dump))
            undo.enter_context(self.following())
            gradients.tap(undo, lambda: dump.active, lambda *pair: self.step.gradients.append(pair))
            self._elsewhere.install(undo)
            try:
                yield dump
            except BaseException as error:
                self._fatal = error
                raise
            finally:
                self._keep_going = True
                if not isinstance(self._fatal, KeyboardInterrupt):
                    self.cut()
                    self._admit_missed_step()

    def _admit_missed_step(self) -> None:
        """Without a sidecar, the diagnosis would advise the capture that has just been made."""
        followed = self._healthy and not self._seen and not self._guard.failed
        nothing = Capture(0.0, 0.0, Experiment("not-run", "unseen-batch"))
        with Guard("the capture could not be completed"), using_op_callbacks():
            self._dump.flush()
            if not (self._saved or followed) and self._judge(self._dump.prefix) is not None:
                sidecar.write(self._dump.prefix, nothing)
            elif not self._saved and (where := self._elsewhere.unwatched(self._done["train"] > 0)):
                sidecar.write(self._dump.prefix, replace(nothing, unwatched=where))

    def finished(self, step: RecordedStep) -> None:
        self._dump.flush()
        if self._saved:
            return
        start, inside = self._tail.executions_read, self._tail.new_faults()
        gained, weight_norm = step.before.survey()
        spoiled, results = self._metrics.split(gained)[0], step.bad_results()
        self._note_progress(step, weight_norm)
        kind = _kind_of_batch(step)
        new = [key for key, result in results.items() if result not in self._cleared]
        history = tuple(self._history) if step.gradients and step.is_single else ()
        suspect = _Suspect(
            step, start, bool(spoiled), new or list(results), self._healthy.get(kind), history
        )
        if self._is_due({*inside, *results.values(), *map(handle_id, spoiled)}):
            if (harm_ends := self._judge(self._dump.prefix)) is not None:
                if harm_ends <= start and self._earlier:
                    suspect = self._earlier
                self._keep(suspect, after_fault=harm_ends <= suspect.start)
                if not self._keep_going:
                    notify("stopping the program: a NaN or Inf has done harm")
                    raise Stop
                return
            self._cleared.update(results.values())
        if isinstance(self._fatal, tf.errors.InvalidArgumentError):
            self._keep(suspect, self._fatal)
        elif spoiled:  # No harm yet, but a later step may use what this one stored.
            self._earlier = self._earlier or (suspect if step.inputs else None)
        elif step.inputs and not step.error:
            self._healthy.pop(kind, None)
            self._healthy[kind] = step.inputs
            if len(self._healthy) > _KINDS_OF_BATCH:
                del self._healthy[next(iter(self._healthy))]

    def _note_progress(self, step: RecordedStep, weight_norm: float | None) -> None:
        if (phase := step.phase or ("train" if step.gradients else None)) and not step.error:
            self._done[phase] += 1
        if step.gradients:
            self._trainers = step.entered
            number = self._history[-1].step + 1 if self._history else 0
            # Replicas each differentiate their share of the loss.
            loss, gradient_norm = map(finite_or_none, map(sum, zip(*step.gradients, strict=True)))
            self._history.append(RunUpPoint(number, loss, weight_norm, gradient_norm))

    def _date(self, step: RecordedStep) -> When:
        """For a step that raised, which the dump cannot place. Others it numbers itself."""
        phase = step.phase or ("train" if step.entered & self._trainers else None)
        return When(phase, self._done[phase]) if phase else When()

    def _is_due(self, symptoms: set[Hashable]) -> bool:
        """A symptom that recurs, such as a mask's -Inf, is judged the 1st, 2nd, 4th... time."""
        self._seen.update(symptoms)
        return any(self._seen[symptom].bit_count() == 1 for symptom in symptoms)

    def _keep(self, suspect: _Suspect, error: Any = None, after_fault: bool = False) -> None:
        self._saved, self._earlier = True, None
        self._healthy.clear()
        step = suspect.step
        with Guard("the failing batch could not be saved"):
            ids = step.ids_of_inputs()

            def fails(inputs: list[Any]) -> bool:
                try:
                    tensors = step.rerun(inputs, ids)
                except tf.errors.InvalidArgumentError:
                    if error is None:
                        raise
                    return True
                if error is not None:
                    return False
                if suspect.spoiled_state:
                    return bool(self._metrics.split(step.before.survey()[0])[0])
                return any(any(faults(tensors[key])) for key in suspect.bad_results)

            present = Snapshot(step.before.variables)
            try:
                shows = error or suspect.spoiled_state or suspect.bad_results
                experiment = (
                    find_rows(fails, step.inputs, suspect.healthy)
                    if shows
                    else Experiment("not-run", "harm-is-inside")
                )
            finally:
                present.restore()
            raised = error and describe(error, self._date(step))
            save(self._dump, step, experiment, suspect.history, raised, after_fault=after_fault)


def _kind_of_batch(step: RecordedStep) -> Hashable:
    return tuple(
        (name, *((str(part.dtype), len(part.shape)) for part in batches.parts(value)))
        for name, value in zip(step.names, step.inputs, strict=True)
    )


@contextmanager
def _flushing_on_sigterm(dump: DumpWriter) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    recorder = os.getpid()

    def flush_and_pass_on(number: int, frame: Any) -> None:
        if os.getpid() == recorder:  # A forked data loader would write our buffers again.
            dump.flush()
        if callable(previous):
            previous(number, frame)
        elif previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, flush_and_pass_on)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is flush_and_pass_on:
            signal.signal(signal.SIGTERM, previous)
