"""All that it takes to make the latest steps again: a snapshot, and what came in since."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tfdbg_triage.model.diagnosis import When
from tfdbg_triage.recorder.tf.variables import Snapshot

Fed = Callable[[], tuple[list[Callable[[], Any]], int]]
"""After a call: a getter for each batch that it took, and their size in bytes."""


class Entry(NamedTuple):
    batch: Callable[[], Any]
    when: When
    changes: Snapshot | None
    """What callbacks and other functions did to the variables just before the step."""
    loss: float | None
    """As the program got it. A call of several steps shows only its last."""


class Journal:
    def __init__(self) -> None:
        self.start: Snapshot | None = None
        self.entries: list[Entry] = []
        self.size = 0
        """In bytes, of all but `start`."""
        self.last_call = 0
        """How many of the entries it made."""
        self.previous: Entry | None = None
        """The last healthy step before `start`."""

    def add(self, fed: Fed, first: When, changes: Snapshot | None, loss: float | None) -> bool:
        """Returns whether the call made any step."""
        batches, size = fed()
        self.size += size + (changes.size if changes else 0)
        self.last_call = len(batches)
        for offset, batch in enumerate(batches):
            in_epoch = None if first.batch is None else first.batch + offset
            when = When(first.phase, (first.step or 0) + offset, first.epoch, in_epoch)
            is_last = offset == len(batches) - 1
            self.entries.append(
                Entry(batch, when, None if offset else changes, loss if is_last else None)
            )
        return bool(batches)

    def before(self, position: int) -> Entry | None:
        return self.entries[position - 1] if position else self.previous

    def turn_page(self, healthy: int) -> None:
        """Start afresh. So many of the entries were healthy."""
        if last := self.before(healthy):
            batch = last.batch()  # Its getter may hold every batch of its call.
            self.previous = Entry(lambda: batch, last.when, None, None)
        self.start, self.entries, self.size = None, [], 0
