"""`parity init`."""

from typing import Annotated, Any

import typer

from parity_cli.cli.flags import example, takes
from parity_cli.reports.destinations import is_standard_output, write_output
from parity_cli.reports.screen import Line, Span, show

Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", help="Default: the runs under the working directory."),
]
Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="FILE", help="Where to write; - is standard output."),
]


@takes()
def _init(runs: Runs = None, output: Output = "parity.toml", **_: Any) -> int:
    """Write a commented starter policy for the evidence that is found."""
    from parity_cli.api.starter import init, starter_policy

    if is_standard_output(output):
        write_output(output, starter_policy(*runs or ()).encode())
    else:
        written = init(*runs or (), output=output)
        show([Line(body=[Span(f"Wrote {written}. Equality stays exact until you edit it.")])])
    return 0


def register(app: typer.Typer) -> None:
    app.command("init", epilog=example("parity init runs/baseline"))(_init)
