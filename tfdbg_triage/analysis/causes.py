"""The rules that name a cause. The first that fits wins; to teach a new one, add a row."""

from collections.abc import Callable
from typing import NamedTuple

from tfdbg_triage.analysis.conditions import Conditions
from tfdbg_triage.analysis.lineage import has_a_zero_setting
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.analysis.routes import Trait
from tfdbg_triage.model.ops import Kind

_INVERSES: tuple[Kind, ...] = ("divide", "invert", "rsqrt")
_SAFE_WHERE = (
    "Make the operand safe before the op, not only its result after it: "
    "tf.where(ok, f(tf.where(ok, x, 1.0)), 0.0)."
)
_REPAIR_WEIGHTS = (
    "Check what was loaded (a checkpoint, set_weights or a pretrained table) with "
    "np.isfinite, and repair it or load an earlier one."
)
_USE_LOGITS = (
    "Work from the logits: tf.nn.log_softmax, tf.math.log_sigmoid, or a loss with "
    "from_logits=True. Check the scale of the inputs too."
)
_SLOPE_OF_LOG = "log(0) has no slope, and the operand of {forward} {zeros}."
_WEIGHTS_WERE_BAD = "This batch is not to blame: the weights were bad before they met it."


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
        when=lambda c: c.input_role == "label",
    ),
    Rule(
        "bad-sample-weights",
        "bad-input",
        "This input holds {fault} when it arrives. It scales the loss, as sample weights do.",
        "Fix the code that computes the sample weights: look for a division by a sum or a "
        "standard deviation that can be 0. A weight of 0 leaves a row out.",
        births=(Birth.DATA,),
        when=lambda c: c.input_role == "weight",
    ),
    Rule(
        "bad-column",
        "bad-input",
        "Every row of the batch holds {fault} in {columns} when it arrives.",
        "Drop or repair {columns} where the data is prepared. Standardizing a constant column "
        "gives 0 / 0 in every record.",
        births=(Birth.DATA,),
        when=lambda c: c.whole_columns,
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
        "bad-statistics",
        "bad-weights",
        "The mean or the variance of a Normalization layer has {fault}. They come from adapt(), "
        "where one bad value in a column is enough, or from the layer's arguments.",
        "Clean the data before it goes to adapt(), as well as before training.",
        births=(Birth.WEIGHTS,),
        when=lambda c: c.first_reader.place.layer_class == "Normalization",
        blameless_data="This batch is not to blame: the statistics were bad before they met it.",
    ),
    Rule(
        "spoiled-between-steps",
        "bad-weights",
        "This variable held a NaN or Inf before this step. It was loaded so, or was changed "
        "outside the steps, as by a callback.",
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
        "measured-creep",
        "divergence",
        "This layer's values grew over many steps: {growth}, until they passed the limit of "
        "{dtype}.",
        "Lower the learning rate, or add weight decay. A normalization layer hides such growth "
        "from the loss.",
        when=lambda c: c.growth and c.growth.figure == "activation" and c.only_overflows,
        blameless_data="No one batch is to blame: the layer was growing long before it.",
    ),
    Rule(
        "measured-divergence",
        "divergence",
        "Training diverged: {growth}, until a value overflowed.",
        "Lower the learning rate, scale the inputs to about unit size, or clip gradients.",
        births=(Birth.MADE, Birth.TURNED),
        when=lambda c: (
            c.growth
            and c.growth.figure != "activation"
            and (c.birth is Birth.TURNED or c.only_overflows)
        ),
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
        "slope-of-a-saturated-log",
        "log-of-zero",
        _SLOPE_OF_LOG,
        _USE_LOGITS,
        when=lambda c: c.is_slope_of_log and c.zeros.reason in ("underflow", "saturation"),
        trait=Trait.ZERO,
    ),
    Rule(
        "slope-of-log-of-zero",
        "log-of-zero",
        _SLOPE_OF_LOG,
        "Floor the operand, not the result: tf.math.log(tf.maximum(x, {epsilon})).",
        when=lambda c: c.is_slope_of_log,
        trait=Trait.ZERO,
    ),
    Rule(
        "slope-of-a-power",
        "singular-gradient",
        "{forward} is finite at these values, but its slope raises the base to a negative power, "
        "and the base {zeros}.",
        "Keep the base away from 0 with tf.maximum(x, {floor}), or write whole powers as "
        "products, such as x * x.",
        when=lambda c: c.is_partial_gradient and c.pole_may_be_zero and c.forward.kind == "power",
        trait=Trait.ZERO,
    ),
    Rule(
        "slope-of-a-complex-zero",
        "singular-gradient",
        "{forward} is finite at these values but its slope is not: the operand {zeros}.",
        "Move the complex value off 0 first, as in z + {floor}, or leave such entries out.",
        when=lambda c: c.is_partial_gradient and c.forward.kind == "from-complex",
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
        "window-too-wide",
        "empty-reduction",
        "{op} was taken over no values at all.",
        'Give that layer padding="same", or pad every input to at least its window.',
        when=lambda c: c.op.meaning.reduces and c.comes_of("emptied"),
        trait=Trait.EMPTY,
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
        "all-labels-ignored",
        "empty-mask",
        "{quotient}. Every label here is the one that is ignored, so the loss has nothing to "
        "average over.",
        "Drop such batches, or leave those labels out by a sample weight of 0 in place of "
        "`ignore_class`. In a loss of your own, divide by tf.maximum(count, 1).",
        ops=("divide",),
        when=lambda c: c.pole_may_be_zero and c.zeros.reason == "ignored" and c.zeros.summed,
        trait=Trait.ZERO,
    ),
    Rule(
        "text-of-no-tokens",
        "empty-mask",
        "{quotient}. {rows} every position is masked, so the average has nothing to divide by.",
        "Drop or fill the rows that are all padding (text of only punctuation tokenizes to "
        "nothing), or divide by tf.maximum(count, 1).",
        ops=("divide",),
        when=lambda c: c.counts_a_mask and c.tokenizes,
        trait=Trait.ZERO,
    ),
    Rule(
        "masked-average",
        "empty-mask",
        "{quotient}. {rows} every position is masked, so the average has nothing to divide by.",
        "Drop or fill the rows that are all padding, or divide by tf.maximum(count, 1).",
        ops=("divide",),
        when=lambda c: c.counts_a_mask,
        trait=Trait.ZERO,
    ),
    Rule(
        "spread-of-one-value",
        "zero-division",
        "{quotient}. The divisor is the spread of a single value, which is always 0.",
        "Do not standardize a batch of one row, or add an epsilon: (x - mean) / (std + {floor}).",
        ops=_INVERSES,
        when=lambda c: c.pole_may_be_zero and c.zeros.reason == "single",
        trait=Trait.ZERO,
    ),
    Rule(
        "random-zero",
        "log-of-zero",
        "log(0). The operand {zeros}.",
        "Draw from an open interval, as in tf.random.uniform(shape, minval={epsilon}).",
        ops=("log",),
        when=lambda c: c.pole_may_be_zero and not c.result.nan and c.zeros.reason == "random",
        trait=Trait.ZERO,
        blameless_data="The data is not to blame: a random draw was exactly 0.",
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
        blameless_data="The epsilon is to blame: it was meant to allow for such values.",
    ),
    Rule(
        "zero-divisor",
        "zero-division",
        "{quotient}. The divisor {zeros}.",
        "Keep the divisor away from 0 with tf.maximum(divisor, {floor}), or use "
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
        _USE_LOGITS,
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
        "wrapped-integer",
        "overflow",
        "{op} was given {negatives}, for which it has no real result.",
        "Cast to a float or to tf.int64 before that arithmetic, not after it.",
        when=lambda c: c.comes_of("wrapped"),
        trait=Trait.NEGATIVE,
    ),
    Rule(
        "variable-out-of-range",
        "out-of-domain",
        "{op} was given {negatives}, for which it has no real result.",
        "Train an unbounded variable and use tf.nn.softplus of it, or give the variable a "
        "constraint that keeps it above 0.",
        ops=("sqrt", "rsqrt", "power", "log"),
        when=lambda c: c.comes_of("stepped"),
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
        "overflow-in-clipping",
        "overflow",
        "The gradients were finite, but the squares that clipping takes for their norm are too "
        "large for {dtype}. So the clipping itself spoils the update.",
        "Scale the inputs to about unit size and look for outliers, or clip by value (clipvalue) "
        "in place of the norm.",
        when=lambda c: c.op.place.clips and c.can_overflow,
    ),
    Rule(
        "constant-column",
        "overflow",
        "The result of {op} is too large for {dtype}, whose limit is {largest}.",
        "Drop the columns that were constant in the data that the variance came from, or give the "
        "layer a variance of 1 for them.",
        when=lambda c: c.comes_of("constant-column"),
    ),
    Rule(
        "summed-mask",
        "overflow",
        "The result of {op} is too large for {dtype}, whose limit is {largest}.",
        "Mask with a smaller number, such as {mask}, or join the masks before they are applied.",
        when=lambda c: c.comes_of("lowest-float"),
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
        "steps had updated the weights: training has most likely diverged. Counts alone cannot "
        "rule out a batch of outliers.",
        "Lower the learning rate, scale the inputs to about unit size, or clip gradients "
        "(clipnorm=1.0).",
        when=lambda c: c.looks_diverged,
        blameless_data="No one batch is likely to blame: the weights grew over several steps.",
    ),
    Rule(
        "overflow-in-float16",
        "overflow",
        "The result of {op} is too large for {dtype}, whose limit is {largest}.",
        "Scale the inputs to about unit size and look for outliers. Use loss scaling, and keep "
        "sums and losses in float32.",
        when=lambda c: c.can_overflow and c.narrow,
    ),
    Rule(
        "overflow",
        "overflow",
        "The result of {op} is too large for {dtype}, whose limit is {largest}.",
        "Scale the inputs to about unit size and look for outliers. If the loss was rising before, "
        "lower the learning rate.",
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
