"""A copy of a function for running a call again. It prints nothing and writes no file."""

from collections.abc import Collection
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tfdbg_triage.model.ops import meaning_of
from tfdbg_triage.recorder.tf import bodies, editing
from tfdbg_triage.recorder.tf.bodies import Body, Source
from tfdbg_triage.recorder.tf.editing import Copy

_OF_A_GIVEN_SHAPE = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")


def needs_a_copy(body: Body) -> bool:
    """Even a draw that is not fed does, or the program's own sequence would move on."""
    is_loud = any(map(editing.has_outside_effect, body.types))
    return bool(is_loud or body.sources or "DebugIdentityV2" in body.types)


def _shaped(body: Body, copy: Copy, node: Any, given: list[str]) -> list[str]:
    """Knowing less of their shapes, the optimizer would order the arithmetic otherwise."""
    dtypes = [body.dtypes[tensor] for tensor in body.outputs[node.name]]
    if node.op in _OF_A_GIVEN_SHAPE:
        size = node.input[0]
        return [copy.add("Reshape", [given[0], size], T=dtypes[0], Tshape=body.dtypes[size])]
    if node.op != "IteratorGetNext":
        return given
    shapes = (AttrValue(shape=shape) for shape in node.attr["output_shapes"].list.shape)
    known = zip(given, dtypes, shapes, strict=True)
    return [
        copy.add("EnsureShape", [tensor], T=dtype, shape=shape) for tensor, dtype, shape in known
    ]


def fed_copy(
    body: Body, registered: list[str], fed: Collection[Source], inert: bool = False
) -> tuple[str, list[int]]:
    """Its name, and the dtypes of its further arguments: the results of the `fed` kinds of op.

    They come in the order in which `taps` keeps them. If `inert`, it changes no variable.
    """
    copy, further = Copy(body, registered), list[int]()
    renamed: dict[str, str] = {}

    def arguments(dtypes: list[int]) -> list[str]:
        further.extend(dtypes)
        return list(map(copy.add_argument, dtypes))

    for original in body.in_order:
        node, outputs = copy.nodes[original.name], body.outputs[original.name]
        editing.disarm_debug_op(node)
        callees = body.callees(node)
        changes_state = inert and not callees and meaning_of(node.op).writes
        if editing.has_outside_effect(node.op) or (changes_state and not outputs):
            editing.silence(node)
        elif bodies.source_kind(node.op) in fed:
            editing.silence(node)
            given = arguments([body.dtypes[tensor] for tensor in outputs])
            renamed.update(zip(outputs, _shaped(body, copy, original, given), strict=True))
        for callee, named in zip(callees, bodies.called(node), strict=True):
            if inert or needs_a_copy(callee):
                named.name, dtypes = fed_copy(
                    callee, registered, fed if body.enters(original) else (), inert
                )
                if dtypes:
                    editing.extend_operands(node, arguments(dtypes))
                    node.attr["Tin"].list.type.extend(dtypes)
    for node in copy.definition.node_def if renamed else ():
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for name, tensor in list(copy.definition.ret.items()):
        copy.definition.ret[name] = renamed.get(tensor, tensor)
    return copy.register(), further
