"""The reader, `capture`, `NanWatch` and `rerun` agree on what is harm, and on its step."""

import numpy as np
import pytest
import tensorflow as tf

import tfdbg_triage
from tests.conftest import cli

keras = tf.keras
BATCH, FAULTY_STEP = 32, 137


def f1(labels, predicted):
    """0/0 in every batch, since nothing is ever both."""
    hits = tf.reduce_sum(labels * 0 * predicted)
    return hits / hits


def build(**options):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(tf.math.log), *layers])
    model.compile("adam", "mse", **options)
    return model


def batches(steps, faulty=None):
    x = np.random.default_rng(0).uniform(0.5, 1, (steps * BATCH, 4)).astype("float32")
    if faulty is not None:
        x[faulty * BATCH + 5] = -1
    return tf.data.Dataset.from_tensor_slices((x, np.abs(x[:, :1]))).batch(BATCH)


def plainly(logdir, train):
    tf.debugging.experimental.enable_dump_debug_info(str(logdir), "FULL_HEALTH", -1)
    try:
        train([])
    finally:
        tf.debugging.experimental.disable_dump_debug_info()
    return tfdbg_triage.first_nan(logdir)


def captured(logdir, train):
    with tfdbg_triage.capture(logdir) as recording:
        train([])
    return recording.diagnosis


def dumped(logdir, train):
    with tfdbg_triage.capture(logdir, all_steps=True) as recording:
        train([])
    return recording.diagnosis


def watched(logdir, train):
    watch = tfdbg_triage.NanWatch(logdir)
    train([watch])
    return watch.diagnosis


in_every_way = pytest.mark.parametrize("observed", [plainly, captured, dumped, watched])


@in_every_way
def test_a_metric_stops_nothing(tmp_path, observed):
    epochs = []

    def train(callbacks):
        fit = build(metrics=[f1]).fit(batches(3), epochs=2, callbacks=callbacks, verbose=0)
        epochs.extend(fit.history["f1"])

    found = observed(tmp_path, train)

    assert len(epochs) == 2 and np.isnan(epochs).all()
    if observed is watched:
        assert found is None
    else:
        assert (found.verdict, found.harmless[0].cause.kind) == ("harmless", "zero-division")


@in_every_way
def test_a_metric_hides_no_later_fault_and_fails_no_rerun(tmp_path, observed):
    def train(callbacks):
        build(metrics=[f1]).fit(batches(9, faulty=6), callbacks=callbacks, verbose=0)

    found = observed(tmp_path, train)

    assert (found.verdict, found.origin.op_type, found.when.step) == ("harmful", "Log", 6)
    if observed is not plainly:
        assert found.rows == (5,)
        fixed = build(metrics=[f1])
        assert not tfdbg_triage.rerun(tmp_path, fixed).finite
        fixed = build(metrics=[f1])
        fixed.layers[0].function = tf.abs
        assert tfdbg_triage.rerun(tmp_path, fixed).finite


@pytest.mark.parametrize("observed", [plainly, captured])
def test_a_nan_that_leaves_through_argmax_is_harm(tmp_path, observed):
    def picker(scores):
        return tf.function(lambda x: tf.argmax(scores(x), axis=1))

    def predict(_):
        pick = picker(tf.math.log)
        for x in batches(4, faulty=2).map(lambda x, _: x):
            pick(x)

    found = observed(tmp_path, predict)

    assert (found.origin.op_type, found.when.step, found.damage[0].through) == ("Log", 2, "ArgMax")
    if observed is captured:
        assert not tfdbg_triage.rerun(tmp_path, picker(tf.math.log)).finite
        assert tfdbg_triage.rerun(tmp_path, picker(tf.abs)).finite


def scaled(target, steps, callbacks):
    keras.utils.set_random_seed(1)
    half = keras.layers.Dense(1, dtype="mixed_float16")
    model = keras.Sequential([keras.Input((4,)), half, keras.layers.Activation("linear")])
    model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1e-4)), "mse")
    data = batches(steps).map(lambda x, y: (x, y * target))
    model.fit(data, callbacks=callbacks, verbose=0)


@in_every_way
def test_a_scaler_that_finds_its_scale_does_no_harm(tmp_path, observed):
    found = observed(tmp_path, lambda callbacks: scaled(100, 25, callbacks))

    if observed is watched:
        assert found is None
    else:
        assert found.verdict == "harmless" and 3 < found.skipped_updates.count < 15


@in_every_way
def test_a_scaler_that_skips_every_update_is_harm(tmp_path, observed):
    found = observed(tmp_path, lambda callbacks: scaled(1e14, 25, callbacks))

    assert (found.verdict, found.skipped_updates.count) == ("harmful", 25)
    assert "25 of 25" in found.summary


def test_a_watched_fault_has_its_true_step_everywhere(tmp_path):
    data = batches(150, faulty=FAULTY_STEP)
    found = watched(tmp_path, lambda callbacks: build().fit(data, callbacks=callbacks, verbose=0))
    run = tfdbg_triage.load(tmp_path)

    assert {found.when.step, *(damage.when.step for damage in found.damage)} == {FAULTY_STEP}
    assert set(run.ops(step=FAULTY_STEP).step) == {FAULTY_STEP} == {max(run.steps().step)}
    for figure in (run.plot_timeline(), run.plot_history(), run.plot_loss()):
        assert str(FAULTY_STEP) in figure.to_json().partition('"template"')[0]
    assert "step 0" not in run.to_html(linked_scripts=True)
    for command in (["first-nan"], ["trace", found.origin.op_name], ["ops", "--non-finite"]):
        printed = cli(command[0], tmp_path, *command[1:]).stdout
        assert str(FAULTY_STEP) in printed and "step 0" not in printed
    tfdbg_triage.pack(tmp_path, tmp_path / "packed")
    assert tfdbg_triage.first_nan(tmp_path / "packed").when == found.when
