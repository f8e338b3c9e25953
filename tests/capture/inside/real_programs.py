"""Programs as people write them: the same to the bit under watch, and diagnosed when they fail."""

import numpy as np
import pytest
import tensorflow as tf

import tfdbg_triage
from tests.capture.inside.releases import IS_EARLY_KERAS_3, IS_KERAS_2, keras

layers = keras.layers


def table(faulty, shape=(4,)):
    x = np.random.default_rng(0).uniform(0.5, 1, (192, *shape)).astype("float32")
    x[100].flat[0] = -1 if faulty else 1
    return x, np.ones((192, 1), "float32")


def build(*inner, shape=(4,)):
    return keras.Sequential(
        [keras.Input(shape), layers.Lambda(tf.math.log), *inner, layers.Dense(1)]
    )


def fit(model, faulty, optimizer="adam", compiled=(), **options):
    model.compile(optimizer, "mse", **dict(compiled))
    model.fit(*table(faulty, model.input_shape[1:]), 16, shuffle=False, verbose=0, **options)
    return model.get_weights()


def recurrent(faulty, folder):
    both_ways = layers.Bidirectional(layers.LSTM(3, dropout=0.1, return_sequences=True))
    # With Keras 2's draws inside a loop, even two bare runs differ now and then.
    last = layers.GRU(2, recurrent_dropout=0.2, unroll=IS_KERAS_2)
    return fit(build(both_ways, last, shape=(5, 2)), faulty)


def with_callbacks(faulty, folder):
    callbacks = [
        keras.callbacks.ModelCheckpoint(str(folder / "last.weights.h5"), save_weights_only=True),
        keras.callbacks.EarlyStopping(restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=0),
    ]
    model = build(layers.Dense(4), layers.BatchNormalization())
    return fit(model, faulty, epochs=3, validation_split=0.25, callbacks=callbacks)


def averaged_and_clipped(faulty, folder):
    accumulates = {} if IS_KERAS_2 else {"gradient_accumulation_steps": 2}
    optimizer = keras.optimizers.AdamW(use_ema=True, global_clipnorm=1.0, **accumulates)
    model = build(layers.GaussianNoise(0.1), layers.Dense(4, kernel_constraint="max_norm"))
    return fit(model, faulty, optimizer, {"steps_per_execution": 3})


def mixed_precision(faulty, folder):
    model = build(layers.Dense(4, dtype="mixed_float16"), layers.Dense(4, dtype="mixed_bfloat16"))
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam())
    return fit(model, faulty, optimizer, {"jit_compile": True})


def batch_by_batch(faulty, folder):
    scaler, (x, y) = layers.Normalization(), table(faulty)
    scaler.adapt(table(False)[0])
    (model := build(scaler)).compile("adam", "mse")
    for part in np.split(x, 12):
        model.train_on_batch(part, y[:16]), model.predict_on_batch(x[:4])
    return model.get_weights()


def with_side_effects(faulty, folder):
    model, optimizer, calls = build(), keras.optimizers.Adam(), []
    generator = tf.random.Generator.from_seed(1)

    @tf.function
    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y + generator.normal(())) ** 2)
        tf.py_function(lambda: calls.append(1), [], [])
        return tape.gradient(loss, model.trainable_variables)

    for batch in tf.data.Dataset.from_tensor_slices(table(faulty)).batch(16):
        optimizer.apply_gradients(zip(gradients(*batch), model.trainable_variables, strict=True))
    return [*model.get_weights(), generator.state, len(calls)]


def eager_inference(faulty, folder):
    return list(map(build(), np.split(table(faulty)[0], 12)))


@pytest.mark.parametrize(
    "program",
    [
        recurrent,
        with_callbacks,
        averaged_and_clipped,
        mixed_precision,
        batch_by_batch,
        with_side_effects,
        eager_inference,
    ],
)
def test_a_program(tmp_path, program, capsys):
    def run(faulty):
        keras.utils.set_random_seed(0)
        return program(faulty, tmp_path)

    with tfdbg_triage.capture(tmp_path / "logs") as healthy:
        watched = run(False)
    with tfdbg_triage.capture(tmp_path / "logs") as failing:
        run(True)

    # There, constant folding rounds one weight's last bit the other way.
    ulps = int(IS_EARLY_KERAS_3 and program is batch_by_batch)
    for ours, bare in zip(watched, run(False), strict=True):
        np.testing.assert_array_max_ulp(np.float32(ours), np.float32(bare), ulps)
    assert healthy.diagnosis.verdict == "clean"
    found = failing.diagnosis
    assert (found.origin.op_type, found.when.step, found.rows, found.gaps) == ("Log", 6, (4,), ())
    assert "Error" not in capsys.readouterr().err


def test_a_plot_inside_the_loop_stops_nothing(tmp_path):
    weight = tf.Variable(0.0)
    step = tf.function(lambda x: weight.assign_add(tf.reduce_mean(x)))

    with tfdbg_triage.capture(tmp_path):
        for _ in range(5):
            step(tf.ones((4, 2)))
            tf.math.log([3.0, -1.0, 5.0]).numpy()

    assert float(weight) == 5


def test_a_dump_of_all_steps_ends_before_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdbg_triage.recorder.full_dump._LEAST_FREE_BYTES", 1 << 62)

    with tfdbg_triage.capture(tmp_path, all_steps=True) as recording:
        fit(model := build(), False)

    assert int(model.optimizer.iterations) == 12
    assert recording.diagnosis.verdict == "inconclusive"
    assert "disk" in [gap.reason for gap in recording.diagnosis.gaps]
    assert dict(recording.diagnosis.run.steps).get("train", 0) <= 1


def test_a_graph_that_is_built_after_training_changes_nothing(tmp_path):
    with tfdbg_triage.capture(tmp_path) as recording:
        fit(build(), False)
        with tf.Graph().as_default():
            tf.constant(1.0) + 1

    assert recording.diagnosis.verdict == "clean" and recording.diagnosis.watch
