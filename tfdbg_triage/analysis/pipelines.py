"""Look for a bad batch's origin inside the functions that prepared it."""

from tfdbg_triage.analysis.findings import Finding
from tfdbg_triage.analysis.lineage import Lineages
from tfdbg_triage.analysis.origins import Birth
from tfdbg_triage.model.recording import Recording
from tfdbg_triage.model.step import Role


def look_into_pipeline(finding: Finding, recording: Recording) -> None:
    """They run ahead of training, so any earlier run of one may have made the batch."""
    delivered, step = finding.origin.tensor, finding.origin.op.step
    fetched = delivered.op.role is Role.FETCH or step.lacks.calls
    if finding.origin.birth is not Birth.DATA or not fetched:
        return
    if (runs := recording.preparations(step)) is None:
        return
    for run in runs:
        lineages = Lineages([run])
        for slot, result in enumerate(run.outputs):
            origin = lineages.of[result].origin if result in lineages.of else None
            if (
                origin
                and (result.bad & delivered.bad or not delivered.bad)
                and origin.birth in (Birth.MADE, Birth.TURNED)
                and origin.op.meaning.can_fail
            ):
                made = Finding(origin, [], lineages, finding.step)
                if slot == delivered.slot:
                    finding.pipeline = made
                    return
                finding.pipeline = finding.pipeline or made
    finding.hidden_in_pipeline = finding.pipeline is None and step.lacks.history
