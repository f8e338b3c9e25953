"""All that a report shows, as plain data."""

from dataclasses import dataclass

from tfdbg_triage.explore.step_table import StepTable
from tfdbg_triage.explore.survey import Survey
from tfdbg_triage.model.diagnosis import Facts, When
from tfdbg_triage.model.health import Health


@dataclass(frozen=True)
class LossCurve:
    name: str | None
    """Its folder and tag; none for a capture's."""
    points: list[tuple[int, float | None]]


@dataclass(frozen=True)
class Report:
    facts: Facts
    survey: Survey
    fault: int | None
    """The position of its step."""
    operand_history: list[tuple[When, Health]]
    operand_name: str | None
    losses: list[LossCurve]
    table: StepTable | None = None
