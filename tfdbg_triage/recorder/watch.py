"""Training undumped, while keeping enough to go back and dump the one step that fails."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfdbg_triage.analysis.loss_scaling import SkipCounter
from tfdbg_triage.model.capture import Experiment, Watched
from tfdbg_triage.model.diagnosis import RunUpPoint, When
from tfdbg_triage.recorder.course import Course, State
from tfdbg_triage.recorder.experiment import find_rows
from tfdbg_triage.recorder.inspecting import Inspection
from tfdbg_triage.recorder.journal import Fed, Journal
from tfdbg_triage.recorder.outline import find_harm
from tfdbg_triage.recorder.replaying import Outcome, Replay
from tfdbg_triage.recorder.signs import Sign, Signs
from tfdbg_triage.recorder.tf import batches, variables
from tfdbg_triage.recorder.tf.keras_steps import OneStep
from tfdbg_triage.recorder.tf.owners import LossScaler, LossTracker
from tfdbg_triage.recorder.tf.patching import Guard, notify, using_op_callbacks
from tfdbg_triage.recorder.tf.tripwire import Tripwire
from tfdbg_triage.recorder.tf.usage import Usage
from tfdbg_triage.recorder.tf.variables import Census, Snapshot, handle_id

Remedy = Literal["go-back", "skip", "none"]
_MOST_SKIPS_IN_A_ROW = 20
_MOST_KINDS_DUMPED = 6


class Bounds(NamedTuple):
    steps: int
    batch_bytes: int


class Fault(NamedTuple):
    when: When
    dumped: str | None = None
    """The prefix of its dump."""
    skipped: bool = False
    ruined: bool = False
    """The variables could not be put back."""


class Watch:
    """Watches one step function. It adds to `faults`, and is `over` after one not skipped."""

    def __init__(
        self,
        root: Path,
        bounds: Bounds,
        diverged: Callable[[str], bool],
        remedy: Remedy,
        is_graph: bool,
        model: Any = None,
    ) -> None:
        """`diverged` judges a dump, given its prefix.

        With `is_graph`, each use of a variable is seen. Eager ops can read one unseen.
        """
        self._diverged = diverged
        self._root, self._bounds, self._remedy = root, bounds, remedy
        self._is_graph, self._model = is_graph, model
        self._guard = Guard("NanWatch has stopped watching, but training goes on")
        self._census: Census | None = None
        self._usage, self._journal, self._course = Usage(), Journal(), Course()
        self._signs, self._tracker = Signs(model is not None), LossTracker(model)
        self._tripwire: tuple[int, Tripwire] | None = None
        self._scaler: LossScaler | None = None
        self._skips, self._steps, self._was_skipped = SkipCounter(), 0, False
        self._kinds: set[Hashable] = set()
        self._dropped_in_a_row = 0
        self.faults: list[Fault] = []
        self.over = False

    def run(self, step: OneStep, batch: Any, when: When) -> Any:
        kept, size = batch, 0
        with self._guard:
            data = batches.data_of(batch)
            size = sum(map(batches.byte_size, data))
            if any(isinstance(value, np.ndarray) for value in data):  # The program may refill them.
                copies = [v.copy() if isinstance(v, np.ndarray) else v for v in data]
                kept = batches.with_data(batch, copies)
        return self.run_call(step, lambda: step(batch), lambda: ([lambda: kept], size), when)

    def run_call(self, step: OneStep, call: Callable[[], Any], fed: Fed, first: When) -> Any:
        """`call` makes one step or several, of which `step` can make any one again."""
        self._step, journal = step, self._journal
        if self.over or self._guard.failed:
            self._usage.close()
            return call()
        is_first, changes, known = self._census is None, None, len(self._usage.in_steps)
        with self._guard:
            changes = self._begin_call()
        try:
            with self._usage.step():
                outputs = self._first_call(call) if is_first else call()
        except tf.errors.InvalidArgumentError as error:
            with self._guard, using_op_callbacks():
                if journal.add(fed, first, changes, None):
                    self._investigate("error", error)
            raise
        except BaseException:
            self.check()  # No replay could repeat a step that was cut short.
            raise
        with self._guard, using_op_callbacks():
            results = self._signs.results(outputs)
            if journal.add(fed, first, changes, results.mean_loss):
                if find_harm(results):
                    self._investigate("loss")
                elif self._scaler:
                    self._count_skips(self._scaler.skipped())
            steps, size = self._bounds
            is_full = len(journal.entries) >= steps or journal.size >= size
            if is_full or (len(self._usage.in_steps) > known and self._misses_variables()):
                self.check()
        return outputs

    def glance(self) -> None:
        """Catch ruined weights now, where the next step's loss would be too late."""
        if self.over or self._guard.failed or not self._journal.entries:
            return
        with self._guard, using_op_callbacks():
            used = self._usage.in_steps
            if self._tripwire is None or self._tripwire[0] != len(used):
                floats = [
                    v for v in self._watched() if v.dtype.is_floating and handle_id(v) in used
                ]
                # An optimizer's matrices spoil its weights too, and would treble the work.
                trains = self._remedy != "skip" and any(v.trainable for v in floats)
                chosen = [v for v in floats if v.trainable or not trains or len(v.shape) < 2]
                self._tripwire = len(used), Tripwire(chosen)
            if self._tripwire[1].tripped():
                self._survey()

    def check(self) -> None:
        """Look at the state now. If it is sound, the next step takes a new snapshot."""
        start, entries = self._journal.start, self._journal.entries
        if self.over or self._guard.failed or start is None:
            return
        with self._guard, using_op_callbacks():
            if entries:
                weight_norm = self._survey()
                if self.over or self._journal.start is None:
                    return
                mean = self._tracker.mean_since(self._mark, None)
                losses = [e.loss for e in entries if e.loss is not None] if mean is None else [mean]
                end = RunUpPoint(entries[-1].when.step or 0, weight_norm=weight_norm)
                if self._remedy != "none":
                    self._course.add_stretch(State(start, entries[0].when), end, losses)
                self._dropped_in_a_row = 0
            self._journal.turn_page(len(entries))

    def close(self) -> None:
        """Training is over, so a loss scaler that is still skipping never found its scale."""
        with self._guard, using_op_callbacks():
            self._weigh_skips(ended=True)
        self._usage.close()

    def _survey(self) -> float | None:
        """Investigate if the state is harmed. Returns the weights' norm."""
        assert self._journal.start is not None
        spoiled, weight_norm = self._journal.start.only(self._usage.in_steps).survey()
        if self._signs.of(self._signs.results(None), spoiled):
            self._investigate("state")
        return weight_norm

    def _begin_call(self) -> Snapshot | None:
        """Returns the variables that something else has changed since the last call."""
        changed, start = self._usage.changed(), self._journal.start
        if start is None:
            with using_op_callbacks():
                self._journal.start, self._mark = Snapshot(self._watched()), self._tracker.mark()
            return None
        if self._is_graph:
            changed &= self._usage.in_steps
        return Snapshot(start.only(changed).variables) if changed else None

    def _first_call(self, call: Callable[[], Any]) -> Any:
        """It may build the model and the optimizer, whose first values a replay needs."""
        census, start = self._census, self._journal.start
        if census is None or start is None:
            return call()

        def follow(variable: Any) -> None:
            census.add(variable)
            start.add(variable)

        with variables.on_new_variables(follow):
            outputs = call()
        with self._guard, using_op_callbacks():
            self._scaler = LossScaler.among(self._usage.in_steps, self._model)
            self._journal.start = start.only(map(handle_id, self._watched()))
        return outputs

    def _misses_variables(self) -> bool:
        """One whose first value comes from the batch had none before the step."""
        start = self._journal.start
        return start is not None and len(start.variables) < len(self._watched())

    def _watched(self) -> list[Any]:
        # A function may use other variables when it is traced anew; Keras's cannot.
        used = self._usage.in_steps if self._is_graph and self._model is not None else ()
        self._census = self._census or Census()
        return [v for v in self._census() if not used or handle_id(v) in used]

    def _count_skips(self, skipped: bool) -> None:
        """Only a call's last step is seen. If two calls in a row end in a skip, all between did."""
        call = self._journal.entries[-self._journal.last_call :]
        self._steps = (call[-1].when.step or 0) + 1
        for entry in (call if self._was_skipped else call[-1:]) if skipped else ():
            self._skips.add(entry.when)
        self._was_skipped = skipped
        if skipped:
            self._weigh_skips(ended=False)

    def _weigh_skips(self, ended: bool) -> None:
        skips = self._skips.total(self._steps, ended)
        last = self._journal.before(len(self._journal.entries))
        if self.over or skips is None or not skips.harmful or last is None:
            return
        self.over, present = True, Snapshot(self._watched())
        self.faults.append(Fault(skips.since))
        try:
            inspection = self._inspect(last.batch())
            watched = Watched(last.when, "skips", True, skips)
            inspection.save(watched, Experiment("not-run", "harm-is-inside"))
            self.faults[-1] = Fault(skips.since, inspection.dump.prefix)
        finally:
            present.restore()

    def _inspect(self, batch: Any) -> Inspection:
        assert self._census is not None
        return Inspection(self._root, self._census, self._step, batch, self._model is not None)

    def _investigate(self, sign: Sign, error: Any = None) -> None:
        journal, course = self._journal, self._course
        assert journal.start is not None
        last = len(journal.entries) - 1
        self.over = True
        self.faults.append(Fault(journal.entries[last].when, ruined=self._remedy != "none"))
        if not self._kinds:
            what = "a step raised an error" if error else f"the {sign} is not finite"
            notify(f"{what} by {journal.entries[last].when}; replaying {last + 1} steps")
        final, left = Snapshot(journal.start.variables), None
        try:
            replay = Replay(self._step, journal, self._signs, self._tracker)
            position, before, outcome = replay.to_first_fault()
            course.points += replay.points[: position + 1]
            when = journal.entries[position].when
            left = State(before, when)
            if not outcome.sign and (sign == "state" or (not error and journal.last_call > 1)):
                when = When(when.phase)
            self.faults[-1] = Fault(when)
            helps, diverged = not (error or position < last), False
            with Guard("the failing step could not be dumped"):
                watched = Watched(when, sign, outcome.sign is not None)
                helps &= self._record(replay, position, before, outcome, watched, error)
                # A loss may grow for other reasons, so it takes the diagnosis to give up training.
                if course.grows and (dumped := self.faults[-1].dumped) and self._diverged(dumped):
                    calm = self._calm_state(replay, position) if self._remedy != "none" else None
                    left, helps, diverged = calm or left, False, calm is not None
            self._dropped_in_a_row = 1 if position else self._dropped_in_a_row + 1
            if self._remedy == "skip" and helps and self._dropped_in_a_row <= _MOST_SKIPS_IN_A_ROW:
                self.faults[-1], self.over = self.faults[-1]._replace(skipped=True), False
                course.points.pop()
            if self._remedy != "none":
                notify(_what_was_done(left.before, not self.over, diverged, replay.is_exact))
            journal.turn_page(position)
        finally:
            self._leave(final, left)

    def _calm_state(self, replay: Replay, position: int) -> State | None:
        calm = self._course.last_calm([point.loss for point in replay.points[:position]])
        if calm is None:
            return self._course.calm
        return State(replay.state_before(calm), self._journal.entries[calm].when)

    def _leave(self, final: Snapshot, left: State | None) -> None:
        """What the steps never use stays as the program left it."""
        final.restore()
        if left and self._remedy != "none":
            used = self._usage.in_steps  # A first step that raised has shown none.
            (restored := left.snapshot.only(used) if used else left.snapshot).restore()
            if restored.survey()[1] is None:  # Something else had spoiled them before the step.
                self.faults[-1] = self.faults[-1]._replace(ruined=True)
            if self.over and self._model is not None:  # Its History should still show the NaN.
                metrics = self._signs.metrics.split(final.variables)[1]
                final.only(map(handle_id, metrics)).restore()

    def _record(
        self,
        replay: Replay,
        position: int,
        before: Snapshot,
        outcome: Outcome,
        watched: Watched,
        error: Any,
    ) -> bool:
        """Dump the first fault of each kind. Returns whether another batch could do better."""
        batch, previous = self._journal.entries[position].batch(), self._journal.before(position)
        arrays = batches.float_arrays(batches.data_of(batch))
        finite = tuple(np.isfinite(array).all() for array in arrays)
        kind = outcome.sign, outcome.spoiled, finite, self._course.grows
        if self._remedy == "skip" and (
            kind in self._kinds or len(self._kinds) >= _MOST_KINDS_DUMPED
        ):
            return True
        self._kinds.add(kind)

        def fails(inputs: list[Any]) -> bool:
            before.restore()
            return replay.attempt(before, batches.with_data(batch, inputs)).sign is not None

        before.restore()
        inspection, experiment = self._inspect(batch), Experiment("not-reproduced")
        self.faults[-1] = self.faults[-1]._replace(dumped=inspection.dump.prefix)
        if watched.replayed:
            healthy = previous and batches.data_of(previous.batch())
            experiment = find_rows(fails, batches.data_of(batch), healthy)
        inspection.save(watched, experiment, list(self._course.points) * watched.replayed, error)
        return experiment.outcome != "any-batch"


def _what_was_done(before: When, skipped: bool, diverged: bool, is_exact: bool) -> str:
    done = (
        f"skipped the batch of {before}"
        if skipped
        else f"the variables are back as they were before {before}"
        + ", when the loss had not yet taken off" * diverged
    )
    return done + (
        "; the values are a replay's, which differs from the run, as with unseeded random ops"
        * (not is_exact)
    )
