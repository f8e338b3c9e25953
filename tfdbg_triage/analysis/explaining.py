"""Choose the rule for an origin, and gather the facts that its sentences rest on."""

from tfdbg_triage.analysis.causes import RULES, UNKNOWN, Rule
from tfdbg_triage.analysis.conditions import Conditions
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.analysis.routes import Trait
from tfdbg_triage.model.diagnosis import Cause, Grounds, Root, Upstream, ZerosFrom
from tfdbg_triage.model.step import Op, Tensor

_OF_A_ROOT = (
    "window-too-wide",
    "wrapped-integer",
    "variable-out-of-range",
    "constant-column",
    "summed-mask",
)


def choose_rule(conditions: Conditions) -> Rule:
    fitting = (
        rule
        for rule in RULES
        if conditions.birth in rule.births
        and (rule.ops is None or conditions.op.kind in rule.ops)
        and rule.when(conditions)
    )
    return next(fitting, UNKNOWN)


def guilty_operands(conditions: Conditions, rule: Rule) -> list[Tensor]:
    op = conditions.op
    if rule.trait in (Trait.ZERO, Trait.NEGATIVE):
        return [op.pole] if op.pole else []
    if rule.trait is Trait.NOT_FINITE:
        return [tensor for tensor in op.inputs if tensor.suspect] or op.inputs
    if op.kind == "label-loss":
        return op.inputs[1:]
    data = [tensor for tensor in op.inputs if tensor.source.op.kind != "constant"]
    return data[:1] if rule.trait is Trait.EMPTY else data


def cause_of(conditions: Conditions, rule: Rule) -> Cause:
    op, pole = conditions.op, conditions.op.pole
    columns = conditions.whole_columns if rule.name == "bad-column" else ()
    grounds = Grounds(
        rule.name,
        op.type,
        conditions.forward.type,
        conditions.finding.origin.tensor.health,
        pole.health if pole else None,
        conditions.narrow,
        _upstream(conditions, rule),
        conditions.growth if rule.kind == "divergence" else None,
        behind=_behind(conditions, rule),
        columns=columns,
        column_names=conditions.column_names(columns),
    )
    return Cause(rule.kind, grounds=grounds)


def _link(reason: ZerosFrom | Root, op: Op, dtype: str | None = None) -> Upstream:
    place = op.place
    return Upstream(
        reason, op.type, op.name, place.source.line if place.source else None, place.layer, dtype
    )


def _behind(conditions: Conditions, rule: Rule) -> tuple[Upstream, ...]:
    zeros = conditions.guarded_zeros if rule.trait is Trait.ZERO else None
    return (_link(zeros.reason, zeros.maker),) if zeros and zeros.reason != "unknown" else ()


def _upstream(conditions: Conditions, rule: Rule) -> Upstream | None:
    op, lineages = conditions.op, conditions.finding.lineages
    if rule.trait is Trait.ZERO and op.pole and op.pole.has_zeros:
        return _link(conditions.zeros.reason, conditions.zeros.maker)
    if rule.name in _OF_A_ROOT and conditions.root:
        return _link(*conditions.root)
    if conditions.birth is Birth.DATA and conditions.leaks_past_a_where:
        return Upstream("past-a-where")
    if conditions.birth is Birth.TURNED and rule.trait is Trait.NOT_FINITE:
        for tensor in filter(lineages.of.__contains__, op.inputs):
            maker = lineages.of[tensor].origin.op
            return Upstream("infinity", maker.type, maker.name)
    if rule.kind == "overflow" and conditions.narrow and op.kind != "cast":
        return Upstream("float16")
    return None
