"""The rules that name a cause. The first that fits wins; to teach a new one, add a row."""

from collections.abc import Callable
from typing import NamedTuple

from tfdbg_triage.analysis.conditions import Conditions
from tfdbg_triage.analysis.lineage import has_a_zero_setting
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.analysis.routes import Trait
from tfdbg_triage.model.diagnosis import Cause, Grounds, Upstream
from tfdbg_triage.model.ops import Kind
from tfdbg_triage.model.step import Tensor

_INVERSES: tuple[Kind, ...] = ("divide", "invert", "rsqrt")
_SAFE_WHERE = (
    "Make the operand safe before the op, not only its result after it: "
    "tf.where(ok, f(tf.where(ok, x, 1.0)), 0.0)."
)
_REPAIR_WEIGHTS = (
    "Check what was loaded (a checkpoint, set_weights or a pretrained table) with "
    "np.isfinite, and repair it or load an earlier one."
)
_WEIGHTS_WERE_BAD = "The data is not to blame: the weights were bad before they met it."


class Rule(NamedTuple):
    """Its sentences are templates, which `views.wording` fills in from a cause's `Grounds`."""

    name: str
    kind: str
    explanation: str
    fix: str
    ops: tuple[Kind, ...] | None = None
    when: Callable[[Conditions], object] = lambda conditions: True
    births: tuple[Birth, ...] = (Birth.MADE,)
    trait: Trait = Trait.ANY
    """With ZERO or NEGATIVE, only the operand that the op is undefined for is guilty."""
    blameless_data: str | None = None
    """Why no input is named, where none is to blame."""


RULES = (
    Rule(
        "bad-labels",
        "bad-label",
        "The labels already hold {fault} when they arrive; the model did not make it.",
        "Drop or fill those labels. To mask them, replace them before any arithmetic: "
        "y = tf.where(tf.math.is_finite(y), y, 0.0). Masking only the loss leaves a NaN gradient.",
        births=(Birth.DATA,),
        when=lambda c: c.is_label,
    ),
    Rule(
        "bad-batch",
        "bad-input",
        "The batch already holds {fault} when it arrives; the model did not make it.",
        "Clean this input where it is loaded: drop those rows, or fill them, as with "
        "tf.where(tf.math.is_finite(x), x, 0.0).",
        births=(Birth.DATA,),
    ),
    Rule(
        "spoiled-between-steps",
        "bad-weights",
        "This variable held a NaN or Inf before the one step that was dumped. It was loaded so, or "
        "was changed outside the training steps, as by validation or a callback.",
        _REPAIR_WEIGHTS,
        births=(Birth.WEIGHTS,),
        when=lambda c: c.follows_undumped_steps,
        blameless_data=_WEIGHTS_WERE_BAD,
    ),
    Rule(
        "bad-weights",
        "bad-weights",
        "These values already held {fault} when first used; no op of this run computed it.",
        _REPAIR_WEIGHTS,
        births=(Birth.WEIGHTS,),
        blameless_data=_WEIGHTS_WERE_BAD,
    ),
    Rule(
        "row-all-masked",
        "empty-mask",
        "Every position of some row is masked with -inf, so {op} has nothing left to weigh.",
        "Drop rows that are all padding, or mask with a large finite number "
        "(x.dtype.min / 2) in place of -inf.",
        ops=("softmax", "max", "min", "max-pool"),
        births=(Birth.TURNED,),
        trait=Trait.NOT_FINITE,
    ),
    Rule(
        "measured-divergence",
        "divergence",
        "Training diverged: {growth}, until a value overflowed.",
        "Lower the learning rate, scale the inputs to about unit size, or clip gradients.",
        births=(Birth.MADE, Birth.TURNED),
        when=lambda c: c.growth and (c.birth is Birth.TURNED or c.only_overflows),
        blameless_data="No one batch is to blame: the run was diverging before it.",
    ),
    Rule(
        "mask-in-arithmetic",
        "inf-arithmetic",
        "An infinity that was put there on purpose reached {op}, where Inf - Inf and 0 * Inf are "
        "NaN and a sum stays infinite.",
        "Use a large finite number in its place (x.dtype.min / 2), or select with tf.where "
        "instead of multiplying by a mask.",
        births=(Birth.TURNED,),
        trait=Trait.NOT_FINITE,
    ),
    Rule(
        "gradient-past-a-where",
        "masked-branch-gradient",
        "tf.where keeps this {forward} out of the loss, but its gradient is still computed: "
        "0 times Inf or NaN is NaN.",
        _SAFE_WHERE,
        when=lambda c: (c.op.meaning.partial or c.op.meaning.grows) and c.leaks_past_a_where,
        trait=Trait.ZERO,
    ),
    Rule(
        "slope-at-zero",
        "singular-gradient",
        "{forward} is finite at these values but its slope is not: the operand {zeros}.",
        "Keep the operand away from 0, as in tf.sqrt(x + {epsilon}); for a norm or a distance, "
        "add it to the sum of squares.",
        when=lambda c: c.is_partial_gradient and c.pole_may_be_zero and c.forward.kind != "bounded",
        trait=Trait.ZERO,
    ),
    Rule(
        "slope-at-an-edge",
        "singular-gradient",
        "{forward} is finite at the edge of its domain, but its slope there is not.",
        "Clip the operand to just inside the domain: {clip}.",
        when=lambda c: c.is_partial_gradient and c.forward.kind == "bounded",
    ),
    Rule(
        "nothing-to-reduce",
        "empty-reduction",
        "{op} was taken over no values at all.",
        "Handle the empty case: tf.math.divide_no_nan(tf.reduce_sum(x), tf.cast(tf.size(x), "
        "x.dtype)). Under a strategy, a short last batch can leave a replica empty; use "
        "tf.nn.compute_average_loss or drop_remainder=True.",
        when=lambda c: (
            (c.op.meaning.reduces or c.op.kind == "batch-norm") and c.operand(0).size == 0
        ),
        trait=Trait.EMPTY,
    ),
    Rule(
        "masked-average",
        "empty-mask",
        "{quotient}. {rows} every position is masked, so the average has nothing to divide by.",
        "Drop or fill the rows that are all padding (text of only punctuation tokenizes to "
        "nothing), or divide by tf.maximum(count, 1).",
        ops=("divide",),
        when=lambda c: c.zeros.reason == "mask" and c.zeros.summed,
        trait=Trait.ZERO,
    ),
    Rule(
        "dropped-probabilities",
        "zero-division",
        "{quotient}. The divisor {zeros}.",
        "Move the Dropout before the output layer: probabilities must not be dropped.",
        ops=("divide",),
        when=lambda c: c.pole_may_be_zero and c.zeros.reason == "dropout",
        trait=Trait.ZERO,
        blameless_data="The data is not to blame: Dropout chose the zeros at random.",
    ),
    Rule(
        "lost-epsilon",
        "zero-division",
        "{quotient}. The divisor {zeros}.",
        "Use an epsilon that {dtype} can hold, such as {epsilon}, or compute this in float32.",
        ops=_INVERSES,
        when=lambda c: c.pole_may_be_zero and c.zeros.reason == "epsilon",
        trait=Trait.ZERO,
        blameless_data="The data is not to blame: the epsilon is.",
    ),
    Rule(
        "zero-divisor",
        "zero-division",
        "{quotient}. The divisor {zeros}.",
        "Keep the divisor away from 0 with tf.maximum(divisor, {epsilon}), or use "
        "tf.math.divide_no_nan if 0 is the right result there.",
        ops=_INVERSES,
        when=lambda c: c.pole_may_be_zero and not (c.op.kind == "rsqrt" and c.result.nan),
        trait=Trait.ZERO,
    ),
    Rule(
        "zero-setting",
        "zero-division",
        "The fused update divided 0 by 0 inside the variable: one of its settings, most likely "
        "epsilon, is 0, and so is some gradient.",
        "Give the optimizer an epsilon that {dtype} can hold, such as {epsilon}.",
        when=lambda c: has_a_zero_setting(c.op),
        blameless_data="The data is not to blame: the optimizer's settings are.",
    ),
    Rule(
        "label-off-the-end",
        "bad-label",
        "log(0). The operand {zeros}.",
        "Keep labels between 0 and the number of classes minus 1, or add the missing class.",
        ops=("log", "log1p"),
        when=lambda c: c.zeros.reason == "label" and not c.result.nan,
        trait=Trait.ZERO,
    ),
    Rule(
        "log-of-saturated",
        "log-of-zero",
        "log(0). The operand {zeros}.",
        "Work from the logits: tf.nn.log_softmax, tf.math.log_sigmoid, or a loss with "
        "from_logits=True. Check the scale of the inputs too.",
        ops=("log", "log1p"),
        when=lambda c: not c.result.nan and c.zeros.reason in ("underflow", "saturation"),
        trait=Trait.ZERO,
    ),
    Rule(
        "log-of-zero",
        "log-of-zero",
        "log(0). The operand {zeros}.",
        "Keep the operand above 0, as in tf.math.log(tf.maximum(x, {epsilon})).",
        ops=("log",),
        when=lambda c: not c.result.nan and c.pole_may_be_zero,
        trait=Trait.ZERO,
    ),
    Rule(
        "log1p-of-minus-one",
        "log-of-zero",
        "log(0): the operand of {op} reached -1.",
        "Keep the operand above -1, as in tf.math.log1p(tf.maximum(x, -1 + {epsilon})).",
        ops=("log1p",),
        when=lambda c: not c.result.nan,
        trait=Trait.NEGATIVE,
    ),
    Rule(
        "negative-operand",
        "out-of-domain",
        "{op} was given {negatives}, for which it has no real result.",
        "Keep the operand positive with tf.maximum(x, {epsilon}), or fix what made it negative.",
        ops=("sqrt", "rsqrt", "power", "log", "log1p"),
        when=lambda c: not c.result.inf or c.result.nan,
        trait=Trait.NEGATIVE,
    ),
    Rule(
        "zero-to-negative-power",
        "zero-division",
        "0 was raised to a negative power: the base {zeros}.",
        "Keep the base away from 0 with tf.maximum(x, {epsilon}).",
        ops=("power",),
        when=lambda c: c.operand(0).zero and c.operand(1).negative,
        trait=Trait.ZERO,
    ),
    Rule(
        "outside-domain",
        "out-of-domain",
        "{op} was given a value outside the range on which it is defined.",
        "Clip the operand to just inside that range: {clip}.",
        ops=("bounded", "special"),
    ),
    Rule(
        "singular-matrix",
        "singular-matrix",
        "{forward} was given a matrix that is singular, or not positive definite, to working "
        "precision.",
        "Add jitter to the diagonal, matrix + 1e-6 * tf.eye(n), and look for duplicate rows.",
        when=lambda c: c.forward.kind == "factorize",
    ),
    Rule(
        "unusable-label",
        "bad-label",
        "{op} had finite logits, so a label is out of range or cannot be aligned with them.",
        "Keep labels between 0 and the number of classes minus 1, and no longer than the logits.",
        ops=("label-loss",),
    ),
    Rule(
        "unscalable-gradient",
        "overflow",
        "The gradients are too large for {dtype}, whose limit is {largest}, and lowering the loss "
        "scale did not bring them within it. So the loss scaler goes on skipping the updates.",
        "Make the gradients smaller: average the loss rather than summing it, and scale the "
        "targets and inputs to about unit size. Or train in mixed_bfloat16 or float32.",
        when=lambda c: c.stalls_a_scaler and (c.op.kind == "cast" or c.can_overflow),
        blameless_data="No one batch is to blame: the updates of many are skipped.",
    ),
    Rule(
        "narrowing-cast",
        "overflow",
        "A value is too large for {dtype}, whose limit is {largest}.",
        "Scale or clip the value before the cast, or keep this part in float32.",
        ops=("cast",),
    ),
    Rule(
        "exponential",
        "overflow",
        "{op} overflows {dtype} for any operand above about {exp_limit}.",
        "Bound the operand with tf.clip_by_value or use softplus, and check the scale of the "
        "inputs. For a softmax or a log of sums, use tf.nn.softmax or tf.reduce_logsumexp.",
        ops=("exp",),
    ),
    Rule(
        "overflow-on-rows",
        "overflow",
        "A value overflowed on these rows. The steps before show no divergence.",
        "Scale the inputs to about unit size, and look for outliers.",
        when=lambda c: c.looks_diverged and c.has_guilty_rows,
    ),
    Rule(
        "likely-divergence",
        "divergence",
        "Finite values grew past the limit of {dtype} ({largest}) across the batch, after earlier "
        "steps had updated the weights: training has most likely diverged.",
        "Lower the learning rate, scale the inputs to about unit size, or clip gradients "
        "(clipnorm=1.0).",
        when=lambda c: c.looks_diverged,
        blameless_data="No one batch is likely to blame: the weights grew over several steps.",
    ),
    Rule(
        "overflow",
        "overflow",
        "The result of {op} is too large for {dtype}, whose limit is {largest}.",
        "Scale the inputs to about unit size and look for outliers. In float16, use loss scaling "
        "and keep sums and losses in float32.",
        when=lambda c: c.can_overflow,
    ),
)

UNKNOWN = Rule(
    "unknown",
    "unknown",
    "No rule explains why {op} gave {fault} here; its operands are the evidence.",
    "",
)
LABEL_ERROR = Rule(
    "label-out-of-range",
    "bad-label",
    "A sparse label is outside 0 to {last_class}. Under XLA or on a GPU that gives a NaN loss; "
    "otherwise it raises an error.",
    "Number the classes from 0, give the last layer one unit for each, and pass padding as "
    "`ignore_class`.",
)
"""For an op that raised, and so left no result to have conditions."""
BY_NAME = {rule.name: rule for rule in (*RULES, UNKNOWN, LABEL_ERROR)}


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
    grounds = Grounds(
        rule.name,
        op.type,
        conditions.forward.type,
        conditions.finding.origin.tensor.health,
        pole.health if pole else None,
        conditions.narrow,
        _upstream(conditions, rule),
        conditions.growth if rule.kind == "divergence" else None,
    )
    return Cause(rule.kind, grounds=grounds)


def _upstream(conditions: Conditions, rule: Rule) -> Upstream | None:
    op, lineages = conditions.op, conditions.finding.lineages
    if rule.trait is Trait.ZERO and op.pole and op.pole.has_zeros:
        maker = conditions.zeros.maker
        source = maker.place.source
        return Upstream(
            conditions.zeros.reason, maker.type, maker.name, source.line if source else None
        )
    if conditions.birth is Birth.DATA and conditions.leaks_past_a_where:
        return Upstream("past-a-where")
    if conditions.birth is Birth.TURNED and rule.trait is Trait.NOT_FINITE:
        for tensor in filter(lineages.of.__contains__, op.inputs):
            maker = lineages.of[tensor].origin.op
            return Upstream("infinity", maker.type, maker.name)
    if rule.kind == "overflow" and conditions.narrow and op.kind != "cast":
        return Upstream("float16")
    return None
