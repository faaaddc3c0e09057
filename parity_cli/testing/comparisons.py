"""Comparing tensors, traces and optimizer state in memory, by tolerances."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import msgspec

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.checks.tensors.gated import entry_of, require_names
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.report import Report
from parity_cli.model.source import Location
from parity_cli.model.verdict import Verdict
from parity_cli.reports.terminal import format_report
from parity_cli.terms.options import Options
from parity_cli.terms.rules import Rule
from parity_cli.terms.tensors import TensorLimit, rule_limit
from parity_cli.terms.tolerance import require_bound
from parity_cli.testing.judging import OPTIONS, Judge
from parity_cli.testing.sides import as_sets

# The keys of a policy's rule that make up a limit.
_BOUNDS = tuple(key for key in Rule.__struct_fields__ if key not in ("match", "check", *OPTIONS))


@dataclass(frozen=True)
class TensorTolerance:
    """Each element needs abs(c - b) <= atol + rtol * abs(b). Integers are always exact."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        require_bound("atol", self.atol)
        require_bound("rtol", self.rtol)


Tolerances = Mapping[str, TensorTolerance | Mapping[str, Any]]


class ParityError(AssertionError):
    """A comparison was not PASS. `report` holds all of it."""

    def __init__(self, report: Report, text: str | None = None) -> None:
        super().__init__(text or format_report(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, str(self))


def compare_values(
    baseline: object, candidate: object, tolerances: Tolerances | None = None, **options: Any
) -> Report:
    """Compare two tensors, nests of them, modules, taps, traces, goldens or tensor files.

    `tolerances` gives single names their limits. The keywords are a rule's bounds for all other
    names (`atol`, `rtol`, `pcc`, …), and `policy`, `ignore`, `rename`, `preset`, `allow_cast`
    and `equal_nan`. Equality is exact by default.
    """
    default = _limit({key: options.pop(key) for key in _BOUNDS if key in options}, "the arguments")
    limits = {
        name: _limit(tolerance, f"the tolerance for {name}")
        for name, tolerance in (tolerances or {}).items()
    }

    def limit_of(pair: Pair) -> TensorLimit | None:
        # No metric is defined on an empty tensor, which agrees with another all the same.
        return (entry_of(limits, pair) or default) if pair.baseline.elements else None

    judge = Judge.of(options, _BOUNDS)
    files: list[Location] = []
    sets = as_sets(baseline, candidate, files)
    outcome = judge.compare(sets, limit_of, files)
    require_names(limits, outcome, "There is a tolerance for")
    labels = (
        "" if side.format == "memory" else side.label for side in (sets.baseline, sets.candidate)
    )
    return judge.report(outcome, *labels)


def _limit(given: TensorTolerance | Mapping[str, Any], source: str) -> TensorLimit | None:
    bounds = vars(given) if isinstance(given, TensorTolerance) else given
    if not isinstance(bounds, Mapping) or not bounds.keys() <= set(_BOUNDS):
        raise UsageError(f"{source}: give a TensorTolerance, or a dict of {', '.join(_BOUNDS)}.")
    numbers = {key: getattr(value, "tolist", lambda v=value: v)() for key, value in bounds.items()}
    if all(value is None for value in numbers.values()):
        return None
    try:
        return rule_limit(msgspec.convert({"match": "*", **numbers}, Rule), source)
    except msgspec.ValidationError as error:
        raise UsageError(f"{source}: {error}.") from error


def compare_tensors(
    name: str,
    baseline: object,
    candidate: object,
    tolerance: TensorTolerance | None = None,
    **options: Any,
) -> Report:
    """Compare two tensors under a name."""
    bounds = vars(tolerance) if tolerance else {}
    return compare_values({name: baseline}, {name: candidate}, **bounds, **options)


def compare_step_trace(
    baseline: object, candidate: object, tolerances: Tolerances | None = None, **options: Any
) -> Report:
    """Compare two step traces. A trace point that neither holds is BLOCKED."""
    return compare_values(baseline, candidate, tolerances, **options)


def compare_optimizer_step(
    baseline: object, candidate: object, tolerances: Tolerances | None = None, **options: Any
) -> Report:
    """Compare optimizers, or their state dicts, under names such as `state.0.exp_avg`."""
    return compare_values(baseline, candidate, tolerances, **options)


def assert_parity(baseline: object, candidate: object, **options: Any) -> Report:
    """Raise ParityError, with the report as its text, unless the two sides PASS.

    Two paths go to `parity_cli.compare`, and anything else to `compare_values`.
    """
    __tracebackhide__ = True
    if isinstance(baseline, str | os.PathLike) and isinstance(candidate, str | os.PathLike):
        from parity_cli.api.commands import compare

        known = [field.name for field in fields(Options)]
        if (key := next((key for key in options if key not in known), None)) is not None:
            raise UsageError(f"Two paths take no option {key!r}. {suggest(key, known)}")
        policy = options.pop("policy", None) or {}  # never that of the working directory
        return assert_passed(compare(baseline, candidate, policy=policy, **options))
    return assert_passed(compare_values(baseline, candidate, **options))


def assert_passed(report: Report) -> Report:
    """Raise ParityError on FAIL and on BLOCKED."""
    __tracebackhide__ = True
    if report.verdict is not Verdict.PASS:
        raise ParityError(report)
    return report
