"""Training undumped, while keeping enough to go back and dump the one step that fails."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfdbg_triage.analysis.loss_scaling import SkipCounter
from tfdbg_triage.model.capture import Experiment, Watched
from tfdbg_triage.model.diagnosis import RunUpPoint, When
from tfdbg_triage.recorder.experiment import find_rows
from tfdbg_triage.recorder.outline import Results, find_harm
from tfdbg_triage.recorder.saving import RUN_UP_STEPS, describe, save
from tfdbg_triage.recorder.tf import batches, variables
from tfdbg_triage.recorder.tf.dumping import DumpWriter
from tfdbg_triage.recorder.tf.keras_steps import OneStep
from tfdbg_triage.recorder.tf.owners import LossScaler, MetricVariables
from tfdbg_triage.recorder.tf.patching import Guard, notify, using_op_callbacks
from tfdbg_triage.recorder.tf.step import RecordedStep
from tfdbg_triage.recorder.tf.stepping import Stepper
from tfdbg_triage.recorder.tf.variables import Census, Snapshot, finite_or_none, handle_id

Sign = Literal["loss", "state", "error"]
Fed = Callable[[], tuple[list[Callable[[], Any]], int]]
"""After a call: a getter for each batch that it took, and their size in bytes."""


@dataclass(frozen=True, slots=True)
class _Kept:
    get: Callable[[], Any]
    first_of_call: When
    offset: int
    rates: list[Any]
    """Callbacks change the learning rate between steps, where no replay would."""

    @property
    def batch(self) -> Any:
        return self.get()

    @property
    def when(self) -> When:
        first = self.first_of_call
        batch = None if first.batch is None else first.batch + self.offset
        return When(first.phase, (first.step or 0) + self.offset, first.epoch, batch)


@dataclass(frozen=True)
class _Outcome:
    symptom: Sign | None
    loss: float | None = None
    weight_norm: float | None = None
    spoiled: frozenset[int] = frozenset()


class Watch:
    """Watches one step function. `failed` is set, and `dumped` if possible, once it has failed."""

    def __init__(self, root: Path, every: int, max_bytes: int, model: Any = None) -> None:
        self._root, self._every, self._max_bytes = root, every, max_bytes
        self._model = model
        self._guard = Guard("NanWatch has stopped watching, but training goes on")
        self._census: Census | None = None
        self._used: set[int] | None = None
        self._snapshot: Snapshot | None = None
        self._rates: list[Any] = []
        self._rates_before: list[Any] = []
        self._last_call = 0
        self._kept: list[_Kept] = []
        self._bytes = 0
        self._harmful_scalars: frozenset[int] = frozenset()
        self._metrics = MetricVariables()
        self._scaler: LossScaler | None = None
        self._skips, self._steps, self._was_skipped = SkipCounter(), 0, False
        self._before_snapshot: _Kept | None = None
        self._history: deque[RunUpPoint] = deque(maxlen=RUN_UP_STEPS)
        self.failed = False
        self.dumped: str | None = None
        """The prefix of the dump."""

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
        self._step = step
        if self.failed or self._guard.failed:
            return call()
        is_first = self._census is None
        with self._guard:
            if self._snapshot is None:
                self._snapshot = Snapshot(self._watched())
                self._rates = [v for v in self._snapshot.variables if "learning_rate" in v.name]
            self._rates_before = [variables.read(rate) for rate in self._rates]
        try:
            outputs = self._first_call(call) if is_first else call()
        except tf.errors.InvalidArgumentError as error:
            with self._guard:
                if self._keep(fed, first):
                    self._investigate("error", error)
            raise
        with self._guard:
            if self._keep(fed, first):
                if find_harm(Results(outputs)):
                    self._investigate("loss")
                elif self._scaler:
                    self._count_skips(self._scaler.skipped())
            is_full = len(self._kept) >= self._every or self._bytes >= self._max_bytes
            if is_full or (is_first and self._misses_variables()):
                self.check()
        return outputs

    def check(self) -> None:
        """Look at the state now. If it is sound, the next step takes a new snapshot."""
        if self.failed or self._snapshot is None or not self._kept:
            return
        with self._guard:
            spoiled, weight_norm = self._snapshot.survey()
            if self._harm_from(None, spoiled):
                self._investigate("state")
                return
            last = self._kept[-1]
            self._history.append(RunUpPoint(last.when.step or 0, weight_norm=weight_norm))
            self._snapshot, self._kept, self._bytes = None, [], 0
            self._before_snapshot = _Kept(lambda batch=last.batch: batch, last.when, 0, [])  # type: ignore[misc]

    def finish(self) -> None:
        """Training is over, so a loss scaler that is still skipping never found its scale."""
        with self._guard:
            self._weigh_skips(ended=True)

    def _count_skips(self, skipped: bool) -> None:
        """Only a call's last step is seen. If two calls in a row end in a skip, all between did."""
        call = self._kept[-self._last_call :]
        self._steps = (call[-1].when.step or 0) + 1
        for kept in (call if self._was_skipped else call[-1:]) if skipped else ():
            self._skips.add(kept.when)
        self._was_skipped = skipped
        if skipped:
            self._weigh_skips(ended=False)

    def _weigh_skips(self, ended: bool) -> None:
        skips, last = (
            self._skips.total(self._steps, ended),
            self._kept[-1] if self._kept else self._before_snapshot,
        )
        if self.failed or skips is None or not skips.harmful or last is None:
            return
        self.failed, present = True, Snapshot(self._watched())
        try:
            dump, step, _ = self._dump_step(last.batch)
            save(
                dump,
                step,
                Experiment("not-run", "harm-is-inside"),
                (),
                None,
                Watched(last.when, "skips", True, skips),
            )
        finally:
            present.restore()

    def _keep(self, fed: Fed, first: When) -> int:
        getters, size = fed()
        self._bytes += size
        self._last_call = len(getters)
        self._kept += [_Kept(get, first, at, self._rates_before) for at, get in enumerate(getters)]
        return len(getters)

    def _first_call(self, call: Callable[[], Any]) -> Any:
        """It may build the model and the optimizer, whose first values a replay needs."""
        census, snapshot = self._census, self._snapshot
        if census is None or snapshot is None:
            return call()

        def follow(variable: Any) -> None:
            census.add(variable)
            snapshot.add(variable)

        with variables.on_new_variables(follow), variables.noting_use() as used:
            outputs = call()
        with self._guard:
            self._scaler = LossScaler.among(used, self._model)
        # Python code may use other variables in other steps; a Keras graph cannot.
        if self._model is not None and not self._model.run_eagerly:
            self._used, self._snapshot = used, snapshot.only(used)
        self._rates += [
            v for v in snapshot.variables if "learning_rate" in v.name and not self._rates
        ]
        return outputs

    def _misses_variables(self) -> bool:
        """One whose first value comes from the batch had none before the step."""
        held = self._snapshot.variables if self._snapshot else []
        return len(held) < len(self._watched())

    def _watched(self) -> list[Any]:
        self._census = self._census or Census()
        return [v for v in self._census() if not self._used or handle_id(v) in self._used]

    def _attempt(self, before: Snapshot, batch: Any) -> _Outcome:
        try:
            outputs = self._step(batch)
        except tf.errors.InvalidArgumentError:
            return _Outcome("error")
        spoiled, weight_norm = before.survey()
        loss = Results(outputs).loss
        return _Outcome(
            self._harm_from(outputs, spoiled),
            None if loss is None else float(loss.mean()),
            weight_norm,
            frozenset(map(handle_id, self._metrics.split(spoiled)[0])),
        )

    def _harm_from(self, outputs: Any, spoiled: list[Any]) -> Sign | None:
        state, metrics = self._metrics.split(spoiled)
        # A lone number, such as a running total, counts as a metric until a step is seen to use it.
        totals = [
            v
            for v in state
            if not (v.trainable or v.shape.rank or handle_id(v) in self._harmful_scalars)
        ]
        state = [v for v in state if all(v is not total for total in totals)]
        kinds = {harm.kind for harm in find_harm(Results(outputs), state, [*metrics, *totals])}
        return "loss" if kinds - {"variable"} else "state" if kinds else None

    def _replay(self, watched: list[Any]) -> tuple[int, Snapshot, _Outcome]:
        """Go on from the snapshot to the first step that fails, or else the last."""
        stored = None
        for position, kept in enumerate(self._kept):
            for rate, value in zip(self._rates, () if kept.offset else kept.rates, strict=False):
                variables.write(rate, value)
            if self._model is not None:
                self._model.reset_metrics()  # Its logs are otherwise the epoch's running means.
            before = Snapshot(watched)
            outcome = self._attempt(before, kept.batch)
            loss = finite_or_none(outcome.loss)
            self._history.append(RunUpPoint(kept.when.step or 0, loss, outcome.weight_norm))
            if outcome.symptom and stored:
                # An earlier step spoiled a scalar. It is to blame if undoing that cures this step.
                earlier, its_before, scalars = stored
                before.restore()
                its_before.only(scalars).restore()
                if not self._attempt(before, kept.batch).symptom:
                    self._harmful_scalars = scalars
                    return earlier, its_before, _Outcome("state")
            if outcome.symptom or kept is self._kept[-1]:
                return position, before, outcome
            if outcome.spoiled and not stored:
                stored = position, before, outcome.spoiled
        raise AssertionError

    def _investigate(self, symptom: Sign, error: Any = None) -> None:
        assert self._snapshot is not None
        self.failed = True
        last = len(self._kept) - 1
        what = "a step raised an error" if error else f"the {symptom} is not finite"
        notify(f"{what} by {self._kept[last].when}; replaying {last + 1} steps")
        watched = self._snapshot.variables
        final = Snapshot(watched)
        left = final  # What the program is left with, should anything below go wrong.
        try:
            self._snapshot.restore()
            position, before, outcome = self._replay(watched)
            # The run's own loss was finite until its last step, so an earlier one is news.
            replayed = outcome.symptom == "state" or (
                outcome.symptom is not None and (position == last or self._last_call > 1)
            )
            position = position if replayed else last
            when = self._kept[position].when
            if not replayed and (symptom == "state" or (not error and self._last_call > 1)):
                when = When(when.phase)
            self._record(position, before, Watched(when, symptom, replayed), error)
            left = before
        finally:
            left.restore()
            self._snapshot, self._kept = None, []
        if self._model is not None:  # Its History should still show the NaN.
            with variables.noting_use() as metrics:
                self._model.reset_metrics()
            final.only(metrics).restore()

    def _record(self, position: int, before: Snapshot, watched: Watched, error: Any) -> None:
        batch = self._kept[position].batch
        previous = self._kept[position - 1] if position else self._before_snapshot

        def fails(inputs: list[Any]) -> bool:
            before.restore()
            return self._attempt(before, batches.with_data(batch, inputs)).symptom is not None

        before.restore()
        dump, step, raised = self._dump_step(batch)
        experiment = Experiment("not-reproduced")
        if watched.replayed:
            healthy = None if previous is None else batches.data_of(previous.batch)
            experiment = find_rows(fails, batches.data_of(batch), healthy)
        history = [
            p for p in self._history if watched.replayed and p.step <= (watched.when.step or 0)
        ]
        error = error or raised
        save(dump, step, experiment, history, error and describe(error, watched.when), watched)

    def _dump_step(self, batch: Any) -> tuple[DumpWriter, RecordedStep, Any]:
        dump, stepper, raised = DumpWriter(self._root), Stepper(self._census), None
        self.dumped = dump.prefix
        # Keras fetches its batches, and the dump shows bad data at the op that delivers it.
        is_fetched = self._model is not None
        shared = batches.is_shared_out(batch)
        source = iter(tf.data.Dataset.from_tensors(batch)) if is_fetched and not shared else None
        with dump.recording(), stepper.following(), stepper.uncut():
            batch = next(source) if source else batch
            with using_op_callbacks():
                stepper.step.feed(batch, "iterator" if is_fetched else "arguments")
            try:
                self._step(batch)
            except tf.errors.OpError as error:
                raised = error
        stepper.step.end()
        return dump, stepper.step, raised
