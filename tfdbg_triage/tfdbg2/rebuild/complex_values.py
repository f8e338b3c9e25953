"""Find the complex tensors. A dump has no dtypes, and no health for these."""

from collections.abc import Iterator, Sequence

from tfdbg_triage.model.building import PASSES_TAINT
from tfdbg_triage.model.ops import types_where
from tfdbg_triage.model.step import HANDS_ON, Op, Role, Step, Tensor
from tfdbg_triage.tfdbg2.reading import Reading

_COMPLEX_TYPES = types_where(lambda meaning: meaning.kind in ("to-complex", "from-complex"))


def uses_complex(reading: Reading) -> bool:
    graphs = reading.program.graphs.by_id.values()
    in_graphs = any(not graph.types.isdisjoint(_COMPLEX_TYPES) for graph in graphs)
    return in_graphs or any(site.op_type in _COMPLEX_TYPES for site in reading.sites)


def mark_complex(ops: Sequence[Op]) -> None:
    """Also lets them carry on whatever went into them that was not finite."""
    found = [tensor for op in ops if op.kind == "to-complex" for tensor in op.outputs]
    found += [tensor for op in ops if op.kind == "from-complex" for tensor in op.inputs[:1]]
    for tensor in found:
        if not tensor.is_complex and tensor.counts is None:
            tensor.is_complex = True
            for op in (tensor.op, *tensor.consumers):
                group = _of_one_dtype(op)
                found += group if tensor in group else ()
    for op in ops if found else ():
        if any(operand.suspect for operand in op.inputs):
            for tensor in op.results:
                passes = op.role in PASSES_TAINT and not (tensor.counts or tensor.not_float)
                tensor.tainted |= tensor.is_complex or passes


def _of_one_dtype(op: Op) -> list[Tensor]:
    if op.role in HANDS_ON:
        return [*op.inputs, *op.outputs] if len(op.inputs) == 1 else []
    if op.role is Role.READ:
        return [op.inputs[0], *op.outputs]
    if op.role is Role.CONTAINER:
        return []
    return [] if op.meaning.floats is None else [*op.inputs[op.meaning.floats], *op.results]


def unseen_results(step: Step) -> Iterator[Op]:
    """The ops whose complex result was stored or handed to the program, with nothing to show it."""
    written = (tensor for op in step.writes for tensor in op.inputs[1:])
    for tensor in (*written, *step.outputs):
        if tensor.is_complex and tensor.source.op.role is Role.COMPUTE:
            yield tensor.source.op
