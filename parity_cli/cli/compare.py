"""The comparing commands. They all take the same flags."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from parity_cli.api import commands
from parity_cli.cli.flags import (
    JUDGING,
    RELATION,
    REPORTS,
    VERBOSE,
    Baseline,
    api_options,
    example,
    takes,
)
from parity_cli.cli.output import deliver
from parity_cli.cli.progress import progress_bar
from parity_cli.model.report import Report

Candidate = Annotated[str, typer.Argument(metavar="CANDIDATE", help="The run to check against it.")]

_EXAMPLES: dict[Callable[..., Report], str] = {
    commands.compare: "runs/tp1 runs/tp2 --policy parity.toml",
    commands.compare_configs: "old/config.yaml new/config.yaml",
    commands.compare_curves: "old/tensorboard new/train.log --rtol 1e-4",
    commands.compare_probes: "runs/tp1 runs/tp2 --topology cross",
    commands.compare_checkpoints: "step-500/ converted/model.safetensors",
    commands.compare_tensors: "golden.npz taps.npz --preset dtype",
    commands.compare_batches: "old/batches.jsonl new/batches.jsonl",
    commands.compare_ops: "traces/eager traces/fused",
    commands.compare_performance: "runs/old runs/new",
}


def _reported(function: Callable[..., Report], flags: dict[str, Any], *sides: str) -> int:
    def produce() -> Report:
        with progress_bar() as progress:
            return function(*sides, progress=progress, **api_options(flags))

    return deliver(produce, flags, *sides)


def _two_sided(function: Callable[..., Report]) -> Callable[..., int]:
    @takes(RELATION, JUDGING, REPORTS, VERBOSE)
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
    for function, arguments in _EXAMPLES.items():
        name = function.__name__.replace("_", "-")
        epilog = example(f"parity {name} {arguments}")
        app.command(name, help=function.__doc__, epilog=epilog)(_two_sided(function))
    epilog = example("parity compare-matrix validation/ --html matrix.html")
    app.command("compare-matrix", epilog=epilog)(_matrix)
