"""`run` and `rerun`, as a user types them."""

import json
import signal
import stat
import subprocess
import sys

import pytest

import tfdbg_triage

TRAINING = """
import os, sys
os.environ["TF_USE_LEGACY_KERAS"] = "1"
import numpy as np
import tensorflow as tf
from helper import EPSILON

print("arguments", sys.argv[1:], __name__, tf.keras.Model.__module__.split(".")[0])
tf.debugging.experimental.enable_dump_debug_info("own-dump") if "--dump" in sys.argv else None
x = np.ones((64, 2), "float32")
x[43] = 0
model = tf.keras.Sequential([
    tf.keras.layers.Lambda(lambda v: tf.math.log(v + EPSILON)), tf.keras.layers.Dense(1)
])
model.compile("sgd", "mse")
model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0)
print("trained to the end")
"""

ENDLESS = """
import sys, time
import tensorflow as tf

double = tf.function(lambda x: 2 * x)
for x in tf.data.Dataset.from_tensor_slices(tf.ones((3, 2, 2))):
    double(x)
if sys.argv[1] == "raise":
    double(tf.ones(2), "one too many")
print("waiting", flush=True)
time.sleep(120)
"""


def start(folder, *arguments):
    command = [sys.executable, "-m", "tfdbg_triage", *arguments]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True)


def triage(folder, *arguments):
    process = start(folder, *arguments)
    return (*process.communicate(), process.returncode)


def test_run_then_rerun_with_a_fix(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(TRAINING)
    (tmp_path / "project/helper.py").write_text("EPSILON = 0.0")
    out, err, code = triage(
        tmp_path, "run", "--logdir", "logs", "project/train.py", "--help", "--logdir", "--dump"
    )
    assert code == 1, err
    assert "arguments ['--help', '--logdir', '--dump'] __main__ tf_keras" in out
    assert "row 3, input 0: [0, 0]" in out and "trained to the end" not in out
    assert not (tmp_path / "own-dump").exists()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "logs").iterdir()} == {0o600}
    answer = json.loads(triage(tmp_path, "first-nan", "logs", "--json")[0])
    assert (answer["rows"], answer["when"]["step"]) == ([3], 5)
    assert (
        "tensorflow"
        not in subprocess.check_output(
            [
                sys.executable,
                "-c",
                "import sys, tfdbg_triage as t; t.first_nan('logs'); print(*sys.modules)",
            ],
            cwd=tmp_path,
            text=True,
        ).split()
    )

    out, err, code = triage(tmp_path, "rerun", "logs", "project/train.py")
    assert code == 1 and "still gives NaN" in out, err
    (tmp_path / "project/helper.py").write_text("EPSILON = 0.001")
    out, err, code = triage(tmp_path, "rerun", "logs", "project/train.py")
    assert code == 0 and "The step is finite" in out, err


def test_a_module_is_run_as_python_would(tmp_path):
    (package := tmp_path / "project").mkdir()
    (package / "__init__.py").write_text("import tensorflow")
    (package / "helper.py").write_text("EPSILON = 0.0")
    (package / "__main__.py").write_text(
        TRAINING.replace("from helper", "from .helper").replace("TF_USE_LEGACY_KERAS", "UNUSED")
    )

    printed, _, code = triage(tmp_path, "run", "--logdir", "logs", "-m", "project", "-m", "1")

    assert code == 1 and "arguments ['-m', '1'] __main__" in printed
    assert tfdbg_triage.first_nan(tmp_path / "logs").rows == (3,)


def test_another_backend_of_keras_is_refused_as_it_is_imported(tmp_path):
    (tmp_path / "keras.py").write_text("class backend:\n    backend = lambda: 'torch'")
    (tmp_path / "train.py").write_text("import keras\nprint('trained')")

    printed, said, code = triage(tmp_path, "run", "--logdir", "logs", "train.py")

    assert (printed, code) == ("", 2) and "this is torch" in said


def test_an_exception_keeps_its_traceback_and_the_dump(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    _, err, code = triage(tmp_path, "run", "--logdir", "logs", "train.py", "raise")
    traceback = err[err.index("Traceback") :]
    assert code == 1
    assert 'train.py", line 9' in traceback.splitlines()[1] and "TypeError" in traceback
    assert "tfdbg_triage" not in traceback
    assert tfdbg_triage.first_nan(tmp_path / "logs").run.steps[0][1] == 3


def test_signals_flush_and_two_processes_do_not_share_files(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    endings = {signal.SIGTERM: -signal.SIGTERM, signal.SIGINT: 130}
    processes = [start(tmp_path, "run", "--logdir", "logs", "train.py", "wait") for _ in endings]
    for process, (number, code) in zip(processes, endings.items(), strict=True):
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(number)
        process.communicate()
        assert process.returncode == code
    found = [tfdbg_triage.first_nan(path) for path in tmp_path.glob("logs/**/*.metadata")]
    assert [(each.verdict, each.run.steps[0][1]) for each in found] == [("clean", 3)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--logdir", "logs", "missing.py"], "missing.py is not a file"),
        (["run", "--logdir", "idle.py/logs", "idle.py"], "Cannot create the folder"),
        (["run", "--logdir", "s3://bucket/logs", "idle.py"], "Give a local folder"),
        (["run", "--logdir", "logs", "idle.py"], "never imported TensorFlow"),
        (["rerun", ".", "idle.py"], "holds no tfdbg2 dump"),
    ],
)
def test_bad_usage_is_one_clear_line(tmp_path, arguments, message):
    (tmp_path / "idle.py").write_text("")
    _, err, code = triage(tmp_path, *arguments)
    assert code == 2 and message in err and err.count("\n") == 1
