"""What a finding harmed, with each loss, output and variable once."""

from collections.abc import Hashable
from functools import cached_property

from tfdbg_triage.analysis.findings import Finding
from tfdbg_triage.analysis.harm import Harm
from tfdbg_triage.model.diagnosis import Damage, When
from tfdbg_triage.model.step import Op, Role, Tensor

_ORDER = ("loss", "output", "variable", "updates")


class DamageList:
    def __init__(self, finding: Finding, when: When) -> None:
        self._finding, self._when = finding, when

    def all(self) -> tuple[Damage, ...]:
        found: dict[Hashable, Damage] = {}
        for harm in self._finding.harms:
            damage = self.of(harm)
            key = harm.target.op.variable if damage.kind == "variable" else damage.owner
            found.setdefault((damage.kind, key), damage)
        return tuple(sorted(found.values(), key=lambda damage: _ORDER.index(damage.kind)))

    def of(self, harm: Harm) -> Damage:
        target, step = harm.target, harm.target.op.step
        when = step.when if step.is_step and step is not self._finding.step else self._when
        through = harm.decided[0].op.type if harm.decided else None
        if harm.kind == "updates":
            return Damage("updates", when=when)
        if harm.kind == "loss" or self._carries_the_loss(harm):
            return Damage("loss", when=when, through=through)
        if harm.kind == "output":
            return Damage("output", when=when, owner=step.outputs[target].name, through=through)
        # Variables have no recorded names, so each goes by the layer that first reads it.
        first = self._first_uses.get(target.op.variable, target.op)
        place, seen = first.place, target.counts or target.op.role is Role.READ
        in_optimizer = place.purpose == "optimizer" and first.role is not Role.WRITE
        return Damage(
            "variable",
            when=when,
            evidence="observed" if seen or step.is_observed else "inferred",
            owner=None if in_optimizer else place.layer,
            line=place.source.line if place.source and not (in_optimizer or place.layer) else None,
            in_optimizer=in_optimizer,
            through=through,
        )

    def _carries_the_loss(self, harm: Harm) -> bool:
        for tensor in () if harm.decided else self._finding.lineages.way_back(harm.tensor):
            if tensor.op.backward or (tensor.counts is not None and not tensor.is_scalar):
                return False
            if tensor in self._terms_of_losses:
                return True
        return False

    @cached_property
    def _terms_of_losses(self) -> set[Tensor]:
        losses = (harm.tensor for harm in self._finding.harms if harm.kind == "loss")
        return {term for loss in losses for term in self._finding.lineages.way_back(loss)}

    @cached_property
    def _first_uses(self) -> dict[Hashable, Op]:
        """By variable: its first read in a step, or failing that its first use of any kind."""
        steps = self._finding.lineages.steps
        uses = [op for step in steps for op in step.ops if op.variable is not None]
        uses.sort(key=lambda op: (op.role is not Role.READ, not op.step.is_step))
        return {op.variable: op for op in reversed(uses)}
