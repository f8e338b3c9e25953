"""A dump that has been judged, kept open for further questions."""

from typing import NamedTuple

from tfdbg_triage.analysis.search import Search
from tfdbg_triage.analysis.verdict import Judgement
from tfdbg_triage.model.diagnosis import Facts
from tfdbg_triage.model.step import Step, Tensor
from tfdbg_triage.tfdbg2.location import Dump
from tfdbg_triage.tfdbg2.recording import DumpRecording
from tfdbg_triage.tfdbg2.steps.spans import Span


class Examination(NamedTuple):
    dump: Dump
    recordings: list[DumpRecording]
    searches: list[Search]
    judgement: Judgement

    @property
    def facts(self) -> Facts:
        return self.judgement.facts

    @property
    def recording(self) -> DumpRecording:
        """Of the worker that is blamed, or else of the first."""
        return self.recordings[self.searches.index(self.judgement.search)]

    @property
    def failing_step(self) -> Step | None:
        return self.judgement.blame.finding.step if self.judgement.blame else None

    @property
    def guilty_operand(self) -> Tensor | None:
        """Or the origin's own result, if no operand's counts are on record."""
        blame = self.judgement.blame
        if blame is None or blame.finding.is_blind or blame.finding.pipeline:
            return None
        tensors = [*(operand.source for operand in blame.guilty), blame.finding.origin.tensor]
        return next((tensor for tensor in tensors if tensor.observed), None)

    def focus(self, last: bool) -> Step:
        """The step most worth looking at. If none stands out, the `last` or else the first."""
        search, reading = self.judgement.search, self.recording.reading
        harmless = [search.unresolved, *(b.finding for b in search.bystanders.values())]
        steps = (finding.origin.op.step for finding in filter(None, harmless))
        if step := self.failing_step or next((step for step in steps if step.is_step), None):
            return step
        spans = [span for span in reading.spans if span.is_step]
        longest = max(reading.spans, key=lambda s: s.end_offset - s.start_offset, default=Span(0))
        return self.recording.build([spans[-1 if last else 0] if spans else longest])[0]
