"""One function for each two-sided command.

Each takes the fields of `Options` as keywords and returns a Report. A bad argument or policy
raises UsageError. Bad evidence never raises: it is BLOCKED in the report.
"""

from typing import Any

from parity_cli.api.runner import compare_sides
from parity_cli.model.report import Report
from parity_cli.readers.stores.locate import Argument
from parity_cli.terms.options import Options


def compare(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Run every check that has evidence, for one verdict."""
    return compare_sides(baseline, candidate, Options(**options), check=None)


def compare_configs(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare resolved configs."""
    return compare_sides(baseline, candidate, Options(**options), check="configs")


def compare_curves(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare loss, gradient norms, learning rate, input identity and other scalars."""
    return compare_sides(baseline, candidate, Options(**options), check="curves")


def compare_probes(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare parameter, gradient, optimizer-state and activation probes."""
    return compare_sides(baseline, candidate, Options(**options), check="probes")


def compare_checkpoints(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare the values of two checkpoints, or the layout records of two cases."""
    return compare_sides(baseline, candidate, Options(**options), check="checkpoints")


def compare_tensors(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare goldens, taps and step traces, with metrics and gates."""
    return compare_sides(baseline, candidate, Options(**options), check="tensors")


def compare_batches(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare recorded input streams."""
    return compare_sides(baseline, candidate, Options(**options), check="batches")


def compare_ops(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Compare op traces, and find the first operator that differs."""
    return compare_sides(baseline, candidate, Options(**options), check="ops")


def compare_performance(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Show step time, throughput and memory. A gate only where the policy sets a budget."""
    return compare_sides(baseline, candidate, Options(**options), check="performance")
