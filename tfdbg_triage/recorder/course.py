"""How the loss has been going, and the last state in which it was calm."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from tfdbg_triage.analysis.growth import find_growth
from tfdbg_triage.model.diagnosis import RunUpPoint, When
from tfdbg_triage.recorder.saving import RUN_UP_STEPS
from tfdbg_triage.recorder.tf.variables import Snapshot

# Few, so that a loss which has settled at a new level soon counts as calm again.
_RECENT = 8
_NOISE = 2


class State(NamedTuple):
    snapshot: Snapshot
    before: When


class Course:
    def __init__(self) -> None:
        self.points: deque[RunUpPoint] = deque(maxlen=RUN_UP_STEPS)
        self.calm: State | None = None
        """At the start of the last stretch whose loss was as usual."""
        self._means: deque[float] = deque(maxlen=_RECENT)

    def add_stretch(self, start: State, end: RunUpPoint, losses: Sequence[float]) -> None:
        self.points.append(end)
        if losses:
            mean = fmean(losses)
            self.calm = start if mean <= self._limit(mean) else self.calm
            self._means.append(mean)

    @property
    def grows(self) -> bool:
        """The last point is the failing step's."""
        return find_growth(list(self.points)[:-1]) is not None

    def last_calm(self, losses: Sequence[float | None]) -> int | None:
        """Among the present stretch's steps, the last whose loss was usual and not yet rising."""
        known = [(at, loss) for at, loss in enumerate(losses) if loss is not None]
        for index in reversed(range(len(known))):
            position, loss = known[index]
            recent = [earlier for _, earlier in known[max(index - _RECENT, 0) : index + 1]]
            limit = self._limit(known[0][1]) if self._means else known[0][1]
            if loss <= min(limit, median(recent)):
                return position
        return None

    def _limit(self, otherwise: float) -> float:
        usual = median(self._means or [otherwise])
        return usual + _NOISE * abs(usual)
