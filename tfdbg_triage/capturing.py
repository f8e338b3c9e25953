"""Joins recording to diagnosis. TensorFlow is imported only by the calls that run a program."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdbg_triage import api
from tfdbg_triage.diagnosis import Diagnosis
from tfdbg_triage.dump.files import Location
from tfdbg_triage.errors import UsageError
from tfdbg_triage.recorder import script as scripts
from tfdbg_triage.recorder.logdir import prepare
from tfdbg_triage.recorder.stopping import Stop
from tfdbg_triage.tfdbg2.location import Dump

if TYPE_CHECKING:
    from tfdbg_triage.explore.refetch import FetchedBatch
    from tfdbg_triage.recorder.rerunning import Failure, Rerun


@dataclass
class Recording:
    """What `capture` gives. `diagnosis` is set when the block ends."""

    folder: Path
    """The logdir itself, or a new `run-N` in it if it already held a dump."""
    prefix: str
    diagnosis: Diagnosis | None = None


@contextmanager
def capture(logdir: Location, keep_going: bool = False) -> Iterator[Recording]:
    """Record the block, keep the batch that does harm, and print the diagnosis.

    The block is left as soon as harm is certain, unless `keep_going`. Exceptions pass through.
    """
    recording = None
    try:
        with suppress(Stop), _record(prepare(logdir), keep_going) as recording:
            yield recording
    finally:
        if recording is not None:
            recording.diagnosis = report(recording.prefix)


@contextmanager
def _record(root: Path, keep_going: bool) -> Iterator[Recording]:
    from tfdbg_triage.recorder.session import Session

    with Session(root, _end_of_harm, keep_going).recording() as dump:
        yield Recording(dump.folder, dump.prefix)


def run_script(logdir: Location, script: scripts.Script, keep_going: bool) -> int:
    """The exit code: the script's own if it failed without harm, otherwise the verdict's."""
    scripts.check(script)
    root, recordings = prepare(logdir), []

    @contextmanager
    def begin() -> Iterator[None]:
        with _record(root, keep_going) as recording:
            recordings.append(recording)
            yield

    status = scripts.run(script, begin)
    if not recordings:
        if status:
            return status
        raise UsageError(f"{script.name} never imported TensorFlow, so nothing was recorded.")
    diagnosis = report(recordings[0].prefix)
    if diagnosis and diagnosis.verdict == "harmful":
        return diagnosis.exit_code
    if status:
        print("tfdbg-triage: the script did not finish; this covers what it ran", file=sys.stderr)
    return status or (diagnosis.exit_code if diagnosis else 2)


def _end_of_harm(prefix: str) -> int | None:
    found = api.examine(Dump(f"{prefix}.metadata"), ended=False)
    return found.recording.span_of[found.failing_step].end_offset if found.failing_step else None


def diverged(prefix: str) -> bool:
    cause = api.examine(Dump(f"{prefix}.metadata")).facts.cause
    return cause is not None and cause.kind == "divergence"


def report(prefix: str) -> Diagnosis | None:
    """Print the diagnosis of a dump just written. A fault here is not the training's concern."""
    from tfdbg_triage.recorder.tf.patching import Guard, notify
    from tfdbg_triage.views import terminal

    diagnosis = None
    with Guard("the recording could not be diagnosed"):
        diagnosis = api.first_nan(f"{prefix}.metadata")
        print("\n" + terminal.render(diagnosis, terminal.use_colour()))
    notify(f"recorded in {os.path.dirname(prefix)}")
    return diagnosis


def rerun(logdir: Location, step: Any) -> "Rerun":
    """Run the failing step again on `step`: a compiled Keras model, or your step function.

    It gets the saved batch and weights. Its own weights are put back afterwards.
    """
    saved = _saved_step(logdir)
    from tfdbg_triage.recorder import rerunning

    return rerunning.call(saved, step)


def rerun_script(logdir: Location, script: scripts.Script) -> "Rerun":
    scripts.check(script)
    saved, steppers = _saved_step(logdir), []

    def begin() -> Any:
        from tfdbg_triage.recorder.rerunning import InScript

        steppers.append(InScript(saved))
        return steppers[0].following_to_end()

    status = scripts.run(script, begin)
    if steppers and steppers[0].result:
        return steppers[0].result
    if status:
        raise UsageError(f"{script.name} failed before the step was done.")
    raise UsageError(
        f"{script.name} did not run two steps on batches like the saved one. "
        "If its inputs or its model have changed much, capture it anew."
    )


def _saved_step(logdir: Location) -> "Failure":
    from tfdbg_triage.dump import sidecar

    found = api.examine(Dump(logdir))
    facts, file_set = found.facts, found.recording.program.files
    saved, weights = sidecar.read(file_set), sidecar.read_weights(file_set)
    if saved is None or weights is None or all(f.values is None for f in saved.features):
        raise UsageError(
            f"{logdir} holds no saved batch and weights. "
            "Record the failure with `tfdbg-triage run` or NanWatch."
        )
    if not saved.can_rerun:
        raise UsageError(
            "This step cannot be given its batch again: it takes it neither from an eager loop "
            "over a dataset nor as the arguments of a tf.function."
        )
    from tfdbg_triage.recorder.rerunning import Failure

    shown_by_dump = found.judgement.blame is not None
    judge = partial(_harmed, stalled=facts.finding == "skipped-updates") if shown_by_dump else None
    return Failure(saved, weights, facts.when.phase if facts.when else None, judge)


def _harmed(prefix: str, stalled: bool) -> tuple[str, ...]:
    """One skipped update is no harm by itself, but after a stall it shows that nothing changed."""
    found = api.first_nan(f"{prefix}.metadata")
    if found.verdict == "harmful":
        return tuple(damage.name for damage in found.damage)
    return ("the update, which the loss scaler skipped",) * bool(stalled and found.skipped_updates)


def fetch_batch(logdir: Location, data: Any, batch_size: int | None = None) -> "FetchedBatch":
    """For a plain dump: take the failing step's batch from `data`, and check it against the dump.

    `data` is the batched `tf.data.Dataset` of that phase, or with `batch_size`, its arrays.
    """
    from tfdbg_triage.explore import refetch

    found = api.examine(Dump(logdir))
    return refetch.fetch(found.facts, found.failing_step, data, batch_size)
