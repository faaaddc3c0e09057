"""`parity inspect`."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from parity_cli.cli.flags import CURVE_READING, JSON, VERBOSE, api_options, example, takes
from parity_cli.model.strict_json import dumps
from parity_cli.model.verdict import Verdict
from parity_cli.reports.destinations import is_standard_output, require_writable, write_output


@takes(CURVE_READING, JSON, VERBOSE)
def _inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A run's directory or file.")],
    **flags: Any,
) -> int:
    """Show what parity finds in one side, and how it reads it."""
    from parity_cli.api.inspection import inspect

    target = flags["json"]
    if target is not None:
        require_writable("--json", target, path)
    found = inspect(path, **api_options(flags))
    if target is not None:
        write_output(target, dumps(found))
    if target is None or not is_standard_output(target):
        from parity_cli.reports.inspection import print_inspection

        with suppress(BrokenPipeError):
            print_inspection(found, verbose=flags["verbose"])
    return Verdict.BLOCKED.exit_code if found["problems"] else 0


def register(app: typer.Typer) -> None:
    app.command("inspect", epilog=example("parity inspect runs/baseline"))(_inspect)
