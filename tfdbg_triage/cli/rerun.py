"""`tfdbg-triage rerun`."""

from typing import Annotated

import typer

from tfdbg_triage.cli.run import IsModule, ScriptArguments, ScriptName


def rerun(
    logdir: Annotated[str, typer.Argument(metavar="LOGDIR", help="The capture of the failure.")],
    script: ScriptName,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
) -> None:
    """Try a fix: run only the failing step of the script, on the saved batch and weights."""
    from tfdbg_triage import capturing
    from tfdbg_triage.recorder.script import Script

    result = capturing.rerun_script(logdir, Script(script, arguments or [], is_module))
    print(result)
    raise typer.Exit(0 if result.finite else 1)
