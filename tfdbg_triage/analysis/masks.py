"""Tell an infinity that the program put there on purpose, as a mask or a bound, from a fault."""

from tfdbg_triage.model.health import HAS_INF, HAS_NAN, HAS_NEG_INF
from tfdbg_triage.model.step import Role, Tensor
from tfdbg_triage.model.unknowns import surely_made

_MOST_RESHAPES = 3


def looks_deliberate(tensor: Tensor) -> bool:
    """A lone constant, or a tensor of nothing but Inf and zero."""
    health, constant = tensor.health, tensor.op.kind == "constant"
    if health is None or health.size is None:
        return constant
    if health.size == 1:
        return not health.nan or constant
    return not (health.nan or health.negative or health.positive)


def keeps_mask(result: Tensor) -> bool:
    op = result.op
    if op.role is not Role.COMPUTE or op.meaning.moves or op.kind == "cast":
        return True
    one_kind = not result.bad & HAS_NAN and result.bad != HAS_INF
    return one_kind and op.meaning.keeps_mask and not surely_made(result)


def takes_a_bound(result: Tensor) -> bool:
    """Whether an unrecorded operand that made this result is a Python constant such as -inf."""
    op = result.op
    if op.kind == "fill":
        return True
    if result.bad & HAS_NAN:
        return False
    if op.kind == "add":
        return result.bad == HAS_NEG_INF
    makers = (operand.source.op for operand in op.inputs if operand.counts is not None)
    from_constants = all(maker.kind in ("fill", "like", "constant") for maker in makers)
    scales = op.meaning.keeps_mask and op.kind != "divide" and from_constants
    return op.meaning.bounds or (scales and looks_deliberate(result))


def is_additive_mask(result: Tensor) -> bool:
    """`scores + log(mask)`, with a mask that was cast from booleans."""
    is_log = result.op.kind == "log" and len(result.op.inputs) == 1
    if not is_log or result.bad != HAS_NEG_INF or not looks_deliberate(result):
        return False
    tensors, readers = [result], []
    for _ in range(_MOST_RESHAPES):
        readers = [op for tensor in tensors for op in tensor.readers() if not op.backward]
        if not readers or not all(op.meaning.moves and op.outputs for op in readers):
            break
        tensors = [op.outputs[0] for op in readers]
    return bool(readers) and all(op.kind == "add" for op in readers)
