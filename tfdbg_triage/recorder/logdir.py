"""Choosing a folder that no other run or worker writes to. Imports no TensorFlow."""

import itertools
import os
from pathlib import Path

from tfdbg_triage.dump.files import NAME_PREFIX, Location
from tfdbg_triage.errors import UsageError

_CLAIM = ".tfdbg-triage-claim"


def prepare(logdir: Location) -> Path:
    """Create the folder now, so that a bad path fails before the training and not after it."""
    if "://" in str(logdir):
        raise UsageError(f"Cannot record to {logdir}. Give a local folder, and copy it afterwards.")
    root = Path(logdir).expanduser().absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create the folder {logdir}: {error.strerror}.") from error
    if not os.access(root, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write to the folder {logdir}. Choose another.")
    return root


def claim(root: Path) -> Path:
    """Take `root` if it holds no dump, else the first free `run-N` in it.

    TensorBoard opens only one run a folder, and TensorFlow gives two processes that start in the
    same second the same file names.
    """
    for number in itertools.count(1):
        folder = root if number == 1 else root / f"run-{number}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.glob(f"{NAME_PREFIX}*")):
            continue
        try:
            (folder / _CLAIM).touch(exist_ok=False)
        except FileExistsError:
            continue
        if not any(folder.glob(f"{NAME_PREFIX}*")):  # A rival may have come and gone meanwhile.
            return folder
        release(folder)
    raise AssertionError


def release(folder: Path) -> None:
    """Once the event files exist, they mark the folder as taken."""
    (folder / _CLAIM).unlink()
