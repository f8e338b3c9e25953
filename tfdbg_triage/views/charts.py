"""Every figure of a report, by name."""

from tfdbg_triage.explore.report import Report
from tfdbg_triage.views import figures
from tfdbg_triage.views.timeline import timeline


def draw(report: Report) -> dict[str, figures.Chart]:
    return {
        "spread": figures.spread(report.survey, report.facts, report.fault),
        "timeline": timeline(report.survey, report.fault),
        "loss": figures.loss(report.losses),
        "history": figures.history(report.operand_history, report.operand_name),
    }
