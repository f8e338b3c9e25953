"""Programs with known answers are diagnosed rightly from TensorFlow's own dump."""

import json
import re
from pathlib import Path

import pytest

import tfdbg_triage
from tests.answers import misses
from tests.recording import record

TESTS = Path(__file__).parent
PROGRAMS = sorted(
    script for kind in ("cases", "reports", "field") for script in TESTS.glob(f"{kind}/*/train.py")
)


@pytest.mark.parametrize("script", PROGRAMS, ids=lambda script: script.parent.name)
def test_diagnosis_matches_the_known_answer(script):
    expected = json.loads(script.with_name("expected.json").read_text())

    found = tfdbg_triage.first_nan(record(script))

    assert [str(miss) for miss in misses(expected, found.to_dict())] == [], expected["summary"]
    printed = " ".join(str(found).split())
    for key in {"says", "never_says"} - set(expected.get("needs_capture", ())):
        for pattern in expected.get(key, ()):
            assert bool(re.search(pattern, printed, re.IGNORECASE)) == (key == "says"), printed


SESSION = """
import numpy as np, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
x, w = tf.placeholder(tf.float32, (2, 2)), tf.Variable(np.eye(2, dtype="float32"), name="kernel")
loss = -tf.reduce_mean(tf.log(tf.nn.softmax(x @ w)))
train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for size in (1, 1e4, 1):
        session.run([loss, train], {x: np.eye(2) * size})
"""


def test_a_sessions_variable_goes_by_its_own_name(program):
    found = tfdbg_triage.first_nan(program(SESSION))

    assert [damage.owner for damage in found.damage if damage.kind == "variable"] == ["kernel"]
