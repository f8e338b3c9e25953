"""`tfdbg-triage run`."""

from typing import Annotated

import typer

# Register with these, so that whatever follows SCRIPT is the script's, `--help` included.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}

ScriptName = Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python script, unchanged.")]
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in `python -m`.")]
ScriptArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARG]...", help="Passed on to the script.")
]


def run(
    logdir: Annotated[str, typer.Option(metavar="LOGDIR", help="The local folder to record to.")],
    script: ScriptName,
    arguments: ScriptArguments = None,
    is_module: IsModule = False,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Let the script run on after harm is done.")
    ] = False,
) -> None:
    """Run a training script, capture the batch that fails, and diagnose it."""
    from tfdbg_triage import capturing
    from tfdbg_triage.recorder.script import Script

    program = Script(script, arguments or [], is_module)
    raise typer.Exit(capturing.run_script(logdir, program, keep_going))
