"""Cutting an unchanged program into steps as it runs.

A step begins when a batch is fetched. In a loop that fetches none, it begins when the same
`tf.function` or gradient tape is entered again.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.distribute import input_lib
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import ops

from tfdbg_triage.model.capture import FedBy
from tfdbg_triage.model.diagnosis import Phase
from tfdbg_triage.recorder.tf import batches, keras_steps, patching
from tfdbg_triage.recorder.tf.patching import Guard, Made, op_callback, using_op_callbacks, wrap
from tfdbg_triage.recorder.tf.step import RecordedStep
from tfdbg_triage.recorder.tf.variables import Census, Snapshot, on_new_variables

_MAX_OPS_PER_STEP = 100_000


class Stepper:
    """Follows the program in this thread, and calls `finished` after each step."""

    _taps_fetches = False
    """It adds an op to the graph, so it is only for graphs that are thrown away afterwards."""

    def __init__(self, census: Census | None = None) -> None:
        self._guard = Guard("the batch will not be captured, but the program goes on")
        self._census = census or Census()
        self._thread = threading.get_ident()
        self._on_op = op_callback(self._note_op)
        self._callbacks = patching.op_callbacks()
        self._depth = 0
        self._fetching = False
        self.step = RecordedStep(Snapshot())

    def finished(self, step: RecordedStep) -> None:
        """Runs with no op callbacks. May raise `Stop`."""

    def delivered(self, batch: Any) -> Any:
        """The batch that the program gets in place of this one."""
        return batch

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as undo:
            with using_op_callbacks():
                self.step = RecordedStep(Snapshot(self._census()))
            undo.enter_context(using_op_callbacks(*patching.op_callbacks(), self._on_op))
            undo.enter_context(on_new_variables(self._on_variable))
            wrap(undo, iterator_ops.OwnedIterator, "_next_internal", self._on_fetch)
            wrap(undo, input_lib.DistributedIteratorBase, "get_next", self._on_fetch)
            wrap(undo, polymorphic_function.Function, "__call__", self._on_call)
            wrap(undo, concrete_function.ConcreteFunction, "__call__", self._on_call)
            wrap(undo, context.Context, "call_function", self._on_execute)
            wrap(undo, tf.GradientTape, "__enter__", self._on_tape)
            wrap(undo, ops._EagerTensorBase, "_copy", self._on_copy)
            keras_steps.fetch_eagerly(undo, self._on_keras_step)
            yield

    def follows_this_thread(self) -> bool:
        """A strategy's replica threads are followed too."""
        return threading.get_ident() == self._thread or self._on_op in patching.op_callbacks()

    @contextmanager
    def following_here(self) -> Iterator[None]:
        """In another thread, and meanwhile not in the first, whose ops would mingle."""
        thread, home, callbacks = self._thread, self._callbacks, self._callbacks[:]
        home.clear()
        self._thread = threading.get_ident()
        try:
            with using_op_callbacks(*callbacks):
                yield
        finally:
            self._thread, home[:] = thread, callbacks

    def cut(self) -> None:
        """End the step under way, and begin the next."""
        with self._guard, using_op_callbacks(), record.stop_recording():
            if not self.step.ops:
                self.step = RecordedStep(self.step.before)
                return
            try:
                self.step.end()
                self.finished(self.step)
            finally:
                self.step = RecordedStep(Snapshot(self._census()))

    @contextmanager
    def uncut(self) -> Iterator[None]:
        """Whatever the block does belongs to the step under way."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @property
    def _listening(self) -> bool:
        return self._is_following and context.executing_eagerly()

    @property
    def _is_following(self) -> bool:
        return (
            threading.get_ident() == self._thread
            and not (self._guard.failed or self._fetching)
            and self._on_op in patching.op_callbacks()
        )

    def _note_op(self, op: Made) -> None:
        if op.graph is None and op.type != "DebugNumericSummaryV2" and self._listening:
            with self._guard:
                if len(self.step.ops) >= _MAX_OPS_PER_STEP:  # No loop that we know: stay bounded.
                    with using_op_callbacks():
                        self.step = RecordedStep(Snapshot(self._census()))
                self.step.add_op(tf.compat.as_str(op.type), op.attrs, op.inputs, op.outputs or ())

    def _on_keras_step(self, phase: Phase, step: keras_steps.OneStep, batch: Any) -> Any:
        if self._depth or not self._listening:
            return step(batch)
        if self.step.fed_by is None:  # From `train_on_batch`, or another source that is no dataset.
            self.cut()
            batch = self._feed(batch, "iterator")
        self.step.phase = phase
        with self.uncut():
            logs = self.step.returned = step(batch)
        self.cut()  # Now, before a callback can save spoiled weights over a good checkpoint.
        return logs

    def _on_variable(self, variable: Any) -> None:
        self._census.add(variable)
        self.step.before.add(variable)

    def _on_copy(self, original: Callable[..., Any], tensor: Any, *args: Any, **kw: Any) -> Any:
        copy = original(tensor, *args, **kw)
        if self._listening:
            with self._guard:
                self.step.add_alias(tensor, copy)
        return copy

    def _on_fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._taps_fetches and tf.inside_function() and self._is_following:
            return self._fetch_in_graph(original, *args, **kwargs)
        if self._depth or not self._listening:
            return original(*args, **kwargs)
        # Two fetches in a row, as from `zip(a, b)`, feed one step.
        source = id(args[0])
        joins = self.step.fed_by and not self.step.ops and source not in self.step.entered
        if not (joins or record.could_possibly_record()):
            self.cut()
        self.step.entered.add(source)
        return self._feed(self._fetch(original, *args, **kwargs), "iterator")

    def _fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A distributed iterator's own fetches and ops are no part of the step."""
        self._fetching = True
        try:
            return original(*args, **kwargs)
        finally:
            self._fetching = False

    def _fetch_in_graph(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = self._fetch(original, *args, **kwargs)

        def report(*arrays: Any) -> None:
            if self._depth:  # Otherwise this is one of our own reruns.
                with self._guard, using_op_callbacks():
                    tensors = list(map(tf.constant, arrays))
                    self.step.feed_from_graph(tf.nest.pack_sequence_as(spec, tensors, True))

        with self._guard, using_op_callbacks(), record.stop_recording():
            parts = batches.parts(batch)
            if all(
                isinstance(part, tf.Tensor) and part.dtype.is_numpy_compatible for part in parts
            ):
                spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
                tf.numpy_function(report, parts, [], name="tfdbg_triage")
        return batch

    def _feed(self, batch: Any, fed_by: FedBy) -> Any:
        with self._guard, using_op_callbacks():
            batch = self.delivered(batch)
            self.step.feed(batch, fed_by)
        return batch

    def _on_call(
        self, original: Callable[..., Any], function: Any, /, *args: Any, **kw: Any
    ) -> Any:
        if self._depth or not self._listening:
            return original(function, *args, **kw)
        with self._guard:
            data = batches.data_of((args, kw))
            brings_data = any(map(self.step.is_new, data))
            if brings_data or not any(map(self.step.computed, data)):
                self._enter(id(function))
            leaves = tf.nest.flatten((args, kw))
            iterators = [leaf for leaf in leaves if isinstance(leaf, iterator_ops.OwnedIterator)]
            if len(iterators) == 1:
                self.step.iterator = iterators[0]._iterator_resource._id
            if any(map(self.step.is_new, data)):
                args, kw = self._feed((args, kw), "arguments")
        with self.uncut():
            self.step.returned = returned = original(function, *args, **kw)
        return returned

    def _on_execute(self, original: Callable[..., Any], runtime: Any, *call: Any) -> Any:
        """A call that raises reaches no op callback."""
        try:
            return original(runtime, *call)
        except tf.errors.OpError as error:
            if self._listening and not isinstance(error, tf.errors.OutOfRangeError):
                with self._guard:
                    name, inputs, output_count = call
                    attrs = sum(runtime.function_call_options.as_attrs().items(), ())
                    self.step.add_failed_call(name.decode(), attrs, inputs, output_count, error)
            raise

    def _on_tape(self, original: Callable[..., Any], tape: Any) -> Any:
        if not self._depth and self._listening:
            caller = sys._getframe(2)
            self._enter((caller.f_code, caller.f_lineno))
        return original(tape)

    def _enter(self, place: Hashable) -> None:
        is_first = not self.step.entered and self.step.fed_by is None
        if (is_first or place in self.step.entered) and not record.could_possibly_record():
            self.cut()
        self.step.entered.add(place)
