"""Keeping our own faults out of the training. Imports no TensorFlow."""

import sys


def notify(message: str) -> None:
    print(f"tfdbg-triage: {message}", file=sys.stderr)


class Guard:
    """Swallows a fault in the block, says so, and remembers that the job is off."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self.failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.failed:
            notify(f"{self._consequence} ({type(error).__name__}: {error})")
        self.failed = True
        return True
