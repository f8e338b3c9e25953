"""`Diagnosis`: the facts with their sentences, as users print, save and load them."""

import json
from dataclasses import dataclass, fields
from typing import Any

from tfdbg_triage.errors import UsageError
from tfdbg_triage.model.codec import from_plain, to_plain
from tfdbg_triage.model.diagnosis import SCHEMA_VERSION, Facts
from tfdbg_triage.views import terminal
from tfdbg_triage.views.wording.facts import worded


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Facts):
    """docs/commands.md describes its fields, which are the JSON's."""

    @classmethod
    def of(cls, facts: Facts) -> "Diagnosis":
        facts = worded(facts)
        return cls(**{field.name: getattr(facts, field.name) for field in fields(Facts)})

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = to_plain(self)
        return plain

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Diagnosis":
        """Read what `to_json` or `first-nan --json` wrote."""
        try:
            plain = json.loads(text)
            if (version := from_plain(int, plain["schema_version"])) != SCHEMA_VERSION:
                raise UsageError(f"This diagnosis has schema {version}. Upgrade tfdbg-triage.")
            from_plain(str, plain["summary"])
            loaded: Diagnosis = from_plain(cls, plain)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UsageError(f"This is not a saved diagnosis: {error}") from error
        return loaded

    def __str__(self) -> str:
        return terminal.render(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from tfdbg_triage.views import html

        return html.inline(self)
