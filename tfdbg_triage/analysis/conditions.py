"""The facts about an origin that the rules of `causes` are written in."""

from dataclasses import dataclass
from functools import cached_property

from tfdbg_triage.analysis import roots
from tfdbg_triage.analysis.findings import Finding
from tfdbg_triage.analysis.growth import find_creep, find_growth, run_up
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.analysis.zeros import Zeros, trace_zeros
from tfdbg_triage.model.capture import Capture
from tfdbg_triage.model.diagnosis import Growth, Root
from tfdbg_triage.model.health import LIMITS, USUAL_LIMIT, Health
from tfdbg_triage.model.step import Op, Role, Tensor, ancestors
from tfdbg_triage.model.values import bad_columns

_UNKNOWN = Health(finite=True)
_NEARBY = 4
# One odd row of a batch of four or more spoils no more of a result than this.
_WIDESPREAD = 1 / 4
_TOO_MANY_FOR_CHANCE = 8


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

    @property
    def is_slope_of_log(self) -> bool:
        at_zero = self.op.pole is not None and self.op.pole.has_zeros
        return self.is_partial_gradient and self.forward.kind == "log" and at_zero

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

    @cached_property
    def guarded_zeros(self) -> Zeros | None:
        """Those behind an epsilon or a floor that was lost."""
        return None if self.zeros.operand is None else trace_zeros(self.zeros.operand)

    @property
    def counts_a_mask(self) -> bool:
        zeros = self.guarded_zeros or self.zeros
        return self.pole_may_be_zero and zeros.reason == "mask" and zeros.summed

    @property
    def tokenizes(self) -> bool:
        return any(op.kind == "tokenize" for op in ancestors(self.op.inputs[-1:]))

    @property
    def input_role(self) -> str | None:
        tensor = self.finding.origin.tensor.source
        known = tensor.op.step.inputs.get(tensor)
        return known.role if known else None

    @cached_property
    def whole_columns(self) -> tuple[int, ...]:
        """Those of an input that are bad in every row."""
        tensor, capture = self.finding.origin.tensor, self.capture
        shape = tensor.detail and tensor.detail.shape
        if not (capture and shape and len(shape) == 2 and shape[0] >= _TOO_MANY_FOR_CHANCE):
            return ()
        columns = capture.experiment.columns or bad_columns(tensor.values) or ()
        bad = (self.result.nan or 0) + self.result.inf
        return columns if bad == shape[0] * len(columns) else ()

    def column_names(self, columns: tuple[int, ...]) -> tuple[str, ...]:
        handle, features = self.finding.origin.tensor.handle, self.capture and self.capture.features
        names = next((f.column_names for f in features or () if handle in f.tensor_ids), ())
        return tuple(name for at, name in enumerate(names) if at in columns)

    @property
    def first_reader(self) -> Op:
        """A constant that a function captured has no place of its own."""
        readers = self.finding.origin.tensor.readers()
        return self.op if self.op.place.layer_class else next(readers, self.op)

    @cached_property
    def root(self) -> tuple[Root, Op, str | None] | None:
        """What lies behind the operand, other than zeros: why, its op, and a dtype."""
        op, pole = self.op, self.op.pole
        if pole is None:
            return None
        if self.operand(0).size == 0 and (window := roots.emptied_by(op.inputs[0])):
            return "emptied", window, None
        if op.meaning.partial and self.result.nan:
            if (integers := roots.wrapped_in(pole)) and integers.detail:
                return "wrapped", integers.op, integers.detail.wrapped
            if self.finding.step.when.step and (read := roots.stepped_below_zero(pole)):
                return "stepped", read, None
        if (
            op.kind == "divide"
            and not pole.has_zeros
            and (floor := roots.floor_over_no_spread(pole))
        ):
            return "constant-column", floor, None
        if self.can_overflow and (constant := roots.lowest_float_in(op.inputs)):
            return "lowest-float", constant, self.result.dtype
        return None

    def comes_of(self, root: Root) -> bool:
        return self.root is not None and self.root[0] == root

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
        widespread = size and bad > size * _WIDESPREAD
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
        when, limit = self.finding.step.when, LIMITS.get(self.result.dtype or "", USUAL_LIMIT)
        growth = find_growth(run_up(self.capture, when)[:-1])
        return growth or find_creep(self.capture, self.op.place.layer, limit)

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
