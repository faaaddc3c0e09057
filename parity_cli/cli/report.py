"""`parity report`."""

from typing import Annotated, Any

import typer

from parity_cli.cli.flags import REPORTS, VERBOSE, example, takes
from parity_cli.cli.output import deliver


@takes(REPORTS, VERBOSE)
def _report(
    saved: Annotated[str, typer.Argument(metavar="REPORT", help="A file written by --json.")],
    **flags: Any,
) -> int:
    """Show a saved report again, in any format. The exit code is its verdict's."""
    from parity_cli.api.rendering import report

    return deliver(lambda: report(saved), flags, saved)


def register(app: typer.Typer) -> None:
    app.command("report", epilog=example("parity report report.json --html report.html"))(_report)
