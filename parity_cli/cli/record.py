"""`parity record`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from parity_cli.cli.flags import ATTACHING, PROBING, RECORDING, api_options, example, takes
from parity_cli.model.urls import without_credentials
from parity_cli.model.wording import count
from parity_cli.reports.text import printable


def announce(line: str) -> None:
    with suppress(OSError):
        print(printable(without_credentials(f"parity: {line}")), file=sys.stderr, flush=True)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """A switch that is off leaves the choice to a Recorder of the script's own."""
    return {name: value for name, value in api_options(flags).items() if value is not False}


@takes(ATTACHING, PROBING, RECORDING)
def _record(
    path: Annotated[str, typer.Argument(metavar="DIR", help="The folder to record into.")],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the training.")
    ],
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", help="Stop every rank after N optimizer steps.")
    ] = None,
    **flags: Any,
) -> int:
    """Run a training command, unedited, and record it for `parity compare`."""
    from parity_cli.launch.recording import record

    options = given(flags)
    if options.pop("no_activation_checksums", False):
        options["activation_checksums"] = False
    shell_line = command[0] if len(command) == 1 and " " in command[0] else None
    done = record(path, shell_line or command, max_steps=max_steps, announce=announce, **options)
    announce(f"recorded {count(done.steps, 'step')} into {path}")
    return 0


def register(app: typer.Typer) -> None:
    epilog = example("parity record runs/new --max-steps 5 -- torchrun --nproc-per-node 2 train.py")
    app.command("record", epilog=epilog)(_record)
