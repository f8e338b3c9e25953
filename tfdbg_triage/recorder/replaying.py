"""Going on from a journal's snapshot, to reach the state just before a step."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfdbg_triage.model.diagnosis import RunUpPoint
from tfdbg_triage.recorder.journal import Journal
from tfdbg_triage.recorder.signs import Sign, Signs
from tfdbg_triage.recorder.tf.keras_steps import OneStep
from tfdbg_triage.recorder.tf.owners import LossTracker
from tfdbg_triage.recorder.tf.variables import Snapshot, finite_or_none, handle_id


class Outcome(NamedTuple):
    sign: Sign | None
    loss: float | None = None
    """As the step returned it."""
    weight_norm: float | None = None
    spoiled: frozenset[int] = frozenset()


class Replay:
    def __init__(self, step: OneStep, journal: Journal, signs: Signs, tracker: LossTracker) -> None:
        assert journal.start is not None
        self._step, self._start, self._entries = step, journal.start, journal.entries
        self._last_call = len(journal.entries) - journal.last_call
        self._signs, self._tracker = signs, tracker
        self.points: list[RunUpPoint] = []
        self.is_exact = True
        """Whether each loss so far has been the run's own, bit for bit."""

    def attempt(self, before: Snapshot, batch: Any) -> Outcome:
        try:
            results = self._signs.results(self._step(batch))
        except tf.errors.InvalidArgumentError:
            return Outcome("error")
        spoiled, weight_norm = before.survey()
        state = frozenset(map(handle_id, self._signs.metrics.split(spoiled)[0]))
        return Outcome(self._signs.of(results, spoiled), results.mean_loss, weight_norm, state)

    def to_first_fault(self) -> tuple[int, Snapshot, Outcome]:
        """The first step that fails, or else the last; the state before it; and how it went."""
        self._start.restore()
        stored = None
        for position, entry in enumerate(self._entries):
            before = self._prepare(position)
            mark = self._tracker.mark()
            outcome = self.attempt(before, entry.batch())
            if outcome.sign in ("loss", "error") and position < self._last_call:
                # The run itself got past this step, so none of its training is given up for it.
                self.is_exact = False
                self.points.append(RunUpPoint(entry.when.step or 0))
                before.restore()
                continue
            loss = finite_or_none(self._tracker.mean_since(mark, outcome.loss))
            self.points.append(RunUpPoint(entry.when.step or 0, loss, outcome.weight_norm))
            if outcome.sign and stored:
                # An earlier step spoiled a scalar. It is to blame if undoing that cures this step.
                earlier, its_before, scalars = stored
                before.restore()
                its_before.only(scalars).restore()
                if not self.attempt(before, entry.batch()).sign:
                    self._signs.harmful_scalars = scalars
                    return earlier, its_before, Outcome("state")
            if outcome.sign or position == len(self._entries) - 1:
                return position, before, outcome
            self.is_exact &= entry.loss in (None, outcome.loss)
            if outcome.spoiled and not stored:
                stored = position, before, outcome.spoiled
        raise AssertionError

    def state_before(self, position: int) -> Snapshot:
        self._start.restore()
        for earlier in range(position):
            self._prepare(earlier)
            self._step(self._entries[earlier].batch())
        return self._prepare(position)

    def _prepare(self, position: int) -> Snapshot:
        if changes := self._entries[position].changes:
            changes.restore()
        return Snapshot(self._start.variables)
