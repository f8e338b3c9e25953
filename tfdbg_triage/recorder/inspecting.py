"""Looking inside the one step that failed under watch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdbg_triage.model.capture import Experiment, Watched
from tfdbg_triage.model.diagnosis import RunUpPoint
from tfdbg_triage.recorder.saving import describe, save
from tfdbg_triage.recorder.tf import batches
from tfdbg_triage.recorder.tf.dumping import DumpWriter
from tfdbg_triage.recorder.tf.keras_steps import OneStep
from tfdbg_triage.recorder.tf.patching import using_op_callbacks
from tfdbg_triage.recorder.tf.stepping import Stepper
from tfdbg_triage.recorder.tf.variables import Census


class Inspection:
    """Dumps one step, from the variables' present values, which it changes."""

    def __init__(
        self, root: Path, census: Census, step: OneStep, batch: Any, is_fetched: bool
    ) -> None:
        """Keras fetches its batches, and a dump shows bad data at the op that delivers it."""
        self.dump, self._stepper, self._raised = DumpWriter(root), Stepper(census), None
        shared = batches.is_shared_out(batch)
        source = iter(tf.data.Dataset.from_tensors(batch)) if is_fetched and not shared else None
        with self.dump.recording(), self._stepper.following(), self._stepper.uncut():
            batch = next(source) if source else batch
            with using_op_callbacks():
                self._stepper.step.feed(batch, "iterator" if is_fetched else "arguments")
            try:
                step(batch)
            except tf.errors.OpError as error:
                self._raised = error
        self._stepper.step.end()

    def save(
        self,
        watched: Watched,
        experiment: Experiment,
        history: Sequence[RunUpPoint] = (),
        error: Any = None,
    ) -> None:
        raised = (error := error or self._raised) and describe(error, watched.when)
        save(self.dump, self._stepper.step, experiment, history, raised, watched)
