"""`parity compare-models`: it imports torch and runs the user's code."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from parity_cli.api.assembly import unread
from parity_cli.cli import flags as shared
from parity_cli.cli.output import deliver
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.report import Report
from parity_cli.terms.options import Options

_NAMED = ("map", "rename", "equal_nan", "allow_cast")
_NAMING = [flag for flag in shared.JUDGING if flag.name in _NAMED]

Baseline = Annotated[
    str,
    typer.Argument(
        metavar="BASELINE", help="MODULE:FACTORY, a function that returns (model, inputs)."
    ),
]
Candidate = Annotated[
    str,
    typer.Argument(
        metavar="CANDIDATE", help="Likewise. With a model alone, it gets the baseline's inputs."
    ),
]
CopyWeights = Annotated[
    bool,
    typer.Option("--copy-weights", help="Give the candidate the baseline's weights first."),
]
ForwardOnly = Annotated[bool, typer.Option("--forward-only", help="Compare no gradients.")]


@shared.takes(
    shared.POLICY, shared.MODULE_BOUNDS, shared.IGNORE, _NAMING, shared.REPORTS, shared.VERBOSE
)
def _compare_models(
    baseline: Baseline,
    candidate: Candidate,
    copy_weights: CopyWeights = False,
    forward_only: ForwardOnly = False,
    **flags: Any,
) -> int:
    """Is a port, kernel or rewrite the same function? This runs the factories' code."""
    options = shared.api_options(flags)
    words = ["--copy-weights"] * copy_weights + ["--forward-only"] * forward_only
    command = Options(**options).command_line("compare-models", baseline, candidate, *words)

    def produce() -> Report:
        with redirect_stdout(sys.stderr):  # standard output may be taking a report
            report = _compared(
                baseline, candidate, copy_weights=copy_weights, forward_only=forward_only, **options
            )
        return replace(report, command=command, baseline=baseline, candidate=candidate)

    return deliver(produce, flags, *(side.rpartition(":")[0] for side in (baseline, candidate)))


def _compared(baseline: str, candidate: str, **options: Any) -> Report:
    if find_spec("torch") is None:
        raise UsageError("compare-models needs torch. Install it: pip install 'parity-cli[torch]'")
    from parity_cli.capture.replay.check import compare_factories

    try:
        return compare_factories(baseline, candidate, **options)
    except EvidenceError as error:
        return unread("models", error)


def register(app: typer.Typer) -> None:
    epilog = shared.example("parity compare-models reference.py:build port.py:build")
    app.command("compare-models", epilog=epilog)(_compare_models)
