"""The `parity` command and its subcommands."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from parity_cli.cli.jobs import CommandsByJob
from parity_cli.model.verdict import EXIT_USAGE
from parity_cli.model.version import VERSION

# Each registers its commands. The first word of a command is mostly its module's name.
_MODULES = (
    *("run", "record", "compare", "inspection", "export", "calibrate", "snapshot", "map"),
    *("models", "gates", "report", "init", "schema"),
)


def _show_version(asked: bool) -> None:
    if asked:
        from parity_cli.numerics.backend import KERNEL_NAME

        typer.echo(f"parity {VERSION} (tensor kernel: {KERNEL_NAME})")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
) -> None:
    """diff for training runs: do two runs agree, where do they first part, and why?

    Exit codes: 0 PASS, 1 FAIL, 2 usage error, 3 BLOCKED, 4 internal error.
    """


def build_app(modules: Sequence[str] = _MODULES) -> typer.Typer:
    app = typer.Typer(
        name="parity",
        cls=CommandsByJob,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog='Example: parity run "python train.py" "python train.py --compile"',
    )
    app.callback()(_root)
    for module in modules:
        import_module(f"{__package__}.{module}").register(app)
    return app


def invoke(arguments: Sequence[str]) -> int:
    """Run a command. It returns its own exit code, because Typer's exit 1 has other causes."""
    codes: list[int | None] = []
    first = "".join(arguments[:1])
    app = build_app([module for module in _MODULES if first.startswith(module)])
    only_lists = list(arguments) in (["-h"], ["--help"])  # from a table, without the commands
    if not only_lists and all(found.name != first for found in app.registered_commands):
        app = build_app()
    # Building the flags of every command would take a tenth of a small comparison.
    if named := [found for found in app.registered_commands if found.name in arguments[:1]]:
        app.registered_commands, app.registered_groups = named, []
    command = typer.main.get_command(app)
    run_command = command.invoke
    command.invoke = lambda context: codes.append(run_command(context))  # type: ignore[method-assign,assignment]
    try:
        command.main(list(arguments), prog_name="parity")
    except SystemExit as stop:
        if codes:
            return codes[0] or 0
        if isinstance(stop.code, int) and stop.code != 1:
            return stop.code
        if "_PARITY_COMPLETE" not in os.environ:  # there, 1 tells fish to offer file names
            print("Stopped before a verdict.", file=sys.stderr)
    return EXIT_USAGE
