"""What the commands share: arguments, the progress bar, and printing."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfdbg_triage.garbage import collect_rarely

if TYPE_CHECKING:
    from tfdbg_triage.diagnosis import Diagnosis

Logdir = Annotated[
    str,
    typer.Argument(
        metavar="LOGDIR", help="A folder with a tfdbg2 dump, an archive of one, or a URL."
    ),
]
RunChoice = Annotated[
    str | None,
    typer.Option(
        "--run",
        help="Which run to read: its number in `info`, or part of its name. [default: the newest]",
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Scan on the Dask cluster with this scheduler."),
]
Redact = Annotated[
    bool,
    typer.Option(
        "--redact", help="Leave source text, values, hosts and folders out of the report."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_QUIET_SECONDS = 1.5


@contextmanager
def reading() -> Iterator[Callable[[int, int], None] | None]:
    """Yields a progress callback. A bar appears only for a long read at a terminal."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin on our cores.
    collect_rarely()
    if not sys.stderr.isatty():
        yield None
        return
    started, done = time.monotonic(), 0
    bar: Any = None

    def advance(count: int, total: int) -> None:
        nonlocal bar, done
        done += count
        if bar is None and time.monotonic() - started > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import DownloadColumn, Progress

            columns = (*Progress.get_default_columns(), DownloadColumn())
            bar = stack.enter_context(
                Progress(*columns, console=Console(stderr=True), transient=True)
            )
            bar.add_task("Reading", total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def printing() -> Iterator[None]:
    """A reader that closes the pipe, as `head` does, has what it wanted: that is no error."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show(diagnosis: "Diagnosis", as_json: bool = False) -> None:
    from tfdbg_triage.views import terminal

    with printing():
        print(diagnosis.to_json() if as_json else terminal.render(diagnosis, terminal.use_colour()))
