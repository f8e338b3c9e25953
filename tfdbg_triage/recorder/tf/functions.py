"""Copies of traced functions that compute the same and write nothing."""

import re
from typing import Any

from tensorflow.python.eager import context

from tfdbg_triage.model.diagnosis import Obstacle

XLA_ATTRIBUTES = ("_XlaMustCompile", "_noinline", "_xla_compile_id")
_WRITES = re.compile(r"PrintV2|Write\w+|FlushSummaryWriter|SaveV2|MergeV2Checkpoints")
_UNREPEATABLE: dict[re.Pattern[str], Obstacle] = {
    re.compile(r"(MultiDevice)?IteratorGetNext\w*|Queue\w+"): "fetches-inside",
    re.compile(r"LookupTable(Insert|Remove|Import)\w*"): "changes-table",
}


class CannotRerun(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


def has_other_workers() -> bool:
    """A step that one worker reruns alone would wait for the others for ever."""
    return context.context()._collective_ops_server_def is not None


def mute(fdef: Any, side_effects: bool) -> bool:
    """Disarm the function's debug ops, and its output too if asked. Say whether it used XLA."""
    used_xla = XLA_ATTRIBUTES[0] in fdef.attr and fdef.attr[XLA_ATTRIBUTES[0]].b
    for holder in (fdef, *fdef.node_def):
        if XLA_ATTRIBUTES[0] in holder.attr:
            del holder.attr[XLA_ATTRIBUTES[0]]
    for node in fdef.node_def:
        if node.op == "DebugIdentityV2":
            node.op = "Identity"
            for name in set(node.attr) - {"T"}:
                del node.attr[name]
        elif side_effects and _WRITES.fullmatch(node.op):
            node.op = "NoOp"
            node.ClearField("attr")
            node.input[:] = [name for name in node.input if name.startswith("^")]
    return bool(used_xla)


def muted_copy(name: str, may_fetch: bool) -> str:
    """Register a muted copy of the function and of all it calls, and return its name."""
    runtime, copy_name = context.context(), f"{name}_muted_{may_fetch:d}"
    if runtime.has_function(copy_name):
        return copy_name
    original = runtime.get_function_def(name)
    fdef = type(original)()
    fdef.CopyFrom(original)
    fdef.signature.name = copy_name
    mute(fdef, side_effects=True)
    for node in fdef.node_def:
        if node.op.startswith("Collective") and has_other_workers():
            raise CannotRerun("other-workers")
        for pattern, reason in _UNREPEATABLE.items():
            if pattern.fullmatch(node.op) and not (may_fetch and node.op == "IteratorGetNext"):
                raise CannotRerun(reason)
        for attr in node.attr.values():
            for called in (attr.func,) if attr.HasField("func") else attr.list.func:
                called.name = muted_copy(called.name, may_fetch)
    runtime.add_function_def(fdef)
    return copy_name
