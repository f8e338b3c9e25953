"""Add ops to steps, keeping track of what each variable holds."""

from collections.abc import Hashable

from tfdbg_triage.model.health import Counts
from tfdbg_triage.model.step import Definition, Op, Role, Step, Tensor

PASSES_TAINT = (Role.CARRY, Role.GUESS, Role.CONTAINER, Role.OPAQUE, Role.WRITE)
_ROLES = {
    "fetch": Role.FETCH,
    **dict.fromkeys(["fetch-optional", "container", "unwrap", "dataset"], Role.CONTAINER),
}


def usual_role(definition: Definition, operands: int) -> Role:
    meaning = definition.meaning
    if meaning.kind == "identity" and operands == 1:
        return Role.CARRY
    if meaning.reads or meaning.writes:
        return Role.READ if meaning.reads else Role.WRITE
    return _ROLES.get(meaning.kind, Role.COMPUTE)


class StepBuilder:
    """Variables carry over from each step to the next."""

    def __init__(self) -> None:
        self.step = Step()
        self.ops: list[Op] = []
        """Of all the steps."""
        self._states: dict[Hashable, Tensor] = {}
        self._last_known: dict[Hashable, Tensor] = {}

    def add_op(
        self,
        definition: Definition,
        role: Role,
        inputs: list[Tensor],
        count: int,
        backward: bool = False,
        scope: str = "",
    ) -> Op:
        """With `count` outputs. The first input of a read or a write stands for its variable."""
        op = Op(definition, role, inputs, self.step, len(self.ops), backward, scope)
        self.ops.append(op)
        self.step.ops.append(op)
        if role is Role.READ or role is Role.WRITE:
            self._use_variable(op)
        tainted = False
        for tensor in op.inputs:
            tensor.consumers.append(op)
            if tensor.bad or tensor.tainted:
                tainted = role in PASSES_TAINT
        if count == 1:
            op.outputs.append(Tensor(op, 0, tainted))
        else:
            op.outputs += [Tensor(op, slot, tainted) for slot in range(count)]
        if role is Role.CARRY and inputs and count:
            _copy_health(inputs[0], op.outputs[0])
        elif role is Role.WRITE:
            self._write(op, tainted)
        return op

    def observe(self, tensor: Tensor, counts: Counts | None, bad: int) -> None:
        """Record what a tensor held. With no `counts`, that it is not a float."""
        tensor.tainted = False
        if counts is None:
            tensor.not_float = True
            return
        tensor.counts, tensor.bad, tensor.observed = counts, bad, True
        if tensor.op.role is Role.READ and not tensor.op.meaning.gathers:
            self._last_known[tensor.op.variable] = tensor

    def _use_variable(self, op: Op) -> None:
        """Swap the variable's handle for the value that was last written to it."""
        handle = op.inputs[0].source if op.inputs else None
        key = op.definition if handle is None else handle.handle or handle.op.definition
        op.variable, op.before = key, self._last_known.get(key)
        if key not in self._states:
            unwritten = Op(op.definition, Role.OUTSIDE, [], op.step, op.order, variable=key)
            self._states[key] = Tensor(unwritten, 0)
        old = Tensor(op, 0) if op.definition.meaning.kind == "assign" else self._states[key]
        op.inputs = [old, *op.inputs[1:]]

    def _write(self, op: Op, tainted: bool) -> None:
        state = op.outputs[0] if op.outputs else Tensor(op, 0, tainted)
        if op.definition.meaning.kind == "assign" and len(op.inputs) > 1:
            _copy_health(op.inputs[1], state)
        op.state = self._states[op.variable] = state
        if state.counts is not None:
            self._last_known[op.variable] = state


def _copy_health(original: Tensor, copy: Tensor) -> None:
    copy.counts, copy.bad = original.counts, original.bad
    copy.tainted, copy.not_float = original.tainted, original.not_float
