"""Give each step its phase and its numbers. Nothing else decides them."""

from collections import Counter

import numpy as np

from tfdbg_triage.dump.scan import Rows
from tfdbg_triage.model.diagnosis import Phase, When
from tfdbg_triage.tfdbg2.graphs import Graph
from tfdbg_triage.tfdbg2.program import Program
from tfdbg_triage.tfdbg2.steps.sites import KERAS_CALL
from tfdbg_triage.tfdbg2.steps.spans import Span

_FEEDS = ("placeholder", "fetch", "fetch-optional")


class Numbering:
    def __init__(self, program: Program) -> None:
        capture = program.capture
        self.counts: Counter[Phase] = Counter(dict(capture.steps_before) if capture else ())
        self.unknown_steps = 0
        self.reliable = not (program.executions_overwritten or program.lacks_its_log)
        """False once steps may have gone unseen."""
        self.knows_epochs = not self.counts
        """False once a step may have been taken for another call's."""
        self._graphs, self._stacks = program.graphs, program.stacks
        self._watched = program.watched_step
        self._epoch = -1
        self._epoch_pending = self._pass_pending = False
        self._knew_epoch = False
        self._batch = 0
        self._step_graphs: set[Graph | None] = set()

    def adopt(self, span: Span, markers: Rows) -> None:
        """Make a step of traces whose call has no record, from what its graphs say."""
        clues = span.clues
        graphs = {
            self._graphs.of_tensor(tensor) for tensor in np.unique(markers["tensor"]).tolist()
        }
        for graph in filter(None, graphs):
            if graph.kind == "session":
                ran = [self._graphs.tensor_ops[tensor] for tensor in markers["tensor"].tolist()]
                reads = any(op.meaning.kind in _FEEDS for op in ran)
                clues.trains |= any(op.named_as_gradient for op in ran)
                clues.scores |= any(op.meaning.kind == "mean" for op in ran)
                span.is_step |= clues.trains or reads
            elif "initialize_variables" not in graph.top.name:
                span.is_step = True
                # A function that no recorded step called may be a step, or a part of one.
                known = graph.top in self._step_graphs or KERAS_CALL.search(graph.top.name)
                self.reliable &= bool(known or graph.top.takes_gradients or span.fetched)
                clues.doubtful |= not self._stacks[graph.top.ops[-1].location].complete
                clues.trains |= any(member.takes_gradients for member in graph.top.family)
                clues.keras_phase = (
                    self._stacks[graph.top.ops[-1].location].phase or clues.keras_phase
                )

    def steps_are_calls(self, span: Span) -> bool:
        return any(self._step_graphs) or any(c.site.is_work and c.site.graph for c in span.calls)

    def date_as_watched(self, span: Span) -> None:
        """A watched run's dump holds only the step that failed, which the recorder counted."""
        if self._watched is not None and span.is_step:
            span.when, span.steps_before = self._watched, self._watched.step or 0

    def number(self, span: Span) -> None:
        clues = span.clues
        span.steps_before = self.counts.total() + self.unknown_steps
        self._epoch_pending |= clues.starts_epoch
        self._pass_pending |= clues.starts_pass
        if not span.is_step:
            return
        if self._watched is not None:
            self.date_as_watched(span)
            self.counts[span.when.phase or "train"] += 1
            return
        self._step_graphs.update(call.site.graph for call in span.calls if call.site.is_work)
        if clues.doubtful and not clues.trains:
            self.reliable, self.unknown_steps = False, self.unknown_steps + 1
            return
        validates = clues.scores and self.counts["train"] > 0
        guess: Phase = "train" if clues.trains else "validation" if validates else "predict"
        phase = clues.keras_phase or guess
        knows_epoch = clues.in_fit or (span.fetched and clues.keras_phase is None)
        knows_epoch |= span.lacks_executions and self._knew_epoch
        self._knew_epoch = knows_epoch
        if phase == "train":
            new_pass = self._pass_pending and clues.keras_phase is None
            if self._epoch < 0 or self._epoch_pending or new_pass:
                self._epoch, self._batch = self._epoch + 1, 0
            self._epoch_pending = False
        self._pass_pending = False
        dated = (
            self.reliable
            and self.knows_epochs
            and knows_epoch
            and self._epoch >= 0
            and phase != "predict"
        )
        span.when = When(
            phase,
            self.counts[phase] if self.reliable else None,
            self._epoch if dated else None,
            self._batch if dated and phase == "train" else None,
        )
        self.counts[phase] += span.batches
        self._batch += phase == "train"
