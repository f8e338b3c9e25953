"""The steps before the failure, and whether they show training diverging."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tfdbg_triage.model.capture import Capture
from tfdbg_triage.model.diagnosis import Growth, RunUpPoint, When

# A healthy loss is noisy, but does not climb a thousandfold and stay up.
_GROWTH = 1000
_STEPS_OF_GROWTH = 2


def run_up(capture: Capture | None, when: When | None) -> tuple[RunUpPoint, ...]:
    """Up to and with the failing step, which is `when`."""
    if capture is None or when is None or when.step is None or when.phase != "train":
        return ()
    points = (replace(point, step=when.step + point.step) for point in capture.history)
    return tuple(point for point in points if point.step >= 0)


def find_growth(points: Sequence[RunUpPoint]) -> Growth | None:
    for figure in ("loss", "weight_norm"):
        known = [(p.step, abs(size)) for p in points if (size := getattr(p, figure)) is not None]
        sizes = [size for _, size in known]
        recent = sizes[-_STEPS_OF_GROWTH - 1 :]
        if len(recent) <= _STEPS_OF_GROWTH:
            continue
        # Against the typical early value, which neither one easy batch nor a loss near 0 sets.
        early = sizes[: max(1, len(sizes) // 8)]
        start = max(sorted(early)[len(early) // 2], 1e-3)
        rising = all(before < after for before, after in pairwise(recent))
        if recent[-1] > _GROWTH * start and (rising or min(recent) > _GROWTH * start):
            return Growth(figure, *known[0], *known[-1])
    return None
