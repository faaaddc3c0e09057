"""`parity map`."""

from typing import Annotated, Any

import typer

from parity_cli.checks.checkpoints import SPEC
from parity_cli.cli.flags import (
    BOUNDS,
    IGNORE,
    POLICY,
    TENSORS,
    Baseline,
    api_options,
    example,
    takes,
)
from parity_cli.reports.destinations import is_standard_output, require_writable
from parity_cli.reports.text import printable

_OF_WEIGHTS = [flag for flag in TENSORS if SPEC.honours(flag.name)]


@takes(POLICY, BOUNDS, IGNORE, _OF_WEIGHTS)
def _map(
    baseline: Baseline,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Its conversion.")],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Where to write; - is standard output."
        ),
    ] = "-",
    **flags: Any,
) -> int:
    """Write the rules that pair two checkpoints, and compare the two by them."""
    from parity_cli.api.mapping import map

    require_writable("--output", output, baseline, candidate)
    report = map(baseline, candidate, output, **api_options(flags)).report
    lines = [] if is_standard_output(output) else [f"Wrote {output}."]
    lines += [note for check in report.checks for note in check.notes]
    lines += [found.message for check in report.checks for found in check.findings][:3]
    lines.append(f"Under this map the verdict is {report.verdict.value}.")
    for line in lines:
        typer.echo(printable(line), err=is_standard_output(output))
    return report.exit_code


def register(app: typer.Typer) -> None:
    epilog = example(
        "parity map original/ converted/ -o map.toml",
        "parity compare-checkpoints original/ converted/ --map map.toml",
    )
    app.command("map", epilog=epilog)(_map)
