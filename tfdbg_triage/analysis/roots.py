"""Why an operand was empty, negative or huge: follow that back to what the user controls."""

from collections.abc import Callable, Iterator

from tfdbg_triage.model.step import HANDS_ON, Op, Role, Tensor

_FURTHEST = 64


def _back_through(tensor: Tensor, passes: Callable[[Op, Tensor], object]) -> Iterator[Tensor]:
    """It and the tensors behind it, nearest first, along the edges that `passes` allows."""
    found = [tensor]
    for current in found:
        yield current
        op = current.op
        onward = (t for t in op.inputs if t not in found and (op.role in HANDS_ON or passes(op, t)))
        found += onward if len(found) < _FURTHEST else ()


def _is_empty(tensor: Tensor) -> bool:
    return tensor.health is not None and tensor.health.size == 0


def emptied_by(tensor: Tensor) -> Op | None:
    """A window that found no room in values that were there."""
    for earlier in _back_through(tensor, lambda op, operand: _is_empty(operand)):
        op = earlier.op
        has_window = op.kind in ("max-pool", "pool", "product") and not op.backward
        if (
            has_window
            and _is_empty(earlier)
            and all(t.counts and not _is_empty(t) for t in op.inputs)
        ):
            return op
    return None


def wrapped_in(tensor: Tensor) -> Tensor | None:
    """The first integer result that overflowed, among those that gave `tensor` its sign."""

    def passes(op: Op, operand: Tensor) -> bool:
        return op.meaning.keeps_sign and (operand.health is None or bool(operand.health.negative))

    wrapped = [t for t in _back_through(tensor, passes) if t.detail and t.detail.wrapped]
    return min((t.source for t in wrapped), key=lambda t: t.op.order, default=None)


def stepped_below_zero(tensor: Tensor) -> Op | None:
    """The read of a trained variable, if that alone makes `tensor` negative."""

    def is_negative(operand: Tensor) -> bool:
        return bool(operand.health and operand.health.negative)

    def passes(op: Op, operand: Tensor) -> bool:
        hidden = any(t.counts is None for t in op.inputs) and not op.meaning.moves
        return (
            op.meaning.keeps_sign
            and op.role is Role.COMPUTE
            and is_negative(operand)
            and not hidden
        )

    if not is_negative(tensor):
        return None
    behind = [t.op for t in _back_through(tensor, passes)]
    ends = [
        op for op in behind if op.role not in HANDS_ON and not any(passes(op, t) for t in op.inputs)
    ]
    if len(ends) != 1 or ends[0].role is not Role.READ:
        return None
    is_trained = any(op.variable == ends[0].variable for op in ends[0].step.writes)
    return ends[0] if is_trained else None


def lowest_float_in(operands: list[Tensor]) -> Op | None:
    """A constant at about the limit of its dtype, whose size reaches one of `operands`."""

    def is_extreme(tensor: Tensor) -> bool:
        detail = tensor.detail or tensor.source.detail
        return bool(detail and detail.extreme)

    for operand in filter(is_extreme, operands):
        for earlier in _back_through(operand, lambda op, tensor: is_extreme(tensor)):
            if earlier.op.kind == "constant":
                return earlier.op
    return None


def floor_over_no_spread(divisor: Tensor) -> Op | None:
    """`maximum(sqrt(variance), epsilon)`, where a variance that the program holds has a zero."""

    def passes(op: Op, operand: Tensor) -> bool:
        return operand.has_zeros and (op.meaning.keeps_zero or op is divisor.source.op)

    if divisor.source.op.kind not in ("maximum", "add"):
        return None
    behind = [tensor.op for tensor in _back_through(divisor, passes)]
    is_stored = behind[-1].kind == "constant" or behind[-1].role in (Role.READ, Role.OUTSIDE)
    is_stored &= not any(t in t.op.step.inputs for op in behind for t in op.outputs)
    return divisor.source.op if is_stored and any(op.kind == "sqrt" for op in behind) else None
