"""`parity check-export`: the one command that imports torch and runs the user's code."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from parity_cli.api.assembly import unread
from parity_cli.cli.flags import (
    BOUNDS,
    IGNORE,
    POLICY,
    REPORTS,
    TENSORS,
    VERBOSE,
    api_options,
    example,
    takes,
)
from parity_cli.cli.output import deliver
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.report import Report
from parity_cli.terms.options import Options

_LIMITS = [flag for flag in TENSORS if flag.name in ("preset", "allow_cast", "equal_nan")]

Factory = Annotated[
    str,
    typer.Argument(
        metavar="MODULE:FACTORY",
        help="A function that returns (model, args) or (model, args, dynamic_shapes).",
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(
        "--compile",
        metavar="BACKEND",
        help="Capture with torch.compile and this backend, by name or as MODULE:FUNCTION.",
    ),
]
Strict = Annotated[bool, typer.Option("--strict", help="Export with strict=True.")]
Expect = Annotated[
    list[str] | None,
    typer.Option(
        "--expect",
        metavar="KIND[:GLOB]",
        help="Accept this capture failure: missing_fake_kernel, mismatched_fake_kernel, "
        "data_dependent_error or guard_added. Repeatable.",
    ),
]
ApplyFixes = Annotated[
    bool,
    typer.Option("--apply-fixes", help="Refine the dynamic shapes as torch suggests, and retry."),
]


@takes(POLICY, BOUNDS, IGNORE, _LIMITS, REPORTS, VERBOSE)
def _check_export(
    factory: Factory,
    backend: Backend = None,
    strict: Strict = False,
    expect: Expect = None,
    apply_fixes: ApplyFixes = False,
    **flags: Any,
) -> int:
    """Compare an exported or compiled model with eager. This runs the factory's code."""
    options = api_options(flags)
    words = [factory, *(["--compile", backend] if backend else [])]
    words += ["--strict"] * strict + ["--apply-fixes"] * apply_fixes
    words += [word for item in expect or () for word in ("--expect", item)]
    command = Options(**options).command_line("check-export", *words)

    def produce() -> Report:
        # What the user's code prints must not land in a report on standard output.
        with redirect_stdout(sys.stderr):
            capture = {"strict": strict, "expect": expect or (), "apply_fixes": apply_fixes}
            return replace(_checked(factory, backend, **capture, **options), command=command)

    return deliver(produce, flags, factory.rpartition(":")[0])


def _checked(factory: str, backend: str | None, **options: Any) -> Report:
    if find_spec("torch") is None:
        raise UsageError("check-export needs torch. Install it: pip install 'parity-cli[torch]'")
    from parity_cli.capture.export.factory import call_factory, import_function

    try:
        subject = call_factory(factory)
    except EvidenceError as error:
        return unread("export", error)
    from parity_cli.capture.export.check import check_export

    compiler = import_function(backend) if backend and ":" in backend else backend
    return check_export(**subject, compile=compiler, **options).report


def register(app: typer.Typer) -> None:
    epilog = example(
        "parity check-export models.gpt:example",
        "parity check-export models.gpt:example --compile inductor",
    )
    app.command("check-export", epilog=epilog)(_check_export)
