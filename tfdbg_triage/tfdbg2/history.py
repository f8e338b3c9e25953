"""One tensor's health in each step up to its own."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

from tfdbg_triage.dump import tensors
from tfdbg_triage.dump.records import read_events
from tfdbg_triage.model import health
from tfdbg_triage.model.diagnosis import When
from tfdbg_triage.model.health import Counts, Health
from tfdbg_triage.model.step import Tensor
from tfdbg_triage.tfdbg2.graphs import graph_op
from tfdbg_triage.tfdbg2.program import Program
from tfdbg_triage.tfdbg2.reading import Reading
from tfdbg_triage.tfdbg2.steps.spans import Span

_EAGER_HISTORY_BYTES = 48 << 20


def ids_to_watch(tensor: Tensor, program: Program) -> list[int]:
    """Its graph tensor, and its copies in retraced graphs."""
    op, slot = graph_op(tensor.op), tensor.slot
    if op.graph is None or slot >= len(op.tensor_ids):
        return []
    graphs = (graph for graph in program.graphs.by_id.values() if graph.name == op.graph.name)
    twins = (graph.by_name.get(op.name) for graph in graphs)
    return [twin.tensor_ids[slot] for twin in twins if twin and slot < len(twin.tensor_ids)]


def history(tensor: Tensor, last: Span, reading: Reading) -> list[tuple[When, Health]]:
    """`reading` must have watched it. In a step where it was made several times, the oddest."""
    steps = [span for span in reading.spans[: last.index + 1] if span.is_step]
    is_eager = tensor.op.definition.eager
    worst: dict[int, Counts] = {}
    for at, counts in _eager(tensor, steps, reading) if is_eager else _traced(steps, reading):
        worst[at] = max(worst.get(at, counts), counts, key=_oddness)
    healths = ((steps[at].when, health.health_of(worst[at])) for at in sorted(worst))
    return [(when, found) for when, found in healths if found]


def _traced(steps: list[Span], reading: Reading) -> Iterator[tuple[int, Counts]]:
    stops = [span.trace_stop for span in steps]
    for rows, summaries in reading.traces.watched:
        for offset, counts in zip(rows["offset"].tolist(), summaries.tolist(), strict=True):
            if (at := bisect_right(stops, offset)) < len(steps) and offset >= steps[at].trace_start:
                yield at, counts


def _eager(tensor: Tensor, steps: list[Span], reading: Reading) -> Iterator[tuple[int, Counts]]:
    if not steps:
        return
    op, starts = graph_op(tensor.op), [span.start_offset for span in steps]
    # Layers of one class share a site, so take the same turn at it in every step.
    turn = sum(
        other.definition is op and other.order < tensor.op.order for other in tensor.op.step.ops
    )
    start, stop = (
        starts[bisect_left(starts, starts[-1] - _EAGER_HISTORY_BYTES)],
        steps[-1].end_offset,
    )
    seen: Counter[int] = Counter()
    for offset, event in read_events(reading.program.executions_file, [], start, stop):
        execution = event.execution
        if execution.op_type == op.type and execution.location == op.location:
            at = bisect_right(starts, offset) - 1
            if seen[at] == turn and tensor.slot < len(execution.tensors):
                yield (
                    at,
                    tensors.summarize(execution.mode, [execution.tensors[tensor.slot]])[0].tolist(),
                )
            seen[at] += 1


def _oddness(counts: Counts) -> tuple[float, float]:
    return max(counts[health.NEG_INF : health.NAN + 1]), counts[health.ZERO]
