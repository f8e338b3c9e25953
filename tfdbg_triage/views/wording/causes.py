"""Fill in a rule's sentences from what it found."""

import math
from dataclasses import replace

from tfdbg_triage.analysis.causes import BY_NAME
from tfdbg_triage.model.diagnosis import Cause, Grounds, Growth, Upstream
from tfdbg_triage.model.health import Health
from tfdbg_triage.model.ops import meaning_of
from tfdbg_triage.views.words import counted, listing

_UPSTREAM = {
    "dropout": "The zeros come from Dropout ({where}), which can drop every value of a row.",
    "label": "A label outside 0 to depth-1 was one-hot encoded to all zeros ({where}).",
    "underflow": "The {op} before it ({where}) underflowed to exactly 0: its input is extreme.",
    "saturation": "The {op} before it ({where}) saturated at exactly 1: its input is extreme.",
    "relu": "The zeros come from a {op} ({where}) whose inputs were not positive.",
    "equal": "The zeros are differences between equal values ({where}).",
    "data": "The zeros are in the batch itself.",
    "narrowing": "The cast to float16 ({where}) rounded small values to 0.",
    "epsilon": "The constant added to guard it ({where}) is itself 0 in this dtype.",
    "variable": "The zeros come from a variable ({where}).",
    "count": "The zero is a count or a step number ({where}).",
    "past-a-where": "tf.where keeps it out of the loss, but not out of the gradient: 0 times NaN "
    "is NaN.",
    "floor": "The floor given to {op} ({where}) is 0 in float16, which holds nothing below 6e-8.",
    "random": "A uniform random draw ({where}) can be exactly 0, if only once in millions.",
    "emptied": "{op} in {layer} left none: its window is wider than what it was given.",
    "wrapped": "The {op} before it ({where}) overflowed {dtype}, which wraps around in silence.",
    "stepped": "The negative values are those of a variable ({where}) that training updates.",
    "constant-column": "The divisor is only an epsilon ({where}) where the stored variance is 0, "
    "as adapt() finds it for a column that never varies.",
    "lowest-float": "A constant ({where}) is near the limit of {dtype}, as a mask of its lowest "
    "value is, and leaves no room for a sum.",
    "infinity": "The infinity comes from {maker}.",
    "float16": "This part of the model runs in float16.",
}


def worded_cause(cause: Cause) -> Cause:
    if (grounds := cause.grounds) is None:
        return cause
    rule, words = BY_NAME[grounds.rule], _words(grounds)
    return replace(
        cause,
        explanation=rule.explanation.format_map(words),
        fix=rule.fix.format_map(words) or None,
        upstream=_upstream(grounds.upstream) if grounds.upstream else None,
        chain=tuple(filter(None, map(_upstream, grounds.behind))),
    )


def _upstream(found: Upstream) -> str | None:
    where = found.op_name or (f"line {found.line}" if found.line else "eager")
    maker = " ".join(filter(None, [found.op_type, found.op_name]))
    words = {"op": found.op_type, "layer": found.layer or where, "dtype": found.dtype}
    return _UPSTREAM.get(found.reason, "").format(where=where, maker=maker, **words) or None


def _words(grounds: Grounds) -> dict[str, object]:
    """Those that a rule's sentences may use."""
    result, pole = grounds.result or Health(finite=False), grounds.operand or Health(finite=True)
    dtype, rows = result.dtype or "its dtype", "In this batch"
    if pole.zero is None or pole.size is None:
        zeros = "is zero somewhere (inferred: the dump does not count its zeros)"
    elif pole.size == 1:
        zeros = "is zero"
    else:
        zeros = f"has {counted(pole.zero, 'zero')} among {pole.size:,} values"
        rows = f"In {pole.zero:,} of the {pole.size:,} rows"
    return {
        "op": grounds.op_type,
        "forward": grounds.forward_type,
        "dtype": dtype,
        "fault": result.fault,
        "zeros": zeros,
        "rows": rows,
        "quotient": "0 / 0" if result.nan else "x / 0" if result.inf else "Division by zero",
        "negatives": counted(pole.negative, "negative value")
        if pole.negative
        else "a negative value",
        "largest": {"float16": "65504", "float64": "1.8e308"}.get(dtype, "3.4e38"),
        "exp_limit": {"float16": 11, "float64": 709}.get(dtype, 88),
        "epsilon": "1e-4" if grounds.narrow else "1e-7",
        # The slope of a division has the divisor's square in it, which must fit as well.
        "floor": "1e-2" if grounds.narrow else "1e-7",
        "mask": "-1e4" if grounds.narrow else "-1e9",
        "columns": _columns(grounds),
        "clip": _clip(grounds.forward_type, dtype),
        "growth": grounds.growth and _growth(grounds.growth),
        "last_class": (grounds.classes or 0) - 1,
    }


def _columns(grounds: Grounds) -> str:
    names = [f"'{name}'" for name in grounds.column_names] or list(map(str, grounds.columns))
    return f"column{'s' * (len(names) > 1)} {listing(names)}"


def _clip(op_type: str, dtype: str) -> str:
    if (domain := meaning_of(op_type).domain) is None:
        return f"see the documentation of tf.raw_ops.{op_type}"
    low, high = domain
    margin = {"float16": "1e-3", "bfloat16": "1e-2"}.get(dtype, "1e-6")  # 1 + margin is not 1.
    if high == math.inf:
        return f"tf.maximum(x, {low} + {margin})"
    return f"tf.clip_by_value(x, {low} + {margin}, {high} - {margin})"


def _growth(growth: Growth) -> str:
    if growth.figure == "activation":
        rate = f", at a learning rate of {growth.learning_rate:.3g}" if growth.learning_rate else ""
        return (
            f"from {growth.first:.3g} at step {growth.first_step} to {growth.last:.3g} at step "
            f"{growth.last_step}{rate}, first in {growth.layer}"
        )
    name = "the loss" if growth.figure == "loss" else "the weights' norm"
    return (
        f"{name} grew from {growth.first:.3g} at step {growth.first_step} "
        f"to {growth.last:.3g} at step {growth.last_step}"
    )
