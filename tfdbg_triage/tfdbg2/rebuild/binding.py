"""Match a graph's placeholders with the values that were passed to it."""

from collections.abc import Collection, Container, Sequence

from tfdbg_triage.model.step import Role, Tensor
from tfdbg_triage.tfdbg2.graphs import Graph, GraphOp
from tfdbg_triage.tfdbg2.rebuild.dicts import Binding, Bindings, untangle_dicts
from tfdbg_triage.tfdbg2.rebuild.fitting import compatible, expects_bad_values
from tfdbg_triage.tfdbg2.rebuild.queues import TraceQueues


def by_position(placeholders: Sequence[GraphOp], values: Sequence[Tensor]) -> Bindings:
    return {op: Binding([value]) for op, value in zip(placeholders, values, strict=False)}


def for_top_level(
    graph: Graph,
    values: Sequence[Tensor],
    variable_ids: Container[int | None],
    queues: TraceQueues,
    unsorted_dicts: Collection[int],
) -> Bindings:
    """A call lists its arguments, then its captures. Captured constants have no placeholder."""
    arguments, placeholders = graph.arguments, graph.placeholders
    if len(placeholders) == len(values):
        bindings = by_position(placeholders, values)
    else:
        bindings = by_position(arguments, values)
        variables = [v for v in values[len(arguments) :] if v.handle in variable_ids]
        captures = placeholders[len(arguments) :]
        sure = [op for op in captures if _is_resource(graph, op)]
        possible = [op for op in captures if op in sure or _is_only_passed_on(graph, op)]
        for handles in (sure, possible):
            if len(handles) == len(variables):
                bindings |= by_position(handles, variables)
    untangle_dicts(graph, bindings, queues, unsorted_dicts)
    positions = {id(value): position for position, value in reversed(list(enumerate(values)))}
    for op in arguments:
        if op in bindings:
            bindings[op].position = positions[id(bindings[op].values[0])]
    return bindings


def for_nested(
    graph: Graph,
    unused: Sequence[Tensor],
    earlier: Sequence[Tensor],
    queues: TraceQueues,
    unsorted_dicts: Collection[int],
) -> Bindings:
    """Arguments are not recorded. What the caller made and never used itself is the best hint."""
    handed = [value for value in unused if _is_handed_in(value)]
    batch = [value for value in handed if value.source.op.role is Role.FETCH]
    fetch = batch[0].source.op if batch else None
    whole_batch = fetch is not None and [value.source for value in batch] == fetch.outputs
    if len(handed) == len(unused) == len(graph.placeholders) and (
        whole_batch or len(graph.arguments) < 2
    ):
        bindings = by_position(graph.placeholders, handed)
    elif whole_batch and len(batch) == len(graph.arguments) and len(handed) == len(unused):
        bindings = by_position(graph.arguments, batch)
    else:
        recent = [value for value in earlier[-1:] if value not in unused]
        # The caller's own arguments may have been mixed up, where only this function reads them.
        swapped = list({other: None for v in handed for other in v.op.alternatives if other.bad})
        bindings = {}
        for op in graph.placeholders:
            if op in graph.arguments or not _is_resource(graph, op):
                likely = compatible(graph, op, [*unused, *recent], queues)
                if expects_bad_values(graph, op, queues) and not any(v.suspect for v in likely):
                    likely += compatible(graph, op, swapped, queues)
                named = [value for value in likely if value.op.name == op.name]
                fallback = likely or compatible(graph, op, earlier[-256:], queues)[-8:]
                bindings[op] = Binding(named or fallback)
    for binding in bindings.values():
        binding.inferred = True
    untangle_dicts(graph, bindings, queues, unsorted_dicts)
    return bindings


def for_branch(
    graph: Graph, first: Graph, captures: Sequence[Tensor], queues: TraceQueues
) -> Bindings:
    """The op lists the first branch's captures, then those that only later branches have."""
    if graph is first:
        return by_position(
            [op for op in graph.placeholders if not _is_padding(graph, op)], captures
        )
    bindings = {}
    real = [op for op in graph.placeholders if not _is_padding(graph, op)]
    for op in real:
        named = [v for v in captures if (op.name or "").endswith(f"/{v.op.name}")]
        if found := compatible(graph, op, named, queues):
            longest = max(found, key=lambda value: len(value.op.name or ""))
            bindings[op] = Binding([longest], inferred=True)
    taken = {binding.values[0] for binding in bindings.values()}
    first_count = sum(not _is_padding(first, op) for op in first.placeholders)
    later = [value for value in captures[first_count:] if value not in taken]
    unnamed = [op for op in real if op not in bindings]
    for index, op in enumerate(unnamed):
        if len(unnamed) == len(later):
            bindings[op] = Binding([later[index]], inferred=True)
        elif not _is_resource(graph, op):
            bindings[op] = Binding(compatible(graph, op, captures, queues), inferred=True)
    return bindings


def _is_handed_in(value: Tensor) -> bool:
    return value.op.kind == "placeholder" or value.op.role is Role.FETCH


def _is_padding(graph: Graph, op: GraphOp) -> bool:
    return f"{op.name}:0" not in graph.consumers


def _is_only_passed_on(graph: Graph, op: GraphOp) -> bool:
    return all(user in graph.bodies for user in graph.consumers.get(f"{op.name}:0", ()))


def _is_resource(graph: Graph, op: GraphOp) -> bool:
    tensor = f"{op.name}:0"
    return any(
        user.inputs[0] == tensor and (user.meaning.reads or user.meaning.writes)
        for user in graph.consumers.get(tensor, ())
    )
