"""The steps before the failure, and whether they show training diverging."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tfdbg_triage.model.capture import Capture
from tfdbg_triage.model.diagnosis import Growth, RunUpPoint, When
from tfdbg_triage.model.watching import Series

# A healthy loss is noisy, but does not climb a thousandfold and stay up.
_GROWTH = 1000
_STEPS_OF_GROWTH = 2
# Early training may make a layer some times larger. Few get this far, or so near their limit.
_CREEP, _NEAR = 100, 32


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


def find_creep(capture: Capture | None, layer: str | None, limit: float) -> Growth | None:
    """Whether `layer` had been growing towards `limit`, though the loss may never have shown it."""
    if capture is None or capture.log is None or layer is None:
        return None
    series = [each for each in capture.log.magnitudes if len(each.steps) > _STEPS_OF_GROWTH]
    sizes = [each for each in series if each.figure == "activation" and each.values[0] > 0]
    rose = {each.layer: each for each in sizes if each.values[-2:].min() > _CREEP * each.values[0]}
    if layer not in rose or rose[layer].values[-2:].max() < limit / _NEAR:
        return None
    first = min(rose.values(), key=_risen_by)
    rates = next((each.values for each in series if each.figure == "learning_rate"), None)
    own = rose[layer]
    return Growth(
        "activation", int(own.steps[0]), float(own.values[0]), int(own.steps[-1]),
        float(own.values[-1]), first.layer, None if rates is None else float(rates[-1]),
    )  # fmt: skip


def _risen_by(series: Series) -> tuple[int, float]:
    """The step by which it had risen, and among equals, the more so the earlier."""
    factors = series.values / series.values[0]
    position = int((factors > _CREEP).argmax())
    return int(series.steps[position]), -float(factors[position])
