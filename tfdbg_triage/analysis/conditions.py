"""The facts about an origin that the rules of `causes` are written in."""

from dataclasses import dataclass
from functools import cached_property

from tfdbg_triage.analysis.findings import Finding
from tfdbg_triage.analysis.growth import find_growth, run_up
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.analysis.zeros import Zeros, trace_zeros
from tfdbg_triage.model.capture import Capture
from tfdbg_triage.model.diagnosis import Growth
from tfdbg_triage.model.health import Health
from tfdbg_triage.model.step import Op, Role, Tensor, ancestors

_UNKNOWN = Health(finite=True)
_NEARBY = 4
# One odd row of a batch of five or more spoils less of a result than this.
_WIDESPREAD = 1 / 4


@dataclass
class Conditions:
    finding: Finding
    capture: Capture | None = None
    """Of the finding's own step."""

    @property
    def op(self) -> Op:
        return self.finding.origin.op

    @property
    def birth(self) -> Birth:
        return self.finding.origin.birth

    @cached_property
    def result(self) -> Health:
        return self.finding.origin.tensor.health or Health(finite=False)

    def operand(self, position: int) -> Health:
        inputs = self.op.inputs
        return (inputs[position].health if position < len(inputs) else None) or _UNKNOWN

    @property
    def forward(self) -> Op:
        return self.op.place.forward or self.op

    @cached_property
    def zeros(self) -> Zeros:
        if (tensor := self.op.pole) is None:
            return Zeros("unknown", self.op)
        if self.forward is not self.op:
            tensor = next((t for t in reversed(self.forward.inputs) if t.has_zeros), tensor)
        return trace_zeros(tensor)

    @property
    def pole_may_be_zero(self) -> bool:
        return ((self.op.pole and self.op.pole.health) or _UNKNOWN).zero != 0

    @property
    def is_partial_gradient(self) -> bool:
        return self.op.backward and self.op.meaning.partial and self.op.kind != "factorize"

    @cached_property
    def leaks_past_a_where(self) -> bool:
        """A `where` kept it out of the loss, but its gradient still ran through the op."""
        path = self.finding.path
        if self.finding.first_harm and self.finding.first_harm.kind == "loss":
            return False
        if not any(tensor.op.backward for tensor in path):
            return False
        forward = [tensor for tensor in path if not tensor.op.backward]
        start = self.forward.outputs if self.op.backward else forward[:1]
        zero_gradient = any(
            operand.has_zeros and operand.op.backward
            for tensor in path[: _NEARBY + len(forward)]
            for operand in tensor.op.inputs
        )
        return (zero_gradient or self.result.zero is None) and _reaches_where(start)

    @property
    def is_label(self) -> bool:
        tensor = self.finding.origin.tensor.source
        known = tensor.op.step.inputs.get(tensor)
        return known is not None and known.role == "label"

    @property
    def narrow(self) -> bool:
        return "float16" in (self.result.dtype, self.operand(0).dtype)

    @property
    def can_overflow(self) -> bool:
        meaning = self.op.meaning
        maybe_empty = meaning.kind == "mean" and self.operand(0).size is None
        if meaning.writes or (meaning.sums and not maybe_empty):
            return True
        return meaning.is_arithmetic and not self.result.nan

    @property
    def only_overflows(self) -> bool:
        """Size is the one thing that can have been wrong with its operands."""
        at_a_pole = self.op.meaning.partial and (self.pole_may_be_zero or self.result.nan)
        undefined = at_a_pole or self.op.kind in ("bounded", "special", "log1p")
        overflows = self.can_overflow or self.op.kind == "cast"
        return overflows and not undefined and self.operand(0).size != 0

    @property
    def looks_diverged(self) -> bool:
        """Counts cannot show growth, only that much overflowed, in values that training moved."""
        bad, size = (self.result.nan or 0) + self.result.inf, self.result.size
        widespread = size and bad >= size * _WIDESPREAD
        return bool(widespread) and self.can_overflow and not self.narrow and self._follows_training

    @cached_property
    def _follows_training(self) -> bool:
        op, when = self.op, self.finding.step.when
        # A loop can blow up within one step.
        runs = sum(other.definition is op.definition for other in op.step.ops)
        if (runs > 1 and not op.definition.eager) or when.phase != "train" or when.step == 0:
            return False
        reads = (earlier for earlier in ancestors(op.inputs) if earlier.role is Role.READ)
        return any(read.outputs[0].observed for read in reads if read.outputs)

    @property
    def stalls_a_scaler(self) -> bool:
        return any(harm.kind == "updates" for harm in self.finding.harms)

    @cached_property
    def growth(self) -> Growth | None:
        return find_growth(run_up(self.capture, self.finding.step.when)[:-1])

    @property
    def has_guilty_rows(self) -> bool:
        return self.capture is not None and self.capture.experiment.outcome == "confirmed"

    @property
    def follows_undumped_steps(self) -> bool:
        watched = self.capture and (self.capture.watched or self.capture.log)
        return bool(watched and self.finding.step.when.step)


def _reaches_where(tensors: list[Tensor]) -> bool:
    for _ in range(_NEARBY):
        readers = [op for tensor in tensors for op in tensor.readers() if not op.backward]
        if any(op.kind == "select" and op.outputs and not op.outputs[0].bad for op in readers):
            return True
        tensors = [tensor for op in readers for tensor in op.outputs if tensor.counts]
    return False
