"""Making Keras fetch each batch where it can be seen, and run one step a call.

Keras 2 fetches inside its graph, as both generations do with `steps_per_execution`.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
import wrapt

from tfdbg_triage.model.diagnosis import Phase
from tfdbg_triage.recorder.tf.patching import using_op_callbacks, wrap
from tfdbg_triage.recorder.tf.step_loop import StepLoop

OneStep = Callable[[Any], Any]

# Keras 3, tf-keras, and the Keras 2 of TensorFlow 2.15.
_MODEL_MODULES = (
    "keras.src.models.model",
    "tf_keras.src.engine.training",
    "keras.src.engine.training",
)
PHASES: dict[str, Phase] = {"train": "train", "test": "validation", "predict": "predict"}
_KERAS_2_STEPS = "_tfdbg_triage_steps"
_LOOP = "_tfdbg_triage_loop"
_BUILDING = "_tfdbg_triage_building"


def _is_keras_2(model: Any) -> bool:
    return hasattr(model, "_train_counter")


def can_split(model: Any) -> bool:
    """Under a parameter server, the steps run in other processes."""
    return getattr(model, "_cluster_coordinator", None) is None


def one_step(model: Any, kind: str, function: Any) -> OneStep:
    """What `function`, the model's train, test or predict function, does with one batch."""
    if not _is_keras_2(model):
        return lambda batch: function(iter([batch]))
    # Kept with the function it stands for, since its random ops have state of their own.
    if _KERAS_2_STEPS not in vars(function):
        vars(function)[_KERAS_2_STEPS] = _Keras2Step(model, kind)
    step: OneStep = vars(function)[_KERAS_2_STEPS]
    return step


class _Keras2Step:
    def __init__(self, model: Any, kind: str) -> None:
        # Have Keras build its single-step function, and leave no trace of having asked.
        unset = dict.fromkeys(["_steps_per_execution", f"{kind}_function", "train_tf_function"])
        with _overriding(model, {**unset, _BUILDING: True}):
            single = getattr(model, f"make_{kind}_function")()
        body = getattr(single, "python_function", single)

        def step(data: Any) -> Any:
            return body(iter([data]))

        step.__name__ = f"{kind}_function"
        self._python, self._eager = step, model.run_eagerly
        self._by_spec: list[tuple[Any, Any]] = []
        self._current: Any = step if self._eager else tf.function(step, reduce_retracing=True)

    def expect(self, spec: Any) -> None:
        """Trace for the iterator's shapes, as Keras would have, not for each batch's."""
        if self._eager:
            return
        known = next((function for seen, function in self._by_spec if seen == spec), None)
        if known is None:
            known = tf.function(self._python, input_signature=[spec])
            self._by_spec.append((spec, known))
        self._current = known

    def __call__(self, batch: Any) -> Any:
        return self._current(batch)


@contextmanager
def _overriding(model: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Goes around Keras's `__setattr__`, which would track the values as weights."""
    own = vars(model)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class Stepwise:
    """Stands in for a train, test or predict function. `run(step, batch)` makes each step.

    `run_loop`, if given, makes several at once where that is possible, and says how many it made.
    """

    def __init__(
        self,
        model: Any,
        kind: str,
        original: Any,
        run: Callable[[OneStep, Any], Any],
        run_loop: Callable[[OneStep, StepLoop, Any, int], tuple[Any, int]] | None = None,
    ) -> None:
        self._model = weakref.ref(model)
        self.original = original
        self.step = one_step(model, kind, original)
        self._run, self._run_loop = run, run_loop
        self.stopped = False
        self._last_iterator: Any = lambda: None

    def _loop_for(self, model: Any, iterator: Any, count: int) -> StepLoop | None:
        loop: StepLoop | None = vars(self.original).get(_LOOP)
        if (loop is None and count == 1) or model.run_eagerly:
            return None
        if not isinstance(iterator, tf.data.Iterator):
            return None
        if loop is None or loop.spec != iterator.element_spec:
            loop = vars(self.original)[_LOOP] = StepLoop(self.step, iterator.element_spec)
        return loop

    def __call__(self, iterator: Any) -> Any:
        model: Any = self._model()
        if isinstance(self.step, _Keras2Step):
            if iterator is not self._last_iterator():
                self._last_iterator = weakref.ref(iterator)
                self.step.expect(iterator.element_spec)
            several = model._steps_per_execution
            with using_op_callbacks():
                count = 1 if several is None else int(several.numpy())
        else:
            count = model.steps_per_execution
        if self._run_loop and (loop := self._loop_for(model, iterator, count)):
            logs, done = self._run_loop(self.step, loop, iterator, count)
            if not done or (done < count and _is_keras_2(model)):
                raise StopIteration
            return logs
        logs = self._run(self.step, next(iterator))
        for _ in range(count - 1):
            if self.stopped:
                break
            try:
                batch = next(iterator)
            except StopIteration:
                if _is_keras_2(model):
                    raise
                break
            logs = self._run(self.step, batch)
        return logs


def _patch_each_keras(undo: ExitStack, patch: Callable[[ExitStack, Any], None]) -> None:
    """Give `patch` the `Model` of every Keras that is imported before `undo` closes."""
    is_open = [True]
    undo.callback(is_open.clear)
    later = undo.enter_context(ExitStack())

    def imported(module: Any) -> None:
        if is_open:
            patch(later, module.Model)

    for name in _MODEL_MODULES:
        wrapt.register_post_import_hook(imported, name)


def around_fit(undo: ExitStack, wrapper: Callable[..., Any]) -> None:
    _patch_each_keras(undo, lambda later, model_class: wrap(later, model_class, "fit", wrapper))


def fetch_eagerly(undo: ExitStack, run: Callable[[Phase, OneStep, Any], Any]) -> None:
    def make_function(
        later: ExitStack, kind: str, original: Callable[..., Any], model: Any, *a: Any, **k: Any
    ) -> Any:
        name = f"{kind}_function"
        result = original(model, *a, **k)
        function = getattr(model, name)
        if _BUILDING in vars(model) or not can_split(model) or isinstance(function, Stepwise):
            return result
        if kind == "predict" and not _is_keras_2(model):
            return result
        vars(model)[name] = stepwise = Stepwise(
            model, kind, function, functools.partial(run, PHASES[kind])
        )
        later.callback(_put_back, weakref.ref(model), name)
        return stepwise

    def patch(later: ExitStack, model_class: Any) -> None:
        for kind in PHASES:
            maker = functools.partial(make_function, later, kind)
            wrap(later, model_class, f"make_{kind}_function", maker)
        wrap(later, model_class, "predict", _predict_singly)

    _patch_each_keras(undo, patch)


def _put_back(reference: Callable[[], Any], name: str) -> None:
    model = reference()
    if isinstance(function := getattr(model, name, None), Stepwise):
        vars(model)[name] = function.original


def _predict_singly(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """`steps_per_execution` makes no difference to predictions, so it is simply set aside."""
    name = "_steps_per_execution" if _is_keras_2(model) else "steps_per_execution"
    setting = getattr(model, name, None)
    with using_op_callbacks():
        is_single = setting is None or int(setting) == 1
    if is_single:
        return original(model, *args, **kwargs)
    with using_op_callbacks():
        one = tf.Variable(1, dtype=tf.int64, trainable=False) if _is_keras_2(model) else 1
    with _overriding(model, {name: one, "predict_function": None}):
        return original(model, *args, **kwargs)
