"""The lines behind a SavedModel that the program exports and then loads back."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tensorflow.python.framework import function_def_to_graph
from tensorflow.python.saved_model import function_deserialization, save

from tfdbg_triage.recorder.guard import Guard
from tfdbg_triage.recorder.tf.patching import wrap
from tfdbg_triage.recorder.tf.stacks import SAVED_STACKS, Frame, frames_of, saved_stacks

_exported: dict[str, dict[str, tuple[Frame, ...]]] = {}
_loading: list[str] = []


def is_loading() -> bool:
    """Whether the function that is about to become a graph comes from a SavedModel."""
    return bool(_loading)


def remember_lines(undo: ExitStack) -> None:
    undo.callback(_exported.clear)
    guard = Guard("the lines of an exported model will not be known")

    def export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = original(*args, **kwargs)
        with guard:
            for name, function in results[1]._functions.items():
                graph = getattr(function, "_cached_graph", None)
                if graph is not None and saved_stacks(graph) is None:
                    _exported[name] = {
                        op.name: frames_of(op.traceback or ()) for op in graph.get_operations()
                    }
        return results

    def rename(original: Callable[..., Any], *args: Any) -> Any:
        _loading[:] = [original(*args)]
        return _loading[0]

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = _loading.pop() if _loading else None
        graph = original(*args, **kwargs)
        if name:
            setattr(graph, SAVED_STACKS, _exported.get(name, {}))
        return graph

    wrap(undo, save, "_fill_meta_graph_def", export)
    wrap(undo, function_deserialization, "_fix_fdef_in_place", rename)
    wrap(undo, function_def_to_graph, "function_def_to_graph", load)
