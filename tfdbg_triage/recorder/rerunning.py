"""Running the failing step again, with the user's present code and the saved batch and weights."""

import inspect
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdbg_triage.errors import UsageError
from tfdbg_triage.model.capture import Capture, Weight
from tfdbg_triage.model.diagnosis import Phase
from tfdbg_triage.recorder.outline import Results, find_harm
from tfdbg_triage.recorder.stopping import Stop
from tfdbg_triage.recorder.tf import batches, exports, keras_steps, variables
from tfdbg_triage.recorder.tf.dumping import DumpWriter
from tfdbg_triage.recorder.tf.owners import MetricVariables
from tfdbg_triage.recorder.tf.patching import using_op_callbacks
from tfdbg_triage.recorder.tf.step import RecordedStep
from tfdbg_triage.recorder.tf.stepping import Stepper

_KERAS_PHASES: dict[str, Phase] = {"fit": "train", "evaluate": "validation", "predict": "predict"}


@dataclass(frozen=True)
class Rerun:
    """How the failing step went this time."""

    non_finite: tuple[str, ...]
    """What a NaN or Inf harmed."""
    restored: int
    not_restored: tuple[str, ...]
    """Variables that the step uses now, for which nothing of that shape was saved."""
    outputs: Any = field(default=None, repr=False)

    @property
    def finite(self) -> bool:
        return not self.non_finite

    def __str__(self) -> str:
        shown = ", ".join(self.non_finite[:6]) + (", ..." if len(self.non_finite) > 6 else "")
        lines = [
            "The step is finite." if self.finite else f"The step still gives NaN or Inf: {shown}.",
            f"It ran on the saved batch, with {self.restored} variables restored.",
        ]
        if self.not_restored:
            lines.append(f"Not in the capture, so left as built: {', '.join(self.not_restored)}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Failure:
    """A captured step, and how to judge another try at it."""

    capture: Capture
    weights: Sequence[Weight]
    phase: Phase | None
    judge: Callable[[str], tuple[str, ...]] | None
    """Given the prefix of a dump of the try, what was harmed. `None` if dumping hides the fault."""


@contextmanager
def _paused_dump(failure: Failure) -> Iterator[DumpWriter | None]:
    if failure.judge is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="tfdbg-triage-", ignore_cleanup_errors=True) as folder:
        dump = DumpWriter(Path(folder))
        dump.paused = True
        with ExitStack() as undo:
            exports.remember_lines(undo)
            undo.enter_context(dump.recording())
            yield dump


class _Saved:
    def __init__(self, failure: Failure, dump: DumpWriter | None) -> None:
        self.inputs = [batches.from_feature(feature) for feature in failure.capture.features]
        self._weights, self._judge, self._dump = failure.weights, failure.judge, dump
        self._restored = 0
        self._not_restored: tuple[str, ...] = ()

    def restore(self, used: list[Any]) -> None:
        """Pair by name, then by order: Keras numbers its layers anew in each model it builds."""
        waiting, spare = list(used), list(self._weights)
        for by_name in (True, False):
            offered: dict[Any, list[Weight]] = defaultdict(list)
            for weight in spare:
                offered[by_name and weight.name, weight.dtype, weight.values.shape].append(weight)
            for variable in waiting[:]:
                key = (by_name and variable.name, variable.dtype.name, tuple(variable.shape))
                if offered[key]:
                    weight = offered[key].pop(0)
                    variables.write(variable, batches.to_tensor(weight.values, weight.dtype))
                    spare.remove(weight)
                    waiting = [other for other in waiting if other is not variable]
        self._restored = len(used) - len(waiting)
        self._not_restored = tuple(variable.name for variable in waiting)

    def begin(self) -> None:
        if self._dump:
            self._dump.paused = False

    def report(self, step: RecordedStep, outputs: Any) -> Rerun:
        if self._dump and self._judge:
            self._dump.paused = True
            self._dump.flush()
            harmed = self._judge(self._dump.prefix)
        else:
            harmed = ()
        # The last update shows in no op, since nothing reads it.
        state, metrics = MetricVariables().split(step.before.only(step.written).spoiled())
        results = Results(None if self._dump else outputs)
        state = [variable for variable in state if not self._dump or variable.trainable]
        for harm in find_harm(results, state, metrics):
            harmed += (
                tuple(v.name for v in state) if harm.kind == "variable" else (f"the {harm.kind}",)
            )
        return Rerun(tuple(dict.fromkeys(harmed)), self._restored, self._not_restored, outputs)


def call(failure: Failure, target: Any) -> Rerun:
    """Rerun on a compiled Keras model or a step function, and leave its variables as they were."""
    capture, stepper = failure.capture, Stepper()
    assert capture.layout is not None
    with _paused_dump(failure) as dump:
        saved = _Saved(failure, dump)
        batch = batches.build(capture.layout, saved.inputs.__getitem__)
        run = _bind(target, batch, capture.fed_by == "arguments", failure.phase)

        def once() -> tuple[RecordedStep, Any]:
            with stepper.following(), stepper.uncut():
                outputs = run()
            stepper.step.end()
            return stepper.step, outputs

        try:
            first, _ = once()  # Builds what is built lazily, and shows which variables are used.
        except BaseException:
            stepper.step.before.restore()
            raise
        try:
            saved.restore(first.variables)
            saved.begin()
            return saved.report(*once())
        finally:
            with using_op_callbacks():
                first.before.restore(first.used)


def _bind(target: Any, batch: Any, as_arguments: bool, phase: Phase | None) -> Callable[[], Any]:
    args, kwargs = batch if as_arguments else ((batch,), {})
    if hasattr(target, "make_train_function"):
        kind = next((k for k, known in keras_steps.PHASES.items() if known == phase), "train")
        if kind != "predict" and getattr(target, "optimizer", None) is None:
            raise UsageError("Compile the model before rerunning its step.")
        data = args[0] if len(args) == 1 else tuple(args)
        if kind == "predict":
            return lambda: target.predict_step(data)
        strategy = target.distribute_strategy
        if strategy.num_replicas_in_sync > 1:
            single = tf.data.Dataset.from_tensors(data)
            data = next(iter(strategy.experimental_distribute_dataset(single)))
        getattr(target, f"make_{kind}_function")()
        step = keras_steps.one_step(target, kind, getattr(target, f"{kind}_function"))
        return lambda: step(data)
    if not callable(target):
        raise UsageError("Give a compiled Keras model, or the function that runs one step.")
    if not as_arguments and isinstance(batch, tuple):
        parameters = inspect.signature(getattr(target, "python_function", target)).parameters
        args = args if len(parameters) == 1 else batch
    return lambda: target(*args, **kwargs)


class InScript(Stepper):
    """Gives a running program the saved batch twice: to build its model, then for the result."""

    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self._failure, self._weights, self._phase = failure, failure.weights, failure.phase
        self._saved: _Saved | None = None
        self._given = 0
        self._restored = False
        self.result: Rerun | None = None

    @contextmanager
    def following_to_end(self) -> Iterator[None]:
        with _paused_dump(self._failure) as self._dump, self.following():
            yield
            self.cut()

    def delivered(self, batch: Any) -> Any:
        # Not made sooner, since the program may still have devices to configure.
        self._saved = self._saved or _Saved(self._failure, self._dump)
        self._given = min(self._given, len(self.step.inputs))  # A step with no ops goes unseen.
        if self._given != len(self.step.inputs) or not self._in_right_phase():
            return batch
        data = batches.data_of(batch)
        new = [i for i, value in enumerate(data) if not self._given or self.step.is_new(value)]
        offered = self._saved.inputs[self._given : self._given + len(new)]
        if len(offered) < len(new) or not all(map(_is_alike, (data[i] for i in new), offered)):
            return batch
        for index, value in zip(new, offered, strict=True):
            data[index] = batches.shared_like(value, data[index])
        self._given += len(new)
        if self._restored:
            self._saved.begin()
        return batches.with_data(batch, data)

    def _in_right_phase(self) -> bool:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            phase = _KERAS_PHASES.get(frame.f_code.co_name)
            if phase and hasattr(model := frame.f_locals.get("self"), "make_train_function"):
                if phase == "train" and self._phase not in (None, "train"):
                    model.stop_training = True  # The saved weights will replace what it learns.
                return self._phase in (None, phase)
        return True

    def finished(self, step: RecordedStep) -> None:
        given, self._given = self._given, 0
        # Building a model or adapting a layer also takes batches, but uses few of the weights.
        if not self._saved or not given or 2 * len(step.variables) < len(self._weights):
            return
        if self._restored:
            self.result = self._saved.report(step, step.returned)
            raise Stop
        self._saved.restore(step.variables)
        self._restored = True


def _is_alike(value: Any, saved: Any) -> bool:
    whole = batches.joined(value)
    same_type = type(whole) is type(saved) and whole.dtype == saved.dtype
    return bool(same_type and whole.shape.rank == saved.shape.rank)
