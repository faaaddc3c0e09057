"""One function for each two-sided command.

Each takes the fields of `Options` as keywords and returns a Report. A bad argument or policy
raises UsageError. Bad evidence never raises: it is BLOCKED in the report.
"""

from typing import Any, Protocol

from parity_cli.api.runner import compare_sides
from parity_cli.checks.registry import CHECKS
from parity_cli.checks.spec import CheckSpec
from parity_cli.model.report import Report
from parity_cli.readers.stores.locate import Argument
from parity_cli.terms.options import Options


class Command(Protocol):
    def __call__(self, baseline: Argument, candidate: Argument, **options: Any) -> Report: ...


def compare(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Run every check that has evidence, for one verdict."""
    return compare_sides(baseline, candidate, Options(**options), check=None)


def _command(spec: CheckSpec) -> Command:
    def command(baseline: Argument, candidate: Argument, **options: Any) -> Report:
        return compare_sides(baseline, candidate, Options(**options), check=spec.name)

    # Named as the package offers it, so that it can be pickled.
    command.__name__ = command.__qualname__ = f"compare_{spec.name}"
    command.__module__, command.__doc__ = "parity_cli", spec.summary
    return command


COMMANDS = {name: _command(spec) for name, spec in CHECKS.items()}
