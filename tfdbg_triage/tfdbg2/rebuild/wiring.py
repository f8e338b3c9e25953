"""The ops of a call that a recorder made again one by one. Nothing here is guessed."""

from functools import partial
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from tfdbg_triage.model import watching
from tfdbg_triage.model.step import Detail, Role, Tensor
from tfdbg_triage.model.watching import CALL, HANDLE, ITEM, OFFSET, OP, OPERANDS, RANK, TRAITS, Look
from tfdbg_triage.tfdbg2.graphs import Graph
from tfdbg_triage.tfdbg2.rebuild.builder import Builder
from tfdbg_triage.tfdbg2.rebuild.queues import TraceQueues


class Wiring:
    def __init__(self, look: Look, builder: Builder, queues: TraceQueues) -> None:
        self._look, self._builder, self._queues = look, builder, queues
        self._rows: list[list[int]] = look.tensors.tolist()
        self._largest = None if look.largest is None else look.largest.tolist()
        self._row_of_handle = {row[HANDLE]: n for n, row in enumerate(self._rows) if row[HANDLE]}
        operands = iter(look.operands.tolist())
        self._calls = {
            call: [(run, list(islice(operands, run[OPERANDS]))) for run in runs]
            for call, runs in groupby(look.runs.tolist(), itemgetter(CALL))
        }
        self._calls_made = 0

    def describe_eager(self, tensor: Tensor) -> None:
        if (number := self._row_of_handle.get(tensor.handle or 0)) is not None:
            self._describe(tensor, number)

    def _describe(self, tensor: Tensor, number: int) -> None:
        row = self._rows[number]
        if row[RANK] >= 0:
            shape = tuple(row[RANK + 1 :][: row[RANK]])
            largest = self._largest[number] if self._largest else -1
            values = partial(self._look.values_of, row) if row[OFFSET] >= 0 else None
            item, traits = watching.ITEMS[row[ITEM] % len(watching.ITEMS)], row[TRAITS]
            wrapped = np.dtype(item).name if traits & watching.WRAPPED else None
            extreme = bool(traits & watching.EXTREME)
            tensor.detail = Detail(
                shape, largest if largest >= 0 else None, values, wrapped, extreme
            )

    def run(self, graph: Graph | None, given: list[Tensor]) -> list[Tensor] | None:
        """The next call's results; `None` if the dump has lost records that it needs."""
        runs, self._calls_made = self._calls.get(self._calls_made, []), self._calls_made + 1
        definitions, builder = self._queues.all_graphs.tensor_ops, self._builder
        ops = [definitions.get(run[OP]) for run, _ in runs if run[OP] != watching.RETURN]
        if graph is None or not all(op and op.graph and op.graph.top is graph for op in ops):
            return None
        made = {-1 - position: tensor for position, tensor in enumerate(given)}
        for (_, key, scope, _, first, count), operands in runs:
            inputs = [made[number] for number in operands if number in made]
            if key == watching.RETURN:
                return inputs
            op, path = definitions[key], self._look.scopes[scope]
            if op.type == "IdentityN":
                outputs = builder.hand_on(op, inputs, path)
            else:
                role = Role.CARRY if op.type == "Placeholder" else None
                outputs = builder.add(op, inputs, count, role, path).outputs
            for number, (tensor, tensor_id) in enumerate(
                zip(outputs, op.tensor_ids, strict=False), first
            ):
                made[number] = tensor
                self._describe(tensor, number)
                if queue := self._queues.by_tensor.get(tensor_id):
                    trace = queue.popleft()
                    builder.record(tensor, trace.counts, trace.bad, None)
                elif not builder.step.lacks.tensors and tensor.op.role is not Role.CONTAINER:
                    tensor.not_float |= not tensor.tainted
        return []  # It raised.
