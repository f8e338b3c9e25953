"""The way back from any op, healthy or not, so that a user can check a diagnosis."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from tfdbg_triage.analysis.describe import describe, describe_path
from tfdbg_triage.analysis.lineage import Lineages
from tfdbg_triage.analysis.routes import Trait, routes_to_inputs
from tfdbg_triage.errors import UsageError
from tfdbg_triage.explore.listing import shown_results
from tfdbg_triage.model.diagnosis import Input, OpInfo, When
from tfdbg_triage.model.step import HANDS_ON, Role, Step, Tensor

_MOST_BRANCHES = 400
_MOST_CANDIDATES = 6


@dataclass(frozen=True, slots=True)
class Branch:
    depth: int
    """0 for the op that was asked about, 1 for its operands, and so on."""
    op: OpInfo
    seen_above: bool = False


@dataclass(frozen=True, slots=True)
class Backtrace:
    when: When
    tree: tuple[Branch, ...]
    inputs: tuple[Input, ...]
    came_from: tuple[OpInfo, ...]
    """If its result is not finite: the ops from where that began."""
    matches: int
    """How many results of the step the request matched."""


def trace_back(step: Step, wanted: str, depth: int) -> Backtrace:
    matches = _find(list(shown_results(step)), wanted, step.when)
    value = next((match for match in matches if match.bad), matches[0])
    inputs = tuple(
        Input(
            r.index,
            None,
            "inferred" if r.inferred else "observed",
            describe_path(r.path),
            r.candidates,
        )
        for r in routes_to_inputs([value], Trait.ANY)
        if not r.shape_only
    )
    came_from = describe_path(Lineages([step]).path(value)) if value.bad else ()
    return Backtrace(step.when, tuple(_tree(value, depth)), inputs, came_from, len(matches))


def _find(values: list[Tensor], wanted: str, when: When) -> list[Tensor]:
    """By position in `ops`, full name, the end of a name, or type: the first of these that fits."""
    if wanted.isdecimal() and int(wanted) < len(values):
        return [values[int(wanted)]]
    name, _, slot = wanted.partition(":")
    values = [value for value in values if not slot or str(value.slot) == slot]
    for found in (
        [value for value in values if value.op.name == name],
        [value for value in values if f"{value.op.name}".endswith(f"/{name}")],
        [value for value in values if value.op.type.lower() == name.lower()],
    ):
        if found:
            return found
    names = {value.op.name or value.op.type for value in values}
    close = difflib.get_close_matches(name, names, 3, 0.5)
    hint = f" Did you mean {' or '.join(close)}?" if close else " `ops` lists them."
    raise UsageError(f"No op matches {wanted!r} at {when}.{hint}")


def _tree(root: Tensor, deepest: int) -> Iterator[Branch]:
    waiting, seen = [(0, root, False)], set[Tensor]()
    while waiting and len(seen) < _MOST_BRANCHES:
        depth, value, inferred = waiting.pop()
        yield Branch(depth, describe(value.op, value, inferred), value in seen)
        if value not in seen and depth < deepest:
            operands = value.op.inputs[value.op.role in (Role.READ, Role.WRITE) :]
            if value.op.role is not Role.FETCH:
                found = [pair for operand in operands for pair in makers(operand)]
                waiting += [(depth + 1, *pair) for pair in reversed(found)]
        seen.add(value)


def makers(operand: Tensor) -> list[tuple[Tensor, bool]]:
    """The results that an operand is or may be, and whether that was inferred."""
    found: list[tuple[Tensor, bool]] = []
    waiting = [(operand, False)]
    while waiting and len(found) < _MOST_CANDIDATES:
        value, inferred = waiting.pop()
        op = value.op
        if op.role in HANDS_ON and op.inputs and not value.observed:
            guess = inferred or op.inferred or op.role is Role.GUESS
            waiting += [(earlier, guess) for earlier in reversed(op.inputs)]
        elif value.observed or op.kind != "constant":
            found.append((value, inferred))
    return found
