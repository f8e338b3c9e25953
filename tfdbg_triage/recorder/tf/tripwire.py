"""A look at many variables that is quick enough to take after every step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdbg_triage.recorder.tf.variables import read


class Tripwire:
    """A sum keeps any NaN or Inf among its terms. It can also overflow, so a trip is no proof."""

    def __init__(self, variables: Sequence[Any]) -> None:
        def sums() -> Any:
            each = (tf.cast(tf.reduce_sum(read(variable)), tf.float32) for variable in variables)
            return tf.stack([0.0, *each])

        self._sums = tf.function(sums, autograph=False).get_concrete_function()
        self._levels = np.zeros(1, np.int8)

    def tripped(self) -> bool:
        """Whether a variable has gone from finite to Inf, or to NaN, since it was last asked."""
        sums = self._sums().numpy()
        levels = np.isinf(sums) + 2 * np.isnan(sums).astype(np.int8)
        before, self._levels = self._levels, levels
        return bool((levels > before).any())
