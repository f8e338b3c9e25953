"""Why an operand held zeros: follow them back to the op that made them."""

from typing import NamedTuple

from tfdbg_triage.model.diagnosis import ZerosFrom
from tfdbg_triage.model.step import Op, Role, Tensor

_NEARBY = 12


class Zeros(NamedTuple):
    reason: ZerosFrom
    maker: Op
    summed: bool = False
    """They were added up on the way, so a whole row or batch was zero."""
    operand: Tensor | None = None
    """For a guard that failed: what it was to keep away from 0."""


def trace_zeros(tensor: Tensor) -> Zeros:
    summed = False
    while True:
        op = tensor.op
        summed |= op.kind in ("sum", "mean", "max")
        with_zeros = [t for t in op.inputs if t.has_zeros]
        computed = [t for t in with_zeros if t.source.op.kind != "constant"]
        if found := _made_by(op, with_zeros, computed):
            summed |= op.kind == "cast" and any(o.kind == "sum" for o in _uncounted_before(op))
            guarded = computed[0] if computed and found[0] in ("epsilon", "floor") else None
            return Zeros(*found, summed, guarded)
        passes = op.meaning.keeps_zero or op.role in (Role.CARRY, Role.GUESS, Role.CONTAINER)
        blind = [t for t in op.inputs[:1] if t.counts is None and t.op.role is not Role.COMPUTE]
        onward = computed or with_zeros or blind
        if not passes or not onward:
            return Zeros("unknown", op, summed)
        tensor = onward[0]


def _made_by(
    op: Op, with_zeros: list[Tensor], computed: list[Tensor]
) -> tuple[ZerosFrom, Op] | None:
    kind = op.kind
    if op.role in (Role.FETCH, Role.OUTSIDE):
        return "data", op
    if op.role is Role.READ:
        return "variable", op
    if kind == "select" or (kind == "cast" and op.inputs and not op.inputs[0].counts):
        before = _uncounted_before(op)
        if any(_is_random(operand) for earlier in before for operand in earlier.inputs):
            return "dropout", op
        masks = any(o.kind in ("compare", "check") or o.role is Role.FETCH for o in before)
        if kind == "cast" and any(o.kind == "compare" for o in before) and _is_of_labels(before):
            return "ignored", op
        if kind == "cast":
            return "mask" if masks else "count", op
        return None if computed else ("mask", op)
    if kind == "cast" and not with_zeros:
        return "narrowing", op
    if kind == "add" and len(with_zeros) == 2 and len(computed) == 1:
        return "epsilon", next(t for t in with_zeros if t not in computed).source.op
    if kind == "one-hot":
        return "label", op
    if kind == "random":
        return "random", op
    if op.meaning.squashes and not op.meaning.keeps_zero:
        return "underflow", op
    if kind == "maximum" and len(with_zeros) == 2 and len(computed) == 1:
        floor = next(t for t in with_zeros if t not in computed)
        if floor.health and floor.health.dtype == "float16" and not _has_negatives(computed[0]):
            return "floor", op
    if kind in ("relu", "maximum"):
        return "relu", op
    if kind in ("subtract", "squared-difference"):
        maker = next((t.source.op for t in op.inputs if t.source.op.meaning.squashes), None)
        if all(t.is_scalar for t in op.inputs) and any(
            t.source.op.kind == "mean" and t.source.op.inputs[0].is_scalar for t in op.inputs
        ):
            return "single", op
        from_one = any(t.is_scalar or t.counts is None for t in op.inputs)
        return ("saturation", maker) if maker and from_one else ("equal", op)
    return None


def _has_negatives(tensor: Tensor) -> bool:
    return bool(tensor.health and tensor.health.negative)


def _is_of_labels(ops: list[Op]) -> bool:
    """Whether a label goes into these integer and boolean ops, and no other input does."""
    given = (t.op.step.inputs.get(t.source) for op in ops for t in op.inputs)
    return {known.role for known in given if known} == {"label"}


def _is_random(tensor: Tensor, depth: int = 3) -> bool:
    """Whether it is a random draw, perhaps scaled and shifted."""
    earlier = tensor.op.inputs if depth else []
    return tensor.op.kind == "random" or any(_is_random(t, depth - 1) for t in earlier)


def _uncounted_before(op: Op) -> list[Op]:
    """The boolean and integer ops that feed `op`'s first operand."""
    found: list[Op] = []
    waiting = op.inputs[:1]
    while waiting and len(found) < _NEARBY:
        tensor = waiting.pop(0)
        if tensor.counts is None and tensor.op.kind != "constant":
            found.append(tensor.op)
            waiting += () if tensor.op.meaning.shape_only else tensor.op.inputs
    return found
