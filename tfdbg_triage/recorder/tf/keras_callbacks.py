"""The other callbacks of a `fit`, which Keras does not show to a callback."""

import inspect
from collections.abc import Iterator
from typing import Any

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def _in_keras_callers(name: str) -> Iterator[Any]:
    """Reading a frame's locals keeps them all alive, so only frames that have `name` are read."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
        if is_keras and name in frame.f_code.co_varnames:
            yield frame.f_locals.get(name)


def _is_a(callback: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(callback).__mro__)


def _has_its_own_batch_hook(callback: Any) -> bool:
    hooks = (getattr(callback, name, None) for name in _BATCH_HOOKS)
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks if hook)
    return not all(home.startswith(("keras.", "tf_keras.", "tfdbg_triage.")) for home in homes)


class Neighbours:
    """Made in `on_train_begin`. It puts `own` first, to see each epoch's weights before them."""

    def __init__(self, own: Any) -> None:
        holder = next((it for it in _in_keras_callers("self") if _is_a(it, "CallbackList")), None)
        others = [other for other in (holder.callbacks if holder else ()) if other is not own]
        self._all = [own, *others]
        if holder:
            holder.callbacks = self._all  # A new list, since Keras is going through the old one.
        self._savers = [c for c in others if isinstance(getattr(c, "save_freq", None), int)]
        self._unknown = holder is None or any(map(_has_its_own_batch_hook, others))

    def may_save(self, steps: int) -> bool:
        """Whether one of them could store the weights, now that so many more steps are done."""
        return self._unknown or any(
            getattr(saver, "_batches_seen_since_last_saving", saver.save_freq) + steps
            >= saver.save_freq
            for saver in self._savers
        )

    def spare_files(self, model: Any, ruined: bool) -> None:
        """For a `fit` that is cut short: its backup is still needed."""
        dropped = ["BackupAndRestore", *["ModelCheckpoint"] * ruined]
        self._all[:] = [c for c in self._all if not any(_is_a(c, name) for name in dropped)]
        if vars(model).get("_training_state") is not None:  # Keras 2's backup would have done so.
            vars(model)["_training_state"] = None


def replace_test_function(function: Any) -> bool:
    """During `on_test_begin`. Keras 2 has taken it from the model by then; Keras 3 has not."""
    runner = next(_in_keras_callers("test_function_runner"), None)
    if runner is not None:
        runner._function = function
    return runner is not None
