"""Plotly figures as plain dicts, which the report and the notebook share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tfdbg_triage.explore.report import LossCurve
from tfdbg_triage.explore.survey import Survey
from tfdbg_triage.model.diagnosis import Facts, When
from tfdbg_triage.model.health import Health
from tfdbg_triage.views.words import counted, printable

RED, BLUE, _AMBER = "#d1434b", "#4a86c5", "#c98a1b"
_WASH = "rgba(128,128,128,0.12)"
_STEPS_BEFORE, _STEPS_AFTER = 12, 6
_MOST_LAYERS = 200
_MOST_POINTS = 1000
_LONGEST_LABEL = 30


@dataclass(frozen=True)
class Chart:
    figure: dict[str, Any] | None
    note: str
    """What was left out of the figure, or why there is none."""


def label_text(text: str) -> str:
    """Plotly reads some tags and links in every label."""
    return escape(printable(text), quote=False)


def make_figure(data: list[dict[str, Any]], height: int, **layout: Any) -> dict[str, Any]:
    margin = {"l": 10, "r": 10, "t": 10, "b": 10}
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    for axis in ("xaxis", "yaxis"):
        layout[axis] = {"automargin": True, **layout.get(axis, {})}
    return {
        "data": data,
        "layout": {"height": height, "margin": margin, "legend": legend, **layout},
    }


def spread(survey: Survey, diagnosis: Facts, fault: int | None) -> Chart:
    steps = survey.steps
    affected = [n for n, step in enumerate(steps) if len(step.layer_codes)]
    if not affected:
        return Chart(None, "No layer is on record as holding a NaN or Inf.")
    centre = next((n for n, s in enumerate(steps) if s.position == fault), affected[0])
    start = max(centre - _STEPS_BEFORE, 0)
    shown = steps[start : max(centre + _STEPS_AFTER, start + _STEPS_BEFORE) + 1]
    rows, row_of, depth = _layer_rows(survey.layers)
    grid: list[list[int | None]] = [[None] * len(shown) for _ in rows]
    for column, step in enumerate(shown):
        for code, count in zip(step.layer_codes.tolist(), step.layer_counts.tolist(), strict=True):
            grid[row_of[code]][column] = (grid[row_of[code]][column] or 0) + count
    one_phase = len({step.when.phase for step in shown}) == 1
    labels = [_step_label(step.when, one_phase) for step in shown]
    hover = [[f"{label_text(row)}<br>{step.when}" for step in shown] for row in rows]
    data: list[dict[str, Any]] = [
        {
            "type": "heatmap",
            "z": grid,
            "text": hover,
            "xgap": 2,
            "ygap": 2,
            "showscale": False,
            "colorscale": [[0, "#f3bcb9"], [0.05, "#e88a8a"], [1, "#dd5a60"]],
            "zmin": 0,
            "hoverongaps": False,
            "texttemplate": "%{z}",
            "textfont": {"size": 10, "color": "#111"},
            "hovertemplate": "%{text}<br>%{z} tensors not finite<extra></extra>",
        }
    ]
    data.insert(
        0,
        {
            "type": "heatmap",
            "z": [[0] * len(shown)] * len(rows),
            "xgap": 2,
            "ygap": 2,
            "showscale": False,
            "colorscale": [[0, _WASH], [1, _WASH]],
            "hoverinfo": "skip",
        },
    )
    shapes = []
    layer = diagnosis.origin and (diagnosis.origin.layer or diagnosis.origin.layer_class)
    if fault is not None and layer and layer in survey.layers:
        x, y = centre - start, row_of[survey.layers.index(layer)]
        box = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        shapes.append({"type": "rect", **box, "line": {"width": 3, "color": BLUE}})
    notes = ["Each cell counts the tensors of a layer, gradients included, that held a NaN or Inf."]
    notes += ["The outlined cell is the origin."] * bool(shapes)
    notes += [f"{len(shown)} of {len(steps):,} steps are shown."] * (len(shown) < len(steps))
    notes += [f"Layers are grouped {counted(depth, 'level')} deep."] * (len(rows) < len(row_of))
    notes += [f"Scroll to see all {len(rows)} layers."] * (len(rows) > 30)
    plain = {
        "ticks": "",
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
        "tickfont": {"size": 11},
    }
    title = f"{shown[0].when.phase} step" if one_phase else "step"
    xaxis = {**plain, **_ticks(labels), "side": "top", "title": {"text": title}}
    yaxis = {**plain, **_ticks(_short_labels(rows)), "autorange": "reversed"}
    figure = make_figure(data, 80 + 19 * len(rows), xaxis=xaxis, yaxis=yaxis, shapes=shapes)
    return Chart(figure, " ".join(notes))


def _ticks(labels: Sequence[str]) -> dict[str, Any]:
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [label_text(label) for label in labels],
    }


def _step_label(when: When, one_phase: bool) -> str:
    number = "?" if when.step is None else str(when.step)
    return number if one_phase else f"{(when.phase or '').replace('validation', 'val')} {number}"


def _layer_rows(names: list[str]) -> tuple[list[str], list[int], int]:
    """Row names, each layer's row, and how many levels of its path that takes."""
    depth = max(name.count("/") for name in names) + 1
    while True:
        groups = ["/".join(name.split("/")[:depth]) for name in names]
        rows = sorted(dict.fromkeys(groups), key=lambda name: name.startswith("("))
        fewer = len({"/".join(name.split("/")[: depth - 1]) for name in names})
        if len(rows) <= _MOST_LAYERS or fewer < _MOST_LAYERS // 20:
            position = {name: n for n, name in enumerate(rows)}
            return rows, [position[group] for group in groups], depth
        depth -= 1


def _short_labels(names: list[str]) -> list[str]:
    """A model's name starts nearly every path, so it tells nothing."""
    inner = [name.partition("/")[2] or name for name in names]
    chosen = inner if len(set(inner)) == len(inner) else names
    return [n if len(n) <= _LONGEST_LABEL else "…" + n[1 - _LONGEST_LABEL :] for n in chosen]


def loss(series: Sequence[LossCurve]) -> Chart:
    if not series:
        return Chart(
            None,
            "No loss values are on record. A capture holds them, as do TensorBoard scalars "
            "in the same folder.",
        )
    data: list[dict[str, Any]] = []
    finite_values: list[float] = []
    for curve in series[:6]:
        name, points = curve.name or "loss", curve.points
        kept = _thin(points)
        finite = [(x, y) for x, y in kept if y is not None and math.isfinite(y)]
        finite_values += [y for _, y in finite]
        data.append(
            {
                "type": "scatter",
                "mode": "lines+markers" if len(kept) < 60 else "lines",
                "name": label_text(name),
                "x": [x for x, _ in finite],
                "y": [y for _, y in finite],
            }
        )
        lost = [x for x, y in points if y is None or not math.isfinite(y)]
        if lost:
            marker = {"symbol": "x", "size": 11, "color": RED}
            data.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": "first not finite",
                    "x": lost[:1],
                    "y": [finite[-1][1] if finite else 0],
                    "marker": marker,
                    "hoverinfo": "x+name",
                }
            )
    steep = bool(finite_values) and 0 < min(finite_values) < max(finite_values) / 1000
    yaxis = {"type": "log" if steep else "linear", "exponentformat": "e"}
    figure = make_figure(
        data, 260, showlegend=True, xaxis={"title": {"text": "step, as logged"}}, yaxis=yaxis
    )
    thinned = any(len(curve.points) > _MOST_POINTS for curve in series)
    return Chart(figure, "Long curves are thinned, except at their end." * thinned)


def history(points: Sequence[tuple[When, Health]], name: str | None) -> Chart:
    phase = points[-1][0].phase if points else None
    counted_points = [
        (w.step, h) for w, h in points if w.phase == phase and h.size and h.zero is not None
    ]
    if not counted_points:
        return Chart(None, "The dump holds no counts of a guilty operand over the steps.")
    kept = _thin(counted_points)
    shares = {
        "zero": (BLUE, "circle", [(h.zero or 0) / (h.size or 1) for _, h in kept]),
        "negative": (_AMBER, "triangle-down", [(h.negative or 0) / (h.size or 1) for _, h in kept]),
        "NaN or Inf": (RED, "x", [((h.nan or 0) + h.inf) / (h.size or 1) for _, h in kept]),
    }
    data = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": label,
            "x": [step for step, _ in kept],
            "y": values,
            "line": {"color": colour},
            "marker": {"symbol": symbol, "size": 8 if len(kept) < 100 else 3},
        }
        for label, (colour, symbol, values) in shares.items()
        if any(values) or label == "zero"
    ]
    xaxis = {"title": {"text": f"{phase} step"}, **({"dtick": 1} if len(kept) < 12 else {})}
    yaxis = {"tickformat": ".0%", "rangemode": "tozero", "title": {"text": "share of its values"}}
    note = f"{printable(name or '')}, in each step up to the fault."
    note += " Earlier steps are thinned." * (len(kept) < len(counted_points))
    return Chart(make_figure(data, 260, showlegend=True, xaxis=xaxis, yaxis=yaxis), note)


def _thin(points: Sequence[Any]) -> list[Any]:
    """The end, where the fault is, is kept whole."""
    tail = _MOST_POINTS // 2
    return (
        [*points[:-tail][:: len(points) // tail + 1], *points[-tail:]]
        if len(points) > _MOST_POINTS
        else list(points)
    )
