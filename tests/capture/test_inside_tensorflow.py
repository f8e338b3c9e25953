"""Runs the tests in inside/, each file in a process of its own, since they import TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

INSIDE = Path(__file__).with_name("inside")


@pytest.mark.parametrize(
    ("name", "keras"),
    [
        ("keras_fits", 3),
        ("keras_fits", 2),
        ("one_harm", 3),
        ("one_harm", 2),
        ("exact_state", 3),
        ("exact_state", 2),
        ("custom_loops", 3),
        ("plain_dumps", 3),
        ("op_table", 3),
    ],
)
def test_inside_tensorflow(name, keras):
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": str(int(keras == 2))}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        INSIDE / f"{name}.py",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-12_000:] + done.stderr[-2000:]
