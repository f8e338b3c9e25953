"""When a loss scaler's skipped updates are more than finding its scale explains."""

from tfdbg_triage.analysis.origins import Origin
from tfdbg_triage.model.diagnosis import Skips, When

# Each skip halves the scale, which Keras starts at 2**15. After these it is down to 1.
_HALVINGS_TO_ONE = 15
# No scale that anyone starts from needs so many, so a run is beyond saving before it has ended.
_HALVINGS_BEYOND_DOUBT = 64
# A scaler doubles its scale after so many good steps, and may then have to halve it again.
_SHORTEST_GROWTH_INTERVAL, _USUAL_GROWTH_INTERVAL = 10, 2000


def no_scale_cures(origin: Origin) -> bool:
    """Whether the value would be bad at any scale, unlike a gradient that overflowed."""
    op = origin.op
    at_a_pole = op.meaning.partial and op.pole is not None and op.pole.has_zeros
    return not origin.is_blind and (at_a_pole or not (op.backward or op.kind == "multiply"))


class SkipCounter:
    def __init__(self) -> None:
        self._count = self._in_a_row = self._incurable = 0
        self._last = -1
        self._excess = 0.0
        self._first = self._first_in_a_row = self._first_incurable = self._first_excess = When()
        self._beyond_doubt: When | None = None

    def add(self, when: When, incurable: bool = False) -> None:
        """A training step whose update was skipped."""
        number = self._last + 1 if when.step is None else when.step
        applied, self._last = max(number - self._last - 1, 0), number
        self._first = self._first if self._count else when
        self._count += 1
        if applied or not self._in_a_row:
            self._in_a_row, self._first_in_a_row = 0, when
        self._in_a_row += 1
        self._excess = max(self._excess - applied / _SHORTEST_GROWTH_INTERVAL, 0)
        self._first_excess = self._first_excess if self._excess else when
        self._excess += 1
        if self._excess > _HALVINGS_BEYOND_DOUBT:
            self._beyond_doubt = self._beyond_doubt or self._first_excess
        if incurable:
            self._first_incurable = self._first_incurable if self._incurable else when
            self._incurable += 1

    def total(self, steps: int, ended: bool) -> Skips | None:
        """After so many training steps. Until the run has `ended`, the scale may yet be found."""
        if not self._count:
            return None
        since = self._beyond_doubt
        if self._incurable > 1 + steps // _USUAL_GROWTH_INTERVAL:  # The scale can only sink.
            since = self._first_incurable
        elif ended and self._last >= steps - 1 and self._in_a_row > _HALVINGS_TO_ONE:
            since = since or self._first_in_a_row
        return Skips(self._count, steps, since or self._first, harmful=since is not None)
