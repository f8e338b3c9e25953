"""Which forward op a gradient op belongs to. The dump shows it only in names and stacks."""

import re
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from tfdbg_triage.model.step import Op, Step, Tensor
from tfdbg_triage.tfdbg2 import stacks
from tfdbg_triage.tfdbg2.graphs import graph_op

_GRADIENT_FUNCTION = re.compile(r"_(\w+?)Grad(V\d)?")
_NAMED_FORWARD = re.compile(r".*gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


class ForwardOps:
    def __init__(self, ops: Sequence[Op], all_stacks: stacks.Stacks) -> None:
        self._ops, self._stacks = ops, all_stacks
        self._forward: dict[Op, Op | None] = {}
        self._runs_by_counts: dict[Op, dict[tuple[float, ...], list[Op]]] = {}
        self._differentiated: dict[bytes, str | None] = {}

    def of(self, op: Op) -> Op | None:
        """The op whose gradient `op` is a part of."""
        if not op.backward:
            return None
        if op not in self._forward:
            found = self._forward_by_name(op) or self._forward_by_operands(op)
            self._forward[op] = found or self._forward_of_a_lower_order(op)
        return self._forward[op]

    @cached_property
    def _by_name(self) -> dict[tuple[Step, str | None], list[Op]]:
        found: dict[tuple[Step, str | None], list[Op]] = {}
        for op in self._ops:
            if not op.backward:
                found.setdefault((op.step, op.name), []).append(op)
        return found

    def _forward_by_name(self, op: Op) -> Op | None:
        match = _NAMED_FORWARD.match(op.name or "")
        runs = self._by_name.get((op.step, match[1]), []) if match else []
        if len(runs) < 2:
            return runs[0] if runs else None
        # In a loop, it is the iteration whose values the gradient read.
        if runs[0] not in self._runs_by_counts:
            index = self._runs_by_counts.setdefault(runs[0], {})
            for run in runs:
                for counts in set(_counts_of([*run.inputs, *run.outputs])):
                    index.setdefault(counts, []).append(run)
        fitting = filter(None, map(self._runs_by_counts[runs[0]].get, _counts_of(op.inputs)))
        return min(fitting, key=len, default=runs)[0]

    def _forward_by_operands(self, op: Op) -> Op | None:
        """A gradient reads its forward op's operands or result, and its stack names the type."""
        forward_type = self._differentiated_type(op)
        scope = (op.name or "").partition("gradient_tape/")[2].rpartition("/")[0]
        best: tuple[tuple[bool, bool, int], Op] | None = None
        near = self._forward_values_near(op)
        for value in near:
            makers_and_users = (value.source.op, *value.source.readers())
            for candidate in (n for n in makers_and_users if not n.backward):
                name = candidate.name or ""
                typed = forward_type is not None and _same_type(candidate.type, forward_type)
                scoped = scope in (name, name.rpartition("/")[0])
                operands = {v.source for v in op.inputs}
                shared = len(operands & {v.source for v in (*candidate.inputs, *candidate.outputs)})
                score = (typed, scoped, shared)
                if (typed or (scoped and not forward_type)) and (best is None or score > best[0]):
                    best = score, candidate
        if best is None and near and is_custom(self._stacks[graph_op(op).location]):
            return near[0].source.op
        if best is None and scope:
            return next(iter(self._by_name.get((op.step, scope), ())), None)
        return best[1] if best else None

    def _forward_of_a_lower_order(self, op: Op) -> Op | None:
        """The gradient of a gradient belongs where that gradient does."""
        differentiated = self._differentiated_type(op)
        sources = [value.source for value in op.inputs]
        near = (n for value in sources for n in (value.op, *value.readers()))
        earlier = (n for n in near if n.backward and n.order < op.order)
        lower = (n for n in earlier if differentiated and _same_type(n.type, differentiated))
        first = min(lower, key=lambda n: n.order, default=None)
        return self.of(first) if first else None

    def _forward_values_near(self, op: Op) -> list[Tensor]:
        """Those read by `op`, and by the ops that the same gradient function made before it."""
        function = self._differentiated_type(op)
        found, waiting, seen = [], deque([op]), {op}
        while waiting and len(seen) < 32:
            for value in waiting.popleft().inputs:
                maker = value.source.op
                if not maker.backward:
                    found.append(value)
                elif maker not in seen and self._differentiated_type(maker) == function:
                    seen.add(maker)
                    waiting.append(maker)
        return found

    def _differentiated_type(self, op: Op) -> str | None:
        """From the name of the gradient function in its stack, such as `_SqrtGrad`."""
        if (location := graph_op(op).location) not in self._differentiated:
            names = (frame.function for frame in self._stacks[location].frames)
            matches = filter(None, map(_GRADIENT_FUNCTION.fullmatch, names))
            self._differentiated[location] = next((match[1] for match in matches), None)
        return self._differentiated[location]


def _counts_of(values: list[Tensor]) -> list[tuple[float, ...]]:
    return [tuple(value.counts[1:]) for value in values if value.counts]


def _same_type(op_type: str, gradient_of: str) -> bool:
    return re.sub(r"V\d$", "", op_type).lower() == re.sub(r"V\d$", "", gradient_of).lower()


def is_custom(stack: stacks.Stack) -> bool:
    """Whether the user's code runs inside the gradient computation."""
    inside = False
    for frame in stack.frames:
        if inside and frame.package is None:
            return True
        inside |= bool(frame.role & stacks.GRADIENT)
    return False
