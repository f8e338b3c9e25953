"""`capture`, `NanWatch` and `rerun` on hand-written loops."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tfdbg_triage
from tfdbg_triage.dump import sidecar
from tfdbg_triage.dump.files import find_file_sets
from tfdbg_triage.errors import UsageError
from tfdbg_triage.recorder import session, watch


def learner(features, decorate=tf.function):
    """A step that fits one weight to `features(batch)`, a vector with a number for each row."""
    weight = tf.Variable(1.0)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(weight * features(batch) - 1))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
        return loss

    return decorate(step), weight


def log_of_sum(x):
    return tf.math.log(tf.reduce_sum(x, axis=1))


def numbers(*zero_rows):
    x = np.random.default_rng(0).uniform(0.5, 1, (48, 3)).astype("float32")
    x[list(zero_rows)] = 0
    return x


def batched(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(8)


def watched_to_the_end(logdir, step, data, **options):
    with tfdbg_triage.capture(logdir, **options) as recording:
        for batch in data:
            step(batch)
    return recording.diagnosis


@pytest.fixture(params=[False, True], ids=["watched", "all steps"])
def captured(request):
    return functools.partial(watched_to_the_end, all_steps=request.param)


def test_ragged_rows(captured, tmp_path):
    lists = [[1.0] * (1 + row % 3) for row in range(32)]
    lists[19] = []
    step, _ = learner(lambda batch: tf.reduce_mean(batch["clicks"], axis=1))
    data = batched({"age": numbers()[:32], "clicks": tf.ragged.constant(lists)})
    found = captured(tmp_path, step, data)
    assert (found.rows, found.inputs[0].index, found.inputs[0].name) == ((3,), 1, "clicks")
    assert [value.value for value in found.row_values] == ["[]"]
    assert not tfdbg_triage.rerun(tmp_path, step).finite


def test_an_integer_that_wrapped_is_named(tmp_path):
    metres = np.full(48, 900, "int32")
    metres[21] = 48_000
    step, _ = learner(lambda batch: tf.sqrt(tf.cast(batch * batch, tf.float32)) / 1e3)
    found = watched_to_the_end(tmp_path, step, batched(metres))
    assert (found.cause.grounds.rule, found.rows) == ("wrapped-integer", (5,))
    assert "int32" in found.cause.upstream


def test_a_summed_mask_of_the_lowest_float_is_named(tmp_path):
    def masked(batch):
        mask = tf.cast(batch == 0, tf.float32) * tf.float32.min
        return tf.reduce_sum(batch + mask, 1)

    found = watched_to_the_end(tmp_path, learner(masked)[0], batched(numbers(21)))
    assert found.origin.op_type == "Sum" and found.cause.grounds.rule == "summed-mask"


def test_sparse_rows(captured, tmp_path):
    x = numbers()
    x[21] = [0, -2, 0]
    step, _ = learner(lambda batch: log_of_sum(tf.sparse.to_dense(batch)))
    found = captured(tmp_path, step, batched(tf.sparse.from_dense(x)))
    assert (found.rows, found.row_values[0].value) == ((5,), "{1: -2}")


def test_text_is_shown_with_nothing_hidden_and_nothing_obeyed(captured, tmp_path, capsys):
    texts = [b"abc"] * 24
    texts[12] = "\u200b\x1b[2J".encode() + b"\xff"

    def letters(batch):
        kept = tf.strings.regex_full_match(batch["title"], "[a-z]+")
        return 1 / tf.cast(kept, tf.float32)

    found = captured(tmp_path, learner(letters)[0], batched({"title": texts}))
    assert found.row_values[0].value == r'"\u200b\x1b[2J\xff"'
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("decorate", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_numpy_batches_from_one_reused_buffer(captured, tmp_path, decorate):
    def refilled():
        buffer = np.empty((8, 3), "float32")
        for part in np.split(numbers(26), 6):
            buffer[:] = part
            yield buffer

    found = captured(tmp_path, learner(log_of_sum, decorate)[0], refilled())
    assert (found.when.step, found.rows, found.row_values[0].value) == (3, (2,), "[0, 0, 0]")


def test_a_function_that_fetches_its_own_batch(captured, tmp_path):
    step, _ = learner(lambda batch: log_of_sum(batch["x"]))
    fetching = tf.function(lambda iterator: step(next(iterator)))
    found = captured(tmp_path, fetching, [iter(batched({"x": numbers(26)}))] * 6)
    assert (found.when.step, found.rows, found.inputs[0].name) == (3, (2,), "x")


def test_no_rows_from_a_call_that_holds_many_steps(captured, tmp_path):
    step, _ = learner(log_of_sum)

    @tf.function
    def three_steps(iterator):
        for _ in tf.range(3):
            step(next(iterator))

    found = captured(tmp_path, three_steps, [iter(batched(numbers(34)))] * 2)
    assert (found.origin.op_type, found.rows, found.run_up) == ("Log", None, ())
    assert "many steps" in found.rows_note


def test_the_first_step_is_searched_with_its_own_healthy_rows(captured, tmp_path):
    found = captured(tmp_path, learner(log_of_sum)[0], batched(numbers(0, 7)))
    assert (found.when.step, found.rows) == (0, (0, 7))


@pytest.mark.parametrize("having_it", [[3, 11], range(16)])
def test_no_rows_when_the_batch_lacks_something(captured, tmp_path, having_it):
    x = numbers()
    x[having_it, 0] = 5
    step, _ = learner(lambda batch: tf.boolean_mask(batch[:, 1], batch[:, 0] > 2))
    found = captured(tmp_path, step, batched(x))
    assert (found.verdict, found.when.step, found.rows) == ("harmful", 2, None)


def test_no_rows_when_the_state_is_to_blame(captured, tmp_path):
    countdown = tf.Variable(4.0, trainable=False)
    step, _ = learner(lambda batch: batch[:, 0] / countdown.assign_sub(1))
    found = captured(tmp_path, step, batched(numbers()))
    assert (found.when.step, found.rows) == (3, None)
    assert "healthy before" in found.rows_note


def test_keep_going_runs_to_the_end_as_if_unobserved(captured, tmp_path, capfd):
    calls = tf.Variable(0)

    def counted(batch):
        tf.print("called", calls.assign_add(1))
        return log_of_sum(batch)

    found = captured(tmp_path, learner(counted)[0], batched(numbers(9)), keep_going=True)
    assert (found.when.step, found.rows, int(calls)) == (1, (1,), 6)
    assert capfd.readouterr().err.count("called") == 6


def test_a_harmless_inf_does_not_stop_the_program_nor_hide_a_later_fault(tmp_path):
    def masked(batch):
        scores = tf.where([True, True, False], batch, -np.inf)
        return tf.nn.softmax(scores)[:, 0] * log_of_sum(batch)

    step, _ = learner(masked, lambda step: step)
    assert watched_to_the_end(tmp_path / "sound", step, batched(numbers())).verdict == "harmless"
    assert not sidecar.read(find_file_sets(tmp_path / "sound")[0]).features
    found = watched_to_the_end(tmp_path / "faulty", step, batched(numbers(44)))
    assert (found.origin.op_type, found.when.step, found.rows) == ("Log", 5, (4,))


def test_a_fault_in_the_capture_leaves_the_training_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(session.Session, "finished", lambda *_: 1 / 0)
    step, weight = learner(log_of_sum)
    reference_step, reference = learner(log_of_sum)
    for batch in batched(numbers()):
        reference_step(batch)
    found = watched_to_the_end(tmp_path, step, batched(numbers()))
    assert (found.verdict, found.gaps[0].reason) == ("inconclusive", "gave-up")
    assert float(weight) == float(reference)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_a_fault_in_the_watch_leaves_the_training_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(watch.Watch, "turn_page", lambda *_: 1 / 0)
    step = tfdbg_triage.NanWatch(tmp_path, every=2).wrap(learner(log_of_sum)[0])
    assert len([step(batch) for batch in batched(numbers())]) == 6
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("all_steps", [False, True])
def test_an_exported_model_is_clean_and_is_seen_into_when_loaded(tmp_path, all_steps):
    module = tf.Module()
    module.score = tf.function(log_of_sum, input_signature=[tf.TensorSpec([None, 3])])
    with tfdbg_triage.capture(tmp_path / "dump", all_steps=all_steps) as recording:
        module.score(numbers())
        tf.saved_model.save(module, str(tmp_path / "model"))
        loaded = tf.saved_model.load(str(tmp_path / "model"))
        for batch in batched(numbers(10)):
            loaded.score(batch)
    assert b"Debug" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
    origin = recording.diagnosis.origin
    assert (origin.op_type, origin.source.function) == ("Log", "log_of_sum")
    assert recording.diagnosis.rows == (2,)


def test_the_backward_function_of_a_taped_call_is_traced(captured, tmp_path):
    weight = tf.Variable(1.0)
    length = tf.function(lambda x: tf.sqrt(tf.reduce_sum(tf.square(weight * x), axis=1)))

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(length(batch))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    found = captured(tmp_path, step, batched(numbers(20)))
    assert (found.origin.op_type, found.origin.pass_, found.rows) == ("SqrtGrad", "backward", (4,))


def test_a_dataset_made_in_the_block_still_works_after_it(tmp_path):
    with tfdbg_triage.capture(tmp_path):
        data = batched(numbers()).map(log_of_sum)
    assert len(list(data)) == 6


def test_tensorflows_own_reader_opens_the_dump(captured, tmp_path):
    from tensorflow.python.debug.lib import debug_events_monitors, debug_events_reader

    captured(tmp_path, learner(log_of_sum)[0], batched(numbers(20)))
    with debug_events_reader.DebugDataReader(str(tmp_path)) as reader:
        monitor = debug_events_monitors.InfNanMonitor(reader)
        reader.update()
        assert monitor.alerts()[0].op_type == "Log"


def test_a_wrapped_step_raises_with_the_diagnosis_and_the_last_good_weight(tmp_path):
    step, weight = learner(log_of_sum, tf.function(jit_compile=True))
    watched, last_good = tfdbg_triage.NanWatch(tmp_path, every=3).wrap(step), None
    with pytest.raises(tfdbg_triage.NanFound) as raised:
        for batch in np.split(numbers(38), 6):
            last_good = float(weight)
            watched(batch)
    found = raised.value.diagnosis
    assert (found.origin.op_type, found.when.step, found.rows) == ("Log", 4, (6,))
    assert float(weight) == last_good
    assert sidecar.read_weights(find_file_sets(tmp_path)[0])[0].values == last_good
    fixed, _ = learner(lambda batch: log_of_sum(batch + 1e-6))
    assert tfdbg_triage.rerun(tmp_path, fixed).finite


@pytest.mark.parametrize("watching", [False, True])
def test_a_scalar_spoiled_in_one_step_is_not_blamed_on_the_next(captured, tmp_path, watching):
    level = tf.Variable(0.0, trainable=False)

    def centred(batch):
        result = batch[:, 0] - level
        level.assign(tf.reduce_mean(log_of_sum(batch)))
        return result

    step, _ = learner(centred)
    if watching:
        with pytest.raises(tfdbg_triage.NanFound):
            list(map(tfdbg_triage.NanWatch(tmp_path).wrap(step), batched(numbers(19))))
    else:
        captured(tmp_path, step, batched(numbers(19)))
    found = tfdbg_triage.first_nan(tmp_path)
    assert (found.origin.op_type, found.when.step, found.rows) == ("Log", 2, (3,))


def test_a_failure_that_does_not_replay_is_admitted_and_its_batch_kept(tmp_path):
    calls = iter(range(100))

    def flaky(x):
        def factor(_):
            return tf.numpy_function(
                lambda: np.float32("nan" if next(calls) == 2 else 1), [], "float32"
            )

        return x[:, 0] * tf.reduce_sum(tf.map_fn(factor, tf.ones(1)))  # Inside a loop.

    step, weight = learner(flaky)
    watched = tfdbg_triage.NanWatch(tmp_path).wrap(step)
    with pytest.raises(tfdbg_triage.NanFound) as raised:
        for batch in batched(numbers()):
            last_good = float(weight)
            watched(batch)
    found = raised.value.diagnosis
    assert (found.verdict, found.origin, found.rows, found.when.step) == ("harmful", None, None, 2)
    assert (found.gaps[0].kind, float(weight)) == ("replay-differs", last_good)
    kept = sidecar.read(find_file_sets(tmp_path)[0]).features[0].values
    np.testing.assert_array_equal(kept, numbers()[16:24])


def test_the_batches_kept_stay_within_their_bound(tmp_path, monkeypatch):
    held, turn_page = [], watch.Journal.turn_page
    monkeypatch.setattr(
        watch.Journal, "turn_page", lambda j: (held.append(len(j.entries)), turn_page(j))
    )
    step = tfdbg_triage.NanWatch(tmp_path, max_batch_bytes=250).wrap(learner(log_of_sum)[0])
    list(map(step, batched(numbers())))
    assert held == [3, 3]


def test_a_wrapped_step_may_take_an_iterator(tmp_path):
    step, _ = learner(lambda batch: log_of_sum(batch["x"]))
    watched = tfdbg_triage.NanWatch(tmp_path).wrap(tf.function(lambda source: step(next(source))))
    with pytest.raises(tfdbg_triage.NanFound) as raised:
        list(map(watched, [iter(batched({"x": numbers(26)}))] * 6))
    assert (raised.value.diagnosis.when.step, raised.value.diagnosis.rows) == (3, (2,))


def test_misuse_is_refused_before_any_training(tmp_path):
    with pytest.raises(UsageError, match="local folder"):
        tfdbg_triage.NanWatch("s3://bucket/logs")
    with pytest.raises(UsageError, match="all steps"):
        tfdbg_triage.capture(tmp_path, all_steps=True, on_harm="skip").__enter__()
    with tfdbg_triage.capture(tmp_path), pytest.raises(UsageError, match="already under way"):
        tfdbg_triage.capture(tmp_path).__enter__()
    with pytest.raises(UsageError, match="no saved batch"):
        tfdbg_triage.rerun(tmp_path, print)


def test_training_in_a_thread_that_is_not_followed_is_not_called_clean(tmp_path):
    with tfdbg_triage.capture(tmp_path) as recording, ThreadPoolExecutor(1) as threads:
        step, _ = learner(log_of_sum)
        step(numbers())
        threads.submit(learner(log_of_sum)[0], numbers(3)).result()
    assert (recording.diagnosis.verdict, recording.diagnosis.gaps[0].reason) == (
        "inconclusive",
        "thread",
    )


@pytest.mark.parametrize(("trains", "verdict"), [(True, "clean"), (False, "inconclusive")])
def test_a_child_process_may_be_doing_the_training(tmp_path, trains, verdict):
    with tfdbg_triage.capture(tmp_path) as recording:
        step = learner(log_of_sum)[0] if trains else log_of_sum
        subprocess.run([sys.executable, "-c", ""], check=True)
        list(map(step, batched(numbers())))
    assert recording.diagnosis.verdict == verdict
