"""`parity snapshot`."""

from typing import Annotated, Any

import typer

from parity_cli.cli.flags import CURVE_READING, IGNORE, STEPS, api_options, example, takes
from parity_cli.model.wording import count, some
from parity_cli.reports.destinations import is_standard_output, require_writable
from parity_cli.reports.text import printable

_RANGE = [flag for flag in STEPS if flag.name == "steps"]


@takes(CURVE_READING, _RANGE, IGNORE)
def _snapshot(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A run's directory or file.")],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Where to write; - is standard output."
        ),
    ],
    **flags: Any,
) -> int:
    """Store a run's curves as a small baseline to commit."""
    from parity_cli.api.snapshot import snapshot

    require_writable("--output", output, source)
    curves = snapshot(source, output, **api_options(flags)).curves
    if not is_standard_output(output):
        steps = count(max(len(curve.values) for curve in curves.values()), "step")
        typer.echo(printable(f"Wrote {output}: {steps} of {some(list(curves))}."))
    return 0


def register(app: typer.Typer) -> None:
    epilog = example(
        "parity snapshot runs/good -o golden.json", "parity compare-curves golden.json runs/new"
    )
    app.command("snapshot", epilog=epilog)(_snapshot)
