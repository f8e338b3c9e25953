"""Markers: the few tensors whose traces show that a graph has begun to run, or is ending."""

import re
from functools import lru_cache

import numpy as np

from tfdbg_triage.model.ops import types_where
from tfdbg_triage.tfdbg2.graphs import Graph, GraphOp, Graphs

# When a marker of a call or of a step repeats, there has been another. The rest only give order.
ORDER, CALL, STEP = 1, 2, 3
_FETCHING = types_where(lambda meaning: meaning.kind in ("fetch", "fetch-optional", "unwrap"))
_PLAIN_FETCHES = types_where(lambda meaning: meaning.kind == "fetch")


class Markers:
    def __init__(self, graphs: Graphs) -> None:
        self.kinds = np.full(graphs.tensor_count + 1, ORDER, np.uint8)
        """By tensor id. Any trace of an op that has no record is a marker too."""
        self.kinds[list(graphs.tensor_ops)] = 0
        self.opening: dict[Graph, list[int]] = {}
        """A dump has no dtypes, so this runs up to the first tensor that is sure to be traced."""
        self.closing: dict[Graph, GraphOp] = {}
        """A function's last op that is sure to be traced."""
        stepping: set[Graph] = set()
        for graph in filter(_runs_once_per_step, graphs.by_id.values()):
            stepping.add(graph)
            while graph.outer is not None and graph.outer.is_control_flow:
                stepping.add(graph := graph.outer)
        for graph in graphs.by_id.values():
            # A loop or a nested function may start before its caller leaves any trace.
            if graph.in_pipeline:
                continue
            if not graph.is_control_flow and (last := _last_sure_float(graph)):
                self.closing[graph] = last
                self.kinds[last.tensor_ids[0]] = ORDER
            called = graph.top is graph and graph.kind == "function"
            ids = self.opening[graph] = _opening(graph)
            self.kinds[ids] = STEP if graph in stepping else CALL if called else ORDER
        self.unrolled = [
            (self.opening[body.outer], ids)
            for body, ids in self.opening.items()
            if body.kind == "body" and body.outer in self.opening and _fetches(body, body.outer)
        ]
        """The openings of a graph that makes one step itself, and of its loop for the rest."""


def _fetches(*graphs: Graph) -> bool:
    return all(not graph.types.isdisjoint(_PLAIN_FETCHES) for graph in graphs)


def _opening(graph: Graph) -> list[int]:
    if graph.kind == "session":  # It runs ops in any order, and its loops share its graph.
        return [t for op in graph.ops if "while" not in (op.name or "") for t in op.tensor_ids]
    ids: list[int] = []
    for op in graph.ops:
        ids += op.tensor_ids
        if op.meaning.float_result:
            break
    return ids


def _last_sure_float(graph: Graph) -> GraphOp | None:
    """Ops that a later gradient appended, after the function's results, do not run."""
    end = graph.returns[0].serial if graph.returns else np.inf
    sure = (op for op in reversed(graph.ops) if op.meaning.float_result and op.serial < end)
    return None if graph.kind == "session" else next((op for op in sure if op.tensor_ids), None)


def _runs_once_per_step(graph: Graph) -> bool:
    if graph.kind == "session" or graph.name == "one_step_on_data" or graph.takes_gradients:
        return True
    in_gradient = re.search(r"_grad_\d+$", graph.name) or graph.kind == "backward"
    return not in_gradient and not graph.types.isdisjoint(_FETCHING)


@lru_cache(maxsize=64)
def loops_over_steps(graph: Graph) -> bool:
    """Whether one call of it may run any number of steps."""
    bodies = (member for member in graph.family if member.kind == "body")
    return any(_runs_once_per_step(inner) for body in bodies for inner in body.family)
