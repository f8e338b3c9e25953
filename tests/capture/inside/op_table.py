"""The table of what ops mean agrees with TensorFlow's op registry, and with its kernels."""

import inspect
import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tfdbg_triage.model.ops import MEANINGS, meaning_of, types_where

REGISTRY = {
    name: definition
    for name in {*dir(tf.raw_ops), *MEANINGS}
    if (definition := op_def_registry.get(name))
}
KNOWN = {name: (meaning, REGISTRY[name]) for name, meaning in MEANINGS.items() if name in REGISTRY}
RESOURCE, STRING = tf.resource.as_datatype_enum, tf.string.as_datatype_enum


def registered(holds):
    return {name for name, definition in REGISTRY.items() if holds(name, definition)}


def test_every_listed_op_exists():
    assert {name for name in MEANINGS.keys() - REGISTRY.keys() if "Horovod" not in name} == set()


def test_the_writers_are_the_ops_that_change_a_reference_or_resource_variable():
    def takes_a_variable(name, definition):
        first = definition.input_arg[0] if definition.input_arg else None
        is_reference = first and first.is_ref and first.type != STRING
        named = first and first.name in ("resource", "var", "ref", "input")
        return is_reference or (named and first.type == RESOURCE)

    only_looks = r"Ref|Is(Variable)?Initialized|^Destroy|Shape|CopyOnRead|^Read|Gather"
    holds_no_numbers = r"^Stateful|^Rng|Iterator|Queue"
    others = re.compile(f"{only_looks}|{holds_no_numbers}")
    changes = {name for name in registered(takes_a_variable) if not others.search(name)}

    assert {"Assign", "ApplyAdam", "ScatterAdd", "ResourceApplyAdam"} <= changes
    assert types_where(lambda meaning: meaning.writes) == changes


def test_every_queue_delivers_batches_and_holds_what_it_is_given():
    taking = registered(lambda name, _: name.startswith("QueueDequeue"))
    giving = registered(lambda name, _: name.startswith("QueueEnqueue"))

    assert {meaning_of(name).kind for name in taking} == {"fetch"}
    assert {meaning_of(name).kind for name in giving} == {"container"}


def test_every_iterator_op_delivers_batches():
    fetches = registered(lambda name, _: "IteratorGetNext" in name)

    assert {meaning_of(name).kind for name in fetches} == {"fetch", "fetch-optional"}


def test_the_opaque_outputs_are_the_reserved_ones():
    is_scratch = re.compile(r"reserve_space|host_reserved").match
    reserved = {
        name: slots
        for name, definition in REGISTRY.items()
        if (slots := [i for i, out in enumerate(definition.output_arg) if is_scratch(out.name)])
    }

    assert {"FusedBatchNormV3", "CudnnRNNV3"} <= reserved.keys()
    assert {name: list(m.opaque) for name, m in MEANINGS.items() if m.opaque} == reserved


def test_float_operands_are_those_of_the_results_type():
    wrong = set()
    for name, (meaning, definition) in KNOWN.items():
        inputs, outputs = definition.input_arg, definition.output_arg
        lists = any(arg.number_attr or arg.type_list_attr for arg in inputs)
        if meaning.floats and outputs and not lists and outputs[0].type_attr != "Tout":
            same = {
                arg.name
                for arg in inputs
                if (arg.type_attr, arg.type) == (outputs[0].type_attr, outputs[0].type)
            }
            # A variable is no operand, and no program pads a diagonal with anything but 0.
            if {arg.name for arg in inputs[meaning.floats]} != same - {"ref", "padding_value"}:
                wrong.add(name)

    assert wrong == set()


def test_a_result_that_is_always_a_float_can_be_nothing_else():
    wrong = set()
    for name, (meaning, definition) in KNOWN.items():
        if meaning.float_result == "always":
            (attr,) = (a for a in definition.attr if a.name == definition.output_arg[0].type_attr)
            allowed = set(map(tf.as_dtype, attr.allowed_values.list.type))
            wrong |= {name} if not any(dtype.is_floating for dtype in allowed) else set()

    assert wrong == set()


def kernel(name):
    function = getattr(tf.raw_ops, name)
    names = [arg.name for arg in REGISTRY[name].input_arg]
    keywords = [p for p in inspect.signature(function).parameters if p.rstrip("_") in names]
    return lambda *values: function(
        **{k: tf.constant([v], tf.float32) for k, v in zip(keywords, values, strict=True)}
    ).numpy()[0]


ELEMENTWISE = sorted(
    name
    for name, (meaning, definition) in KNOWN.items()
    if meaning.elementwise
    and meaning.uniform
    and len(definition.output_arg) == 1
    and not (definition.input_arg[0].number_attr or name in ("BiasAdd", "Softmax", "LogSoftmax"))
)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_the_kernel_passes_on_what_the_table_says(name):
    meaning, run, arity = MEANINGS[name], kernel(name), len(REGISTRY[name].input_arg)

    def results(value):
        others = (0.0, 0.5, -2.0) if arity == 2 else ()
        cases = [pair for other in others for pair in ((value, other), (other, value))]
        return np.array([run(*operands) for operands in cases or [(value,)]])

    if meaning.keeps_nan:
        assert not np.isfinite(results(np.nan)).any()
    if meaning.keeps_inf:
        assert not np.isfinite([*results(np.inf), *results(-np.inf)]).any()
    if meaning.infinite_at is not None:
        assert np.isinf(run(meaning.infinite_at))
    if meaning.domain:
        low, high = meaning.domain
        assert np.isfinite(run(low + 0.01)) and not np.isfinite(run(low - 0.01))
        assert np.isinf(high) or not np.isfinite(run(high + 0.01))
    if not (meaning.partial or meaning.grows):
        assert np.isfinite([results(value) for value in (0.0, -100.0, 100.0)]).all()
