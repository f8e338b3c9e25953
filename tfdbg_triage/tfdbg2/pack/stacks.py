"""A packed dump's own frames and source files: only those that its ops use, with short ids."""

from collections.abc import Collection, Iterator
from typing import Any

from tfdbg_triage.dump.schema import Event, Location
from tfdbg_triage.tfdbg2.program import Program
from tfdbg_triage.tfdbg2.stacks import Frame, frame_ids


class KeptStacks:
    def __init__(self, program: Program) -> None:
        self._stacks, self._time = program.stacks, program.files.started
        self._frames: dict[Frame, str] = {}
        self._files: dict[int, list[Frame]] = {}
        self._locations: dict[bytes, bytes] = {}

    def location(self, original: bytes) -> bytes:
        if original not in self._locations:
            frames = map(self._stacks.frames.get, frame_ids(original))
            ids = [self._frame_id(frame) if frame else "<lost>" for frame in frames]
            self._locations[original] = Location(frame_ids=ids).SerializeToString()
        return self._locations[original]

    def _frame_id(self, frame: Frame) -> str:
        if frame not in self._frames:
            # Readers search a location's bytes for an id, so none may be a part of another.
            self._frames[frame] = f"<{len(self._frames):x}>"
            self._files.setdefault(frame.file_index, []).append(frame)
        return self._frames[frame]

    @property
    def user_files(self) -> list[str]:
        return [frames[0].source.file for frames in self._files.values() if not frames[0].package]

    def frame_events(self) -> Iterator[Any]:
        for position, frames in enumerate(self._files.values()):
            for frame in frames:
                place = {
                    "file_index": position,
                    "line": frame.source.line,
                    "function": frame.function,
                }
                yield Event(wall_time=self._time, frame={"id": self._frames[frame], "place": place})

    def source_events(self, shown: Collection[tuple[str, int]]) -> Iterator[Any]:
        """Of the text, the `shown` lines, and a bare `class Name:` above each layer's method."""
        for index, frames in self._files.items():
            path, text = frames[0].source.file, self._stacks.user_files.get(index, [])
            owners = filter(None, (frame.owner for frame in frames))
            kept = {o.line: f"class {o.name}{'(Metric)' * o.is_metric}:".encode() for o in owners}
            kept |= {n: text[n - 1] for file, n in shown if file == path and 0 < n <= len(text)}
            lines = [kept.get(number, b"") for number in range(1, max(kept, default=0) + 1)]
            yield Event(wall_time=self._time, source_file={"path": path, "lines": lines})
