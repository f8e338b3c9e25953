"""What NanWatch costs a healthy run, beside plain dumping, and what a late fault leaves on disk.

usage: python benchmarks/watch.py [--keras2] [--jit] [--steps-per-execution N] [--healthy-only]
       [--own-callback]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--keras2", action="store_true", help="use tf-keras")
parser.add_argument("--jit", action="store_true", help="compile with XLA")
parser.add_argument("--steps-per-execution", type=int, default=1)
parser.add_argument("--width", type=int, default=384, help="sets how long a step takes")
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--fault-step", type=int, default=20_000)
parser.add_argument("--healthy-only", action="store_true", help="skip the fault and the dumping")
parser.add_argument("--own-callback", action="store_true", help="one that could save each step")
options = parser.parse_args()
os.environ["TF_USE_LEGACY_KERAS"] = str(int(options.keras2))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import tfdbg_triage  # noqa: E402

# One thread, so that CPU time is what a step takes and other load on the machine matters little.
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
keras = tf.keras
BATCH, FEATURES, STEPS = 256, 64, 200


def build(width, jit=options.jit):
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(4)]
    model = keras.Sequential(
        [keras.Input((FEATURES,)), *hidden, keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse", jit_compile=jit, steps_per_execution=options.steps_per_execution)
    return model


def batches(rows):
    x = np.random.default_rng(0).normal(size=(rows, FEATURES)).astype("float32")
    return tf.data.Dataset.from_tensors((x, x[:, :1])).repeat()


class Clock(keras.callbacks.Callback):
    """Times the second epoch, snapshots and checks included, and leaves out the start-up."""

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.process_time()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.process_time() - self.began


def milliseconds_per_step(model, *callbacks, steps=STEPS):
    clock = Clock()
    fit = {"steps_per_epoch": steps, "epochs": 2, "shuffle": False, "verbose": 0}
    own = [keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: None)]
    callbacks = (*callbacks, *own * options.own_callback)
    model.fit(batches(BATCH), callbacks=[*callbacks, clock], **fit)
    return 1000 * clock.seconds / steps


def healthy_run(folder):
    model, plain, watched = build(options.width), [], []
    for round_ in range(options.rounds):
        turns = [(plain, []), (watched, [tfdbg_triage.NanWatch(folder / "healthy")])]
        for times, callbacks in turns[:: 1 if round_ % 2 else -1]:
            times.append(milliseconds_per_step(model, *callbacks))
    step = statistics.median(plain)
    added = [100 * (slow / fast - 1) for fast, slow in zip(plain, watched, strict=True)]
    low, middle, high = statistics.quantiles(added)
    print(f"plain training  {step:6.2f} ms a step")
    print(f"NanWatch        {middle:+6.1f}% (quartiles {low:+.1f}% and {high:+.1f}%)")
    return step


def late_fault(folder):
    def spoil(step, batch):
        x, y = batch
        return x, tf.where(step == options.fault_step, np.nan * y, y)

    watch = tfdbg_triage.NanWatch(folder / "fault")
    data = batches(32).enumerate().map(spoil)
    fit = {"steps_per_epoch": options.fault_step + 100, "shuffle": False, "verbose": 0}
    build(32).fit(data, callbacks=[watch], **fit)
    assert watch.diagnosis.when.step == options.fault_step
    sizes = {path.name: path.stat().st_size / 1e6 for path in (folder / "fault").iterdir()}
    saved = sum(size for name, size in sizes.items() if name.endswith(".npz"))
    print(
        f"fault at step {options.fault_step:,}: {sum(sizes.values()) - saved:.1f} MB of dump, "
        f"and {saved:.2f} MB of weights and batch"
    )


def plain_dumping(folder, step):
    """Last, since it cannot be undone. It fails under XLA, so that is off."""
    tf.debugging.experimental.enable_dump_debug_info(
        str(folder / "dump"), tensor_debug_mode="FULL_HEALTH", circular_buffer_size=-1
    )
    dumped = milliseconds_per_step(build(options.width, jit=False))
    tf.debugging.experimental.disable_dump_debug_info()
    size = sum(path.stat().st_size for path in (folder / "dump").glob("*execution*"))
    print(f"plain dumping   {100 * (dumped / step - 1):+6.1f}%, {size / 2e3 / STEPS:.0f} KB a step")


with tempfile.TemporaryDirectory() as name:
    step_time = healthy_run(Path(name))
    if not options.healthy_only:
        late_fault(Path(name))
        plain_dumping(Path(name), step_time)
