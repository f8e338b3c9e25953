import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tfdbg_triage.cli import common


def first_nan(
    logdir: common.Logdir,
    as_json: common.AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the HTML report.")
    ] = None,
    redact: common.Redact = False,
    literal: Annotated[
        bool,
        typer.Option("--literal", help="Describe the very first NaN or Inf, even a harmless one."),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Watch a growing dump, and stop at the first harm.")
    ] = False,
    idle: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", min=0, help="With --follow, give up after so long without growth."
        ),
    ] = 600,
    run: common.RunChoice = None,
    scheduler: common.Scheduler = None,
) -> None:
    """Say which op made the NaN or Inf that did harm, where, when and why.

    Exits with 0 for a clean or harmless run, 1 for a harmful one, 2 for an error, and 3 if the
    dump cannot tell.
    """
    with common.reading() as progress:
        from tfdbg_triage import api
        from tfdbg_triage.diagnosis import Diagnosis
        from tfdbg_triage.tfdbg2.location import Dump

        if follow:
            print("Watching for harm. Ctrl-C stops.", file=sys.stderr)
            found = api.follow(partial(Dump, logdir, run, scheduler), literal, idle)
        else:
            found = api.examine(Dump(logdir, run, scheduler, progress), literal)
    common.show(Diagnosis.of(found.facts), as_json)
    if html:
        print(
            f"Wrote {api.open_run(found.dump, found).report(html, redact=redact)}", file=sys.stderr
        )
    raise typer.Exit(found.facts.exit_code)
