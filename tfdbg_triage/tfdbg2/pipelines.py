"""Runs of the `tf.data` functions. They run ahead of training, and belong to no step."""

import math
from collections.abc import Iterator

import numpy as np

from tfdbg_triage.model import health
from tfdbg_triage.model.ops import types_where
from tfdbg_triage.tfdbg2.graphs import Graph
from tfdbg_triage.tfdbg2.reading import Reading
from tfdbg_triage.tfdbg2.rebuild.queues import Trace, read_traces
from tfdbg_triage.tfdbg2.steps.matching import COARSE_TICK
from tfdbg_triage.tfdbg2.steps.spans import Span

_SECONDS_AROUND = 0.05
_OVERLAPPING_RUNS = 3
_MOST_RUNS = 32
_COMPUTING = types_where(lambda meaning: meaning.can_fail)


def computes(reading: Reading) -> bool:
    graphs = reading.program.graphs.by_id.values()
    return any(graph.in_pipeline and not graph.types.isdisjoint(_COMPUTING) for graph in graphs)


def bad_runs(reading: Reading, span: Span) -> Iterator[list[Trace]]:
    """For each op that gave a NaN or Inf by the end of `span`, the traces of the first such run."""
    if not reading.traces.pipeline_faults:
        return
    rows = np.concatenate(reading.traces.pipeline_faults)
    # A step with no traces of its own has no place in their file.
    rows = rows[(rows["offset"] < span.trace_stop) | (rows["time"] <= span.ended + COARSE_TICK)]
    tensor_ops = reading.program.graphs.tensor_ops
    firsts = rows[np.sort(np.unique(rows["tensor"], return_index=True)[1])]
    computed = [row for row in firsts if tensor_ops[int(row["tensor"])].type in _COMPUTING]
    for row in computed[:_MOST_RUNS]:
        if graph := tensor_ops[int(row["tensor"])].graph:
            yield _one_run(reading, graph.top, int(row["offset"]), float(row["time"]))


def _one_run(reading: Reading, graph: Graph, offset: int, time: float) -> list[Trace]:
    """Runs overlap, so of each tensor's traces nearest the fault, take the one most at fault."""
    program, by_tensor = reading.program, dict[int, list[Trace]]()
    around = reading.traces.bytes_around(time - _SECONDS_AROUND, time + _SECONDS_AROUND)
    nearby = read_traces(program, *around)
    for trace in sorted(nearby, key=lambda trace: (not trace.bad, abs(trace.offset - offset))):
        if program.graphs.of_tensor(trace.tensor_id) in graph.family:
            by_tensor.setdefault(trace.tensor_id, []).append(trace)
    return [max(by_tensor[t][:_OVERLAPPING_RUNS], key=_oddness) for t in sorted(by_tensor)]


def _oddness(trace: Trace) -> float:
    return math.inf if trace.bad else trace.counts[health.ZERO] if trace.counts else 0
