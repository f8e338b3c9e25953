"""The Keras objects that variables belong to: metrics, and loss scalers."""

import gc
from collections.abc import Collection, Iterable
from typing import Any

from tfdbg_triage.recorder.tf.variables import handle_id


def _live(*class_names: str) -> list[Any]:
    """Going by name finds those of every generation of Keras, and imports none."""

    def is_wanted(kind: type) -> bool:
        return any(
            b.__name__ in class_names and "keras." in f"{b.__module__}" for b in kind.__mro__
        )

    objects = gc.get_objects()
    kinds = {
        id(kind) for kind in {id(type(it)): type(it) for it in objects}.values() if is_wanted(kind)
    }
    return [it for it in objects if id(type(it)) in kinds]


def _handle_ids(variable: Any) -> list[int]:
    """Keras 3 wraps each TensorFlow variable, and a strategy keeps one for each replica."""
    # Asking a strategy's variable for what it lacks makes it read itself, which can raise.
    inner = vars(variable).get("_value", variable)
    return [] if inner is None else list(map(handle_id, vars(inner).get("_values", [inner])))


class MetricVariables:
    """Looks for the metrics only when a variable that it has not met is spoiled."""

    def __init__(self) -> None:
        self._is_metric: dict[int, bool] = {}

    def split(self, variables: Iterable[Any]) -> tuple[list[Any], list[Any]]:
        """Those of the model's state, and those of metrics."""
        by_id = {handle_id(variable): variable for variable in variables}
        if by_id.keys() - self._is_metric.keys():
            owned = (v for metric in _live("Metric") for v in getattr(metric, "variables", ()))
            ids = {key for variable in owned for key in _handle_ids(variable)}
            self._is_metric |= {key: key in ids for key in by_id}
        metrics = [variable for key, variable in by_id.items() if self._is_metric[key]]
        return [variable for key, variable in by_id.items() if not self._is_metric[key]], metrics


class LossScaler:
    """Tells from a dynamic scaler's own variables whether it skipped the last update."""

    def __init__(self, counter: Any, scale: Any, initial: float) -> None:
        self._counter, self._scale, self._last_scale = counter, scale, initial

    @classmethod
    def among(cls, used: Collection[int], model: Any) -> "LossScaler | None":
        """The model's, or without a model, the one whose variables a step `used`."""
        found = (
            [model.optimizer]
            if model is not None
            else _live("LossScaleOptimizer", "BaseLossScaleOptimizer")
        )
        for optimizer in found:
            own = getattr(optimizer, "_loss_scale", None)
            counter = getattr(optimizer, "step_counter", getattr(own, "counter", None))
            scale = getattr(optimizer, "dynamic_scale", getattr(own, "current_loss_scale", None))
            if counter is None or scale is None:
                continue
            if model is not None or not set(used).isdisjoint(_handle_ids(counter)):
                return cls(counter, scale, float(optimizer.initial_scale))
        return None

    def skipped(self) -> bool:
        """Its count of good steps starts again when it skips, and when it raises the scale."""
        if self._counter.numpy():
            return False
        before, self._last_scale = self._last_scale, float(self._scale.numpy())
        return self._last_scale <= before


class LossTracker:
    """Keras logs the epoch's running mean. Its total and its count give the loss of any stretch."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def mark(self) -> tuple[float, float]:
        metrics = self._model.metrics if self._model is not None else ()
        for metric in metrics:
            if metric.name == "loss" and hasattr(metric, "total") and hasattr(metric, "count"):
                return float(metric.total.numpy()), float(metric.count.numpy())
        return 0, 0

    def mean_since(self, mark: tuple[float, float], otherwise: float | None) -> float | None:
        total, count = (now - then for now, then in zip(self.mark(), mark, strict=True))
        return total / count if count > 0 else otherwise
