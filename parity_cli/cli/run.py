"""`parity run`."""

from typing import Annotated, Any

import typer

from parity_cli.cli.flags import (
    ATTACHING,
    BOUNDS,
    IGNORE,
    POLICY,
    PROBING,
    REPORTS,
    TENSORS,
    TRIAL,
    VERBOSE,
    example,
    takes,
)
from parity_cli.cli.output import deliver
from parity_cli.cli.record import announce, given

_NAMING = [flag for flag in TENSORS if flag.name in ("rename", "allow_cast")]


@takes(TRIAL, ATTACHING, POLICY, BOUNDS, IGNORE, _NAMING, PROBING, REPORTS, VERBOSE)
def _run(
    baseline: Annotated[
        str, typer.Argument(metavar="BASELINE", help="The shell command that you trust.")
    ],
    candidate: Annotated[
        str, typer.Argument(metavar="CANDIDATE", help="The shell command to check against it.")
    ],
    max_steps: Annotated[
        int, typer.Option(metavar="N", help="Stop each run after N optimizer steps.")
    ] = 5,
    **flags: Any,
) -> int:
    """Train with two unedited commands, and tell rounding from a bug.

    The commands run several times, often five or ten in all, and each time they write what they
    usually write: logs, checkpoints and uploads.
    """
    from parity_cli.launch.trial import run

    options: dict[str, Any] = given(flags) | {"max_steps": max_steps, "announce": announce}
    return deliver(lambda: run(baseline, candidate, **options), flags)


def register(app: typer.Typer) -> None:
    epilog = example('parity run "python train.py --attn eager" "python train.py --attn sdpa"')
    app.command("run", epilog=epilog)(_run)
