"""The comparing commands. Each accepts every flag, and shows those that bear on it."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from parity_cli.api.commands import COMMANDS, compare
from parity_cli.checks.registry import CHECKS
from parity_cli.cli.flags import (
    JUDGING,
    RELATION,
    REPORTS,
    VERBOSE,
    Baseline,
    Flags,
    api_options,
    example,
    hidden,
    takes,
)
from parity_cli.cli.output import deliver
from parity_cli.cli.progress import progress_bar
from parity_cli.model.report import Report

Candidate = Annotated[str, typer.Argument(metavar="CANDIDATE", help="The run to check against it.")]


def _reported(function: Callable[..., Report], flags: dict[str, Any], *sides: str) -> int:
    def produce() -> Report:
        with progress_bar() as progress:
            return function(*sides, progress=progress, **api_options(flags))

    return deliver(produce, flags, *sides)


def _two_sided(function: Callable[..., Report], flags: Flags) -> Callable[..., int]:
    @takes(flags, REPORTS, VERBOSE)
    def command(baseline: Baseline, candidate: Candidate, **flags: Any) -> int:
        return _reported(function, flags, baseline, candidate)

    return command


@takes(JUDGING, REPORTS, VERBOSE)
def _matrix(
    path: Annotated[str, typer.Argument(metavar="DIR", help="A whole validation output.")],
    **flags: Any,
) -> int:
    """Compare every case of a validation output with its baseline."""
    from parity_cli.api.matrix import compare_matrix

    return _reported(compare_matrix, flags, path)


def register(app: typer.Typer) -> None:
    every = [*RELATION, *JUDGING]
    epilog = example("parity compare runs/tp1 runs/tp2 --policy parity.toml")
    app.command("compare", help=compare.__doc__, epilog=epilog)(_two_sided(compare, every))
    unlisted = {flag.name: hidden(flag) for flag in every}
    for name, spec in CHECKS.items():
        flags = [flag if spec.honours(flag.name) else unlisted[flag.name] for flag in every]
        epilog = example(f"parity {spec.command} {spec.example}")
        app.command(spec.command, help=spec.summary, epilog=epilog)(
            _two_sided(COMMANDS[name], flags)
        )
    epilog = example("parity compare-matrix validation/ --html matrix.html")
    app.command("compare-matrix", epilog=epilog)(_matrix)
