"""Ops of a step as the small records that a diagnosis keeps."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from tfdbg_triage.analysis.lineage import Lineages
from tfdbg_triage.model.diagnosis import Operand, OpInfo
from tfdbg_triage.model.step import HANDS_ON, Op, Role, Tensor

_LONGEST_PATH = 60


def describe(
    op: Op,
    result: Tensor | None = None,
    inferred: bool | None = None,
    guilty: Collection[Tensor] | None = None,
) -> OpInfo:
    """Pass `guilty` to list the operands as well."""
    place, result = op.place, result or op.result
    listed = [] if guilty is None else [t for t in op.inputs if t.counts or t in guilty]
    return OpInfo(
        op.type,
        op.name,
        place.layer,
        place.layer_class,
        place.pass_,
        place.source,
        place.forward_name,
        result.health if result else None,
        tuple(
            Operand(t.source.op.type, t.source.op.name, t.health, t in (guilty or ()))
            for t in listed
        ),
        "inferred" if (op.inferred if inferred is None else inferred) else "observed",
        op.step.worker,
    )


def working_ops(
    path: Iterable[Tensor], lineages: Lineages | None = None
) -> Iterator[tuple[Tensor, bool]]:
    """The first, and those that do more than hand a value on; and whether the link is inferred."""
    inferred = False
    for position, tensor in enumerate(path):
        lineage = lineages.of.get(tensor) if lineages else None
        op = tensor.op
        inferred |= lineage.inferred if lineage else op.inferred or op.role is Role.GUESS
        if op.role not in HANDS_ON or position == 0:
            yield tensor, inferred
            inferred = False


def describe_path(path: Sequence[Tensor], lineages: Lineages | None = None) -> tuple[OpInfo, ...]:
    """Of a long path, the two ends."""
    shown = list(working_ops(path, lineages))
    if len(shown) > _LONGEST_PATH:
        half = _LONGEST_PATH // 2
        shown = [*shown[:half], (shown[-half][0], True), *shown[1 - half :]]
    return tuple(describe(tensor.op, tensor, inferred) for tensor, inferred in shown)
