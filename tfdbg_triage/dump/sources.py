"""The embedded source files."""

from collections.abc import Iterator
from typing import Any

from tfdbg_triage.dump.records import Flaw, read_blocks
from tfdbg_triage.dump.storage import File


def read_sources(file: File, flaws: list[Flaw]) -> Iterator[Any]:
    """Each `SourceFile` message. Frames name them by position, so none follows a lost one."""
    lost = file.size
    for block in read_blocks(file):
        for offset, event in block.events():
            if offset < lost and not any(flaw.offset <= offset for flaw in block.flaws):
                yield event.source_file
        flaws += block.flaws
        lost = min([lost, *(flaw.offset for flaw in block.flaws)])
