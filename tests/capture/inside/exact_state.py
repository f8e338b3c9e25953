"""What NanWatch leaves behind: the state of an unwatched twin, and the user's files."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tfdbg_triage
from tests.capture.inside.releases import IS_KERAS_2, keras
from tfdbg_triage.errors import UsageError

BATCH = 16
FIT = {"shuffle": False, "verbose": 0}


def batches(steps, *faulty, without=(), value=np.nan):
    x = np.random.default_rng(0).normal(size=(steps, BATCH, 4)).astype("float32")
    y = x @ np.array([[1], [2], [3], [4]], "float32")
    x[list(faulty), 3] = value
    y[list(faulty), 3] = 0
    kept = [step for step in range(steps) if step not in without]
    return tf.data.Dataset.from_tensor_slices((x[kept], y[kept]))


def root_of_error(y, predicted):
    """Finite for a row of zeros, where its gradient is not."""
    return tf.reduce_mean(tf.sqrt((y - predicted) ** 2))


def linear(loss="mse", optimizer=None, layers=(), **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, use_bias=False)])
    model.compile(optimizer or keras.optimizers.SGD(0.02), loss, **options)
    return model


def state(model):
    variables = model.optimizer.variables
    variables = [*model.variables, *(variables() if callable(variables) else variables)]
    return [np.array(variable.numpy()).tobytes() for variable in variables]


def is_finite(model):
    return all(np.isfinite(weights).all() for weights in model.get_weights())


class Meddler(keras.callbacks.Callback):
    """Changes variables between steps, as schedules, pruning and weight averaging do."""

    def __init__(self, ways, strength):
        super().__init__()
        self.ways, self.strength, self.states = ways, strength, []
        self.shrink = tf.function(lambda kernel: kernel.assign(0.99 * kernel))

    def on_train_batch_begin(self, batch, logs=None):
        kernel = self.model.layers[-1].kernel
        if "rate" in self.ways:
            self.model.optimizer.learning_rate.assign(0.02 / (1 + batch))
        if "anneal" in self.ways:
            self.strength.assign(min(1.0, batch / 10))
        if "clip" in self.ways and batch % 3 == 0:
            self.model.set_weights([np.clip(w, -0.9, 1.1) for w in self.model.get_weights()])
        if "function" in self.ways:
            self.shrink(kernel if IS_KERAS_2 else kernel.value)
        self.states.append(state(self.model))


@settings(max_examples=6, phases=[Phase.generate])
@given(
    optimizer=st.sampled_from(["SGD", "Adam", "RMSprop"]),
    layers=st.sets(st.sampled_from(["dense", "norm", "dropout"])),
    ways=st.sets(st.sampled_from(["rate", "anneal", "clip", "function"]), min_size=1),
    options=st.sampled_from([{}, {"jit_compile": True}, {"run_eagerly": True}]),
    every=st.integers(1, 40),
    fault=st.integers(1, 29),
)
def test_the_state_is_a_twins(tmp_path_factory, optimizer, layers, ways, options, every, fault):
    if IS_KERAS_2 and "jit_compile" in options:
        layers -= {"dropout"}  # Under XLA it ignores the seed, so there can be no twin.

    def train(data, *watch):
        keras.utils.set_random_seed(0)
        strength = tf.Variable(1.0, trainable=False)
        make = {
            "dense": lambda: keras.layers.Dense(8, "tanh"),
            "norm": keras.layers.BatchNormalization,
            "dropout": lambda: keras.layers.Dropout(0.2),
        }
        model = linear(
            lambda y, p: strength * tf.reduce_mean((y - p) ** 2),
            getattr(keras.optimizers, optimizer)(0.02),
            [make[name]() for name in sorted(layers)],
            **options,
        )
        models.append(model)
        model.fit(data, callbacks=[meddler := Meddler(ways, strength), *watch], **FIT)
        return state(model), meddler.states

    models, watch = [], tfdbg_triage.NanWatch(tmp_path_factory.mktemp("logs"), every)
    twin, before_each_step = train(batches(30))

    assert train(batches(30), watch)[0] == twin and watch.diagnosis is None
    assert train(batches(30, fault), watch)[0] == before_each_step[fault]
    assert (watch.diagnosis.when.step, watch.diagnosis.rows) == (fault, (3,))
    with tfdbg_triage.capture(tmp_path_factory.mktemp("logs")):
        assert train(batches(30))[0] == twin
    with tfdbg_triage.capture(tmp_path_factory.mktemp("logs")):
        train(batches(30, fault))
    assert state(models[-1]) == before_each_step[fault]


@pytest.mark.parametrize("decorate", [tf.function, lambda step: step])
def test_what_another_step_changes_survives(tmp_path, decorate):
    mine, theirs, turns = tf.Variable([1.0, 1.0]), tf.Variable([0.0, 0.0]), tf.Variable(0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.subtract(tf.math.log(x) * mine, theirs) ** 2)
        mine.assign_sub(0.05 * tape.gradient(loss, mine))
        return loss

    watched = tfdbg_triage.NanWatch(tmp_path).wrap(decorate(step))
    their_step = tf.function(lambda: theirs.assign_add(0.1 * (5 + mine - theirs)))
    with pytest.raises(tfdbg_triage.NanFound):
        for turn in itertools.count():
            their_step(), turns.assign_add(1)
            good = [variable.numpy().tolist() for variable in (mine, theirs, turns)]
            watched(tf.fill([8, 2], -1.0 if turn == 80 else 2.5))

    assert [variable.numpy().tolist() for variable in (mine, theirs, turns)] == good


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_random_ops_with_hidden_state_leave_the_exact_state(tmp_path, jit, in_a_loop):
    weight = tf.Variable(1.0)

    @tf.function(jit_compile=jit)
    def step(x):
        noise = (
            tf.map_fn(lambda v: v * tf.random.uniform(()), x)
            if in_a_loop
            else tf.random.uniform([8])
        )
        return weight.assign_add(tf.reduce_mean(tf.math.log(x) * noise))

    watched = tfdbg_triage.NanWatch(tmp_path).wrap(step)
    with pytest.raises(tfdbg_triage.NanFound):
        for turn in itertools.count():
            last_good = float(weight)
            watched(tf.fill([8], -1.0 if turn == 30 else 2.5))

    assert (turn, float(weight)) == (30, last_good)


def test_a_compiled_step_may_return_a_draw_of_dynamic_size(tmp_path):
    @tf.function(jit_compile=True)
    def step(x):
        return tf.random.uniform(tf.shape(tf.unique(x)[0]))

    watched = tfdbg_triage.NanWatch(tmp_path).wrap(step)

    assert [len(watched(tf.constant([1, 2, 2, n]))) for n in (1, 3)] == [2, 3]


def test_seeded_draws_go_on_as_they_would_have(tmp_path):
    def draws(watched_from, watched_until):
        tf.random.set_seed(5)
        step = tf.function(lambda: tf.random.normal(()))
        watched = tfdbg_triage.NanWatch(tmp_path).wrap(step)
        return [float((watched if watched_from <= n < watched_until else step)()) for n in range(9)]

    assert draws(0, 0) == draws(0, 4) == draws(3, 6)


@pytest.mark.parametrize("jit", [False, True])
def test_a_large_table_is_put_back_from_its_rows(tmp_path, jit):
    optimizer = "Adagrad" if IS_KERAS_2 else "SGD"  # Those that update only the rows looked up.

    def train(steps, *watch):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(50_000, 8), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        model.compile(getattr(keras.optimizers, optimizer)(0.1), "mse", jit_compile=jit)
        ids, y = np.random.default_rng(0).integers(0, 40, (400, 3)), np.ones((400, 1))
        y[23 * BATCH + 2] = np.nan
        model.fit(ids[: steps * BATCH], y[: steps * BATCH], BATCH, callbacks=list(watch), **FIT)
        return state(model)

    assert train(25, watch := tfdbg_triage.NanWatch(tmp_path, every=9)) == train(23)
    assert watch.diagnosis.rows == (2,)


def test_a_step_that_returns_nothing_is_caught_at_once(tmp_path):
    model = linear()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = root_of_error(y, model(x))
        weights = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    watched = tfdbg_triage.NanWatch(tmp_path).wrap(step)
    with pytest.raises(tfdbg_triage.NanFound) as raised:
        for batch in batches(20, 13, value=0):
            watched(*batch)
            assert is_finite(model)

    assert (raised.value.diagnosis.when.step, int(model.optimizer.iterations)) == (13, 13)


@pytest.mark.parametrize("saves", ["each epoch", "each fourth step", "in its own callback"])
def test_a_checkpoint_never_holds_ruined_weights(tmp_path, saves):
    model, path, saved = linear(root_of_error), str(tmp_path / "last.weights.h5"), []
    save_weights = model.save_weights
    vars(model)["save_weights"] = lambda *a, **k: (
        saved.append(is_finite(model)),
        save_weights(*a, **k),
    )
    saver = keras.callbacks.ModelCheckpoint(
        path, save_weights_only=True, save_freq="epoch" if saves == "each epoch" else 4
    )
    if saves == "in its own callback":
        saver = keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: model.save_weights(path)
        )
    callbacks = [saver, tfdbg_triage.NanWatch(tmp_path / "logs")]

    model.fit(batches(8, 7, value=0), steps_per_epoch=4, epochs=2, callbacks=callbacks, **FIT)

    assert len(saved) >= 2 and all(saved)


def test_weights_that_a_callback_spoiled_are_blamed_and_not_saved(tmp_path):
    def spoil(batch, logs):
        if batch == 5:
            model.set_weights([np.array([[np.nan], [1], [1], [1]])])

    model, watch, path = linear(), tfdbg_triage.NanWatch(tmp_path), tmp_path / "last.weights.h5"
    saver = keras.callbacks.ModelCheckpoint(str(path), save_weights_only=True)
    spoiler = keras.callbacks.LambdaCallback(on_batch_begin=spoil)

    model.fit(batches(8), callbacks=[saver, spoiler, watch], **FIT)

    assert (watch.diagnosis.cause.kind, watch.diagnosis.when.step) == ("bad-weights", 5)
    assert not path.exists()


def test_the_backup_of_a_stopped_run_is_kept_and_that_of_a_finished_one_is_not(tmp_path):
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    fit = {"callbacks": [backup, tfdbg_triage.NanWatch(tmp_path / "logs")], "epochs": 3, **FIT}

    linear().fit(batches(12, 10), steps_per_epoch=4, **fit)
    assert any(path.is_file() for path in Path(tmp_path, "backup").rglob("*"))

    assert linear().fit(batches(12), steps_per_epoch=4, **fit).epoch == [2]
    assert not any(path.is_file() for path in Path(tmp_path, "backup").rglob("*"))


@pytest.mark.parametrize("warm_up", [1500, 150])
def test_a_divergence_leaves_weights_from_before_it(tmp_path, warm_up, capsys):
    rate = keras.optimizers.schedules.PolynomialDecay(1e-4, warm_up, end_learning_rate=1.0)
    model = linear("mse", keras.optimizers.SGD(rate), [keras.layers.Dense(16, "relu")])
    untrained, watch = model.evaluate(batches(100), verbose=0), tfdbg_triage.NanWatch(tmp_path)

    model.fit(batches(100), epochs=40, callbacks=[watch], **FIT)

    assert watch.diagnosis.cause.kind == "divergence"
    assert model.evaluate(batches(100), verbose=0) < untrained
    assert f"before train step {int(model.optimizer.iterations)}, when" in capsys.readouterr().err


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_skipping_trains_as_if_the_batches_were_not_there(tmp_path, steps_per_execution):
    def train(data, *watch):
        options = {"metrics": ["mae"], "steps_per_execution": steps_per_execution}
        model = linear(
            "mse", keras.optimizers.Adam(), [keras.layers.BatchNormalization()], **options
        )
        history = model.fit(data, epochs=2, callbacks=list(watch), **FIT).history
        return model.get_weights(), [history["loss"], history["mae"]]

    watch, faulty = tfdbg_triage.NanWatch(tmp_path, every=7, on_harm="skip"), (0, 11, 12, 23)

    skipping, twin = train(batches(24, *faulty), watch), train(batches(24, without=faulty))

    assert all(map(np.array_equal, skipping[0], twin[0])) and skipping[1] == twin[1]
    assert [when.step for when in watch.skipped] == [*faulty, *(24 + step for step in faulty)]
    assert watch.diagnosis.when.step == 0 and not (tmp_path / "run-2").exists()


def test_skipping_stops_when_every_batch_fails(tmp_path):
    model, watch = linear(), tfdbg_triage.NanWatch(tmp_path, on_harm="skip")

    model.fit(batches(60, *range(5, 60)), callbacks=[watch], **FIT)

    assert len(watch.skipped) == 20 and int(model.optimizer.iterations) == 5


def test_raising_lets_a_scheduler_see_the_failure(tmp_path):
    model = linear()

    with pytest.raises(tfdbg_triage.NanFound, match="train step 3"):
        model.fit(
            batches(8, 3), callbacks=[tfdbg_triage.NanWatch(tmp_path, on_harm="raise")], **FIT
        )

    assert is_finite(model)
    with pytest.raises(UsageError, match="on_harm"):
        tfdbg_triage.NanWatch(tmp_path, on_harm="ignore")


def test_a_fault_in_validation_is_reported_and_changes_nothing(tmp_path):
    def train(*watch):
        model, fit = linear(metrics=["mae"]), {"validation_data": batches(4, 2), "epochs": 2, **FIT}
        history = model.fit(batches(8), callbacks=list(watch), **fit).history
        return state(model), repr(history)

    assert train(watch := tfdbg_triage.NanWatch(tmp_path)) == train()
    assert (str(watch.diagnosis.when), watch.diagnosis.rows) == ("validation step 2", (3,))


def test_a_metric_of_many_values_stops_nothing(tmp_path):
    class Shares(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="shares")
            self.total = self.add_weight(name="total", shape=(2,), initializer="zeros")

        def update_state(self, y, predicted, sample_weight=None):
            self.total.assign_add(tf.zeros(2) / tf.reduce_sum(0 * y))

        def result(self):
            return self.total + 0

        def reset_state(self):
            self.total.assign(tf.zeros(2))

    model = linear(metrics=[Shares()])

    model.fit(batches(12), callbacks=[tfdbg_triage.NanWatch(tmp_path, every=5)], **FIT)

    assert int(model.optimizer.iterations) == 12


def test_another_backend_is_left_alone(tmp_path, monkeypatch, capsys):
    model = linear()
    monkeypatch.setattr("tfdbg_triage.watching.other_backend", lambda: "jax")

    model.fit(batches(4, 2), callbacks=[tfdbg_triage.NanWatch(tmp_path)], **FIT)

    assert "this is jax" in capsys.readouterr().err and not list(tmp_path.iterdir())
