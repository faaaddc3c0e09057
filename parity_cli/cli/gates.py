"""`parity gates`."""

from typing import Annotated, Any

import typer

from parity_cli.cli.flags import REPORTS, VERBOSE, example, takes
from parity_cli.cli.output import deliver


@takes(REPORTS, VERBOSE)
def _check(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A gate file or policy, as it was.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The same file, as it is now.")],
    **flags: Any,
) -> int:
    """Fail if a gate file or a policy was loosened in any way."""
    from parity_cli.api.gates import gates_check

    return deliver(lambda: gates_check(old, new), flags, old, new)


def register(app: typer.Typer) -> None:
    gates = typer.Typer(no_args_is_help=True, help="Keep gates and policies from loosening.")
    epilog = example("parity gates check <(git show main:parity.toml) parity.toml")
    gates.command("check", epilog=epilog)(_check)
    app.add_typer(gates, name="gates")
