"""A dict's values are passed in key order, but its placeholders are in insertion order.

Nothing records that order, nor that an argument was a dict rather than a tuple. Only counts
can show it. The user's source is never taken to show it: it can only withhold an answer.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tfdbg_triage.model.step import Tensor
from tfdbg_triage.tfdbg2.graphs import Graph, GraphOp
from tfdbg_triage.tfdbg2.rebuild.fitting import compatible, expects_bad_values
from tfdbg_triage.tfdbg2.rebuild.queues import TraceQueues


@dataclass(slots=True)
class Binding:
    values: Sequence[Tensor]
    """One value, or the candidates where the dump does not say."""
    inferred: bool = False
    alternatives: Sequence[Tensor] = ()
    undecided: bool = False
    position: int | None = None


Bindings = dict[GraphOp, Binding]


def untangle_dicts(
    graph: Graph, bindings: Bindings, queues: TraceQueues, unsorted_dicts: Collection[int]
) -> None:
    """Placeholders of one argument share a name, so only those can be swapped."""
    groups: dict[str, list[GraphOp]] = {}
    for op in graph.arguments:
        if op in bindings and len(bindings[op].values) == 1:
            groups.setdefault(re.sub(r"_\d+$", "", op.name or ""), []).append(op)
    for group in (group for group in groups.values() if len(group) > 1):
        free = [bindings[op].values[0] for op in group]
        passed = dict(zip(group, free, strict=True))
        options = {op: compatible(graph, op, free, queues) or free[:] for op in group}
        for value in (value for value in free if value.bad):
            takers = [op for op in group if value in options[op]]
            showing = [op for op in takers if expects_bad_values(graph, op, queues)]
            # If there are more bad values than ops to show them, the rest go somewhere unseen.
            rivals = {other for op in showing for other in options[op] if other.bad}
            for op in takers if len(showing) >= max(len(rivals), 1) else ():
                if op not in showing and len(options[op]) > 1:
                    options[op].remove(value)
        _eliminate(options)
        reordered = any(passed[op] not in options[op] for op in group)
        doubted = reordered or any(size <= len(group) for size in unsorted_dicts)
        # The most constrained choose first; each keeps the value in its own position if it can.
        for op in sorted(group, key=lambda op: len(options[op])):
            open_options = [value for value in options[op] if value in free] or free
            choice = passed[op] if passed[op] in open_options else open_options[0]
            free.remove(choice)
            others = [value for value in options[op] if value is not choice]
            inferred = bindings[op].inferred or choice is not passed[op] or bool(others)
            bindings[op] = Binding([choice], inferred, others, doubted and bool(others))


def _eliminate(options: dict[GraphOp, list[Tensor]]) -> None:
    """Where so many placeholders can only be the same so many values, no other can be those."""
    narrowed = True
    while narrowed:
        narrowed = False
        for taken in {frozenset(values) for values in options.values()}:
            inside = {op for op, values in options.items() if taken.issuperset(values)}
            for op in options.keys() - inside if len(inside) == len(taken) else ():
                left = [value for value in options[op] if value not in taken]
                narrowed |= len(left) < len(options[op])
                options[op] = left
        for value in {value for values in options.values() for value in values}:
            takers = [op for op, values in options.items() if value in values]
            if len(takers) == 1 and len(options[takers[0]]) > 1:
                options[takers[0]], narrowed = [value], True
