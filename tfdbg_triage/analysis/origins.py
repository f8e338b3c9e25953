"""Where a value that is not finite began, and how it got to where it is."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tfdbg_triage.model.step import Definition, Op, Tensor


class Birth(Enum):
    MADE = auto()
    """Computed from finite operands."""
    TURNED = auto()
    """A deliberate or usually harmless Inf went bad here."""
    DATA = auto()
    WEIGHTS = auto()
    PLANTED = auto()
    """Put there on purpose, as a mask or a bound."""
    RECEIVED = auto()
    """Sent by another worker."""
    COMPLEX = auto()
    """It came out of complex tensors, whose health is not on record."""
    UNSEEN = auto()
    """It came from somewhere else that the evidence does not show."""
    KNOWN = auto()
    """Left over from a fault that is already reported."""
    METRIC = auto()
    """Left over in a metric that an earlier step spoiled."""


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    birth: Birth
    tensor: Tensor
    bad: int
    inferred: bool = False
    from_earlier: bool = False
    """Earlier steps could tell more."""

    @property
    def op(self) -> Op:
        return self.tensor.op

    @property
    def is_blind(self) -> bool:
        """Its op is only where the value first shows."""
        return self.birth in (Birth.UNSEEN, Birth.RECEIVED, Birth.COMPLEX, Birth.METRIC)

    @property
    def rank(self) -> tuple[bool, bool, int]:
        left_over = self.birth in (Birth.KNOWN, Birth.METRIC)
        return self.birth is Birth.PLANTED, left_over, self.tensor.op.order


class Lineage(NamedTuple):
    origin: Origin
    bad: int
    parent: Tensor | None = None
    inferred: bool = False
    """Whether the link to `parent` is."""
    computed: bool = False
    """Some arithmetic has used it since its origin."""
    others: tuple[Origin, ...] = ()

    @property
    def planted(self) -> bool:
        return self.origin.birth is Birth.PLANTED


@dataclass
class History:
    """What earlier steps showed."""

    absorbers: set[tuple[Definition, Definition]] = field(default_factory=set)
    """Pairs of an origin and an op that took its Inf and gave a finite result."""
    ruined: set[Hashable] = field(default_factory=set)
    spoiled_metrics: set[Hashable] = field(default_factory=set)
    """Both hold variables."""
    metric_lines: set[Hashable] = field(default_factory=set)
    """Origins, by op type and source line, that fed only metrics where the loss was known."""
    faults_in_setup: bool = False
