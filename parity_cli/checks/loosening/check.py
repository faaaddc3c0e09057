"""The verdict of `parity gates check`."""

from collections.abc import Iterable, Mapping

from parity_cli.checks.loosening.keys import flattened, loosened_keys
from parity_cli.checks.loosening.limits import Loosening, loosened_limits
from parity_cli.model.finding import fail
from parity_cli.model.report import CheckResult, conclude
from parity_cli.terms.gates import Gate, entry_for
from parity_cli.terms.policy import Policy


def compare_gates(old: Mapping[str, Gate], new: Mapping[str, Gate]) -> CheckResult:
    names = sorted({*old, *new})
    loosened = []
    for name in names:
        before, after = entry_for(old, name), entry_for(new, name)
        if before is not None and after is None:
            loosened.append(Loosening(name, f"the gate {before} was removed"))
        elif before is not None and after is not None and after.is_looser_than(before):
            loosened.append(Loosening(name, f"was {before}, and is now {after}"))
    return _concluded(loosened, len(names), "gates")


def compare_policies(old: Policy, new: Policy) -> CheckResult:
    loosened = dict.fromkeys([*loosened_limits(old, new), *loosened_keys(old, new)])
    return _concluded(loosened, len(flattened(old) | flattened(new)), "policy keys")


def _concluded(loosened: Iterable[Loosening], compared: int, unit: str) -> CheckResult:
    advice = {"next": "restore it, or have the looser value reviewed"}
    findings = [
        fail("loosened", f"{name}: {change}", name=name, details=advice)
        for name, change in loosened
    ]
    return conclude("gates", findings, compared=compared, unit=unit)
