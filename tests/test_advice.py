"""Each kind's advice, applied to a failing program, makes it run finite."""

import typing

import pytest

import tfdbg_triage
from tests.conftest import TESTS
from tests.recording import record
from tfdbg_triage.analysis.causes import RULES


class Advice(typing.NamedTuple):
    kind: str
    case: str
    says: str
    before: str
    after: str


FINITE_OR_ZERO = "tf.where(tf.math.is_finite({0}), {0}, 0.0)"
ADVICE = [
    Advice(
        "empty-mask",
        "two-tower-keras3",
        "Drop or fill the rows",
        ".batch(8)",
        '.filter(lambda r: tf.strings.regex_full_match(r["blurb"], ".*[a-z].*")).batch(8)',
    ),
    Advice(
        "empty-mask", "review-attention-c", "x.dtype.min / 2", "-np.inf", "logits.dtype.min / 2"
    ),
    Advice(
        "zero-division",
        "running-scaler",
        "tf.maximum(divisor, 1e-7)",
        "(count - 1.0)",
        "tf.maximum(count - 1.0, 1e-7)",
    ),
    Advice("zero-division", "adam-float16-epsilon", "such as 1e-4", "1e-8", "1e-4"),
    Advice("zero-division", "fused-adam", "such as 1e-7", "1e-50", "1e-7"),
    Advice(
        "zero-division",
        "three-class-dropout",
        "Move the Dropout before the output",
        '    layers.Dense(3, activation="softmax", name="classes"),\n'
        '    layers.Dropout(0.3, seed=3, name="dropout"),',
        '    layers.Dropout(0.3, seed=3), layers.Dense(3, activation="softmax"),',
    ),
    Advice(
        "log-of-zero",
        "mask-then-log-target",
        "tf.math.log(tf.maximum(x, 1e-7))",
        "log(yb)",
        "log(tf.maximum(yb, 1e-7))",
    ),
    Advice(
        "log-of-zero",
        "module-log-softmax",
        "tf.nn.log_softmax",
        "tf.math.log(probs)",
        "tf.nn.log_softmax(probs.op.inputs[0])",
    ),
    Advice(
        "out-of-domain",
        "eager-pow-negative",
        "tf.maximum(x, 1e-7)",
        "tf.pow(v,",
        "tf.pow(tf.maximum(v, 1e-7),",
    ),
    Advice(
        "out-of-domain",
        "tape-over-function-acos",
        "tf.clip_by_value(x, -1 + 1e-6, 1 - 1e-6)",
        "acos(cosine)",
        "acos(tf.clip_by_value(cosine, -1 + 1e-6, 1 - 1e-6))",
    ),
    Advice(
        "overflow",
        "rsqrt-warmup-then-cast",
        "clip the value before the cast",
        "tf.cast(xb,",
        "tf.cast(tf.clip_by_value(xb, 0, 1),",
    ),
    Advice(
        "overflow",
        "tabular-vae",
        "tf.clip_by_value",
        "tf.exp(log_variance)",
        "tf.exp(tf.clip_by_value(log_variance, -10, 10))",
    ),
    Advice("divergence", "sgd-regression", "Lower the learning rate", "SGD(2.0)", "SGD(0.01)"),
    Advice(
        "singular-gradient",
        "siamese-pairs",
        "tf.sqrt(x + 1e-7)",
        "sqrt(squared)",
        "sqrt(squared + 1e-7)",
    ),
    Advice(
        "masked-branch-gradient",
        "where-entropy-gradient",
        "tf.where(ok, f(tf.where(ok, x, 1.0)), 0.0)",
        "log(p)",
        "log(tf.where(p > 0, p, 1.0))",
    ),
    Advice(
        "bad-input",
        "dict-batch-missing-value",
        FINITE_OR_ZERO.format("x"),
        'features["income"]',
        FINITE_OR_ZERO.format('features["income"]'),
    ),
    Advice(
        "bad-label",
        "assay-panel-a",
        FINITE_OR_ZERO.format("y"),
        "(measured - predicted)",
        f"({FINITE_OR_ZERO.format('measured')} - predicted)",
    ),
    Advice(
        "bad-label", "four-class-likelihood", "add the missing class", "CLASSES = 4", "CLASSES = 5"
    ),
    Advice(
        "empty-reduction",
        "mean-of-no-positives",
        "tf.math.divide_no_nan(tf.reduce_sum(x)",
        "tf.reduce_mean(errors)",
        "tf.math.divide_no_nan(tf.reduce_sum(errors), tf.cast(tf.size(errors), errors.dtype))",
    ),
    Advice(
        "bad-weights",
        "pretrained-vectors",
        "repair it",
        "set_weights([vectors])",
        "set_weights([np.nan_to_num(vectors)])",
    ),
    Advice(
        "singular-matrix",
        "gp-cholesky-float64",
        "1e-6 * tf.eye(n)",
        "cholesky(gram)",
        "cholesky(gram + 1e-6 * tf.eye(6, dtype=gram.dtype))",
    ),
    Advice("empty-mask", "half-pooling", "tf.maximum(count, 1)", "1e-9", "1"),
    Advice("overflow", "house-prices", "clipvalue", "global_clipnorm", "clipvalue"),
    Advice(
        "bad-weights",
        "stock-returns",
        "adapt()",
        "returns.to_numpy())",
        "returns.dropna().to_numpy())",
    ),
    Advice(
        "singular-gradient",
        "beam-deflection",
        "tf.maximum(x, 1e-7)",
        "pow(x,",
        "pow(tf.maximum(x, 1e-7),",
    ),
]

MULTIPLIED_MASK = """
import numpy as np, tensorflow as tf
w = tf.Variable(tf.ones((3, 4)))
keep = tf.constant([1.0, 1.0, 1.0, 0.0])
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = -tf.nn.log_softmax(x @ w + (1 - keep) * -np.inf)[0, 0]
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss
for _ in range(2):
    step(np.ones((2, 3), "float32"))
"""


@pytest.mark.parametrize("advice", ADVICE, ids=lambda advice: advice.case)
def test_following_the_fix_ends_the_harm(advice, program):
    (script,) = TESTS.glob(f"*/{advice.case}/train.py")
    cause, source = tfdbg_triage.first_nan(record(script)).cause, script.read_text()

    fixed = tfdbg_triage.first_nan(program(source.replace(advice.before, advice.after)))

    assert cause.kind == advice.kind and advice.says in cause.fix
    assert fixed.verdict in ("clean", "harmless")


def test_following_the_fix_for_a_multiplied_mask_ends_the_harm(program):
    found = tfdbg_triage.first_nan(program(MULTIPLIED_MASK))
    fixed = tfdbg_triage.first_nan(program(MULTIPLIED_MASK.replace("-np.inf", "(x.dtype.min / 2)")))

    assert (found.origin.op_type, found.cause.kind) == ("Mul", "inf-arithmetic")
    assert "x.dtype.min / 2" in found.cause.fix
    assert fixed.verdict == "clean"


def test_every_kind_has_its_advice_tested_and_documented():
    kinds = {rule.kind for rule in RULES}
    page = (TESTS.parent / "docs" / "causes.md").read_text()

    assert kinds == {advice.kind for advice in ADVICE} | {"inf-arithmetic"}
    assert [kind for kind in kinds if f"`{kind}`" not in page] == []
