"""Follow a NaN past `argmax`, a cast to integers or a threshold, which disguise it as an answer."""

from collections.abc import Iterator

from tfdbg_triage.analysis.lineage import Lineages
from tfdbg_triage.model.health import HAS_NAN, HAS_UNSPECIFIED
from tfdbg_triage.model.step import Op, Role, Step, Tensor


def decided_by_bad_values(
    step: Step, lineages: Lineages
) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each bad tensor that was so turned, with its path to each loss, variable and output."""
    bad = [t for t, lineage in lineages.of.items() if t.bad and not lineage.planted]
    deciding = [(t, op) for t in bad for op in t.consumers if op.step is step and _decides(op, t)]
    if not deciding:
        return
    # A program that tests a value for NaN is dealing with it.
    tested = {lineages.of[t].origin for t in bad if any(op.kind == "check" for op in t.consumers)}
    came_from: dict[Tensor, Tensor | None] = {}
    for tensor, op in deciding:
        if lineages.of[tensor].origin not in tested:
            for end in _follow(op, came_from):
                path = [end]
                while (earlier := came_from[path[-1]]) is not None:
                    path.append(earlier)
                yield tensor, tuple(reversed(path))


def _decides(op: Op, operand: Tensor) -> bool:
    if op.backward or op.role is not Role.COMPUTE or not op.outputs:
        return False
    result = op.outputs[-1]
    if op.kind == "cast":
        return result.counts is None and not (result.is_complex or op.step.lacks.tensors)
    # An infinity has its place in an order; a test of one number only steers the program.
    ranks = op.kind == "decide" or (op.kind == "compare" and not operand.is_scalar)
    return ranks and bool(operand.bad & (HAS_NAN | HAS_UNSPECIFIED))


def _follow(decision: Op, came_from: dict[Tensor, Tensor | None]) -> Iterator[Tensor]:
    step, waiting = decision.step, decision.outputs[-1:]
    came_from.setdefault(waiting[0], None)
    for tensor in waiting:
        if tensor in step.outputs or tensor in step.losses or tensor is tensor.op.state:
            yield tensor
            continue
        for op in tensor.consumers:
            if op.step is step and _passes_on(op, tensor, decision):
                fresh = [result for result in op.results if result not in came_from]
                came_from.update(dict.fromkeys(fresh, tensor))
                waiting += fresh


def _passes_on(op: Op, tensor: Tensor, decision: Op) -> bool:
    if op.backward or op.meaning.shape_only or op.role is Role.FETCH:
        return False
    is_first = op.inputs[0] is tensor
    if (op.kind == "select" and not is_first) or (op.meaning.gathers and is_first):
        return False  # These may leave out just the rows that were wrong.
    if decision.kind == "compare":
        # A comparison is false for NaN, which is how programs mask it. Only the answer counts.
        masks = op.kind in ("select", "multiply") or op.meaning.gathers or op.meaning.reduces
        return not masks and op.role is not Role.WRITE
    return True
