"""Steps are many small objects that all stay alive, so collecting garbage often finds none."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = (200_000, 50, 100)


def collect_rarely() -> None:
    gc.set_threshold(*_RARELY)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For a process that is not ours."""
    usual = gc.get_threshold()
    collect_rarely()
    try:
        yield
    finally:
        if usual != _RARELY:  # Or another thread, which came first, puts it back.
            gc.set_threshold(*usual)
