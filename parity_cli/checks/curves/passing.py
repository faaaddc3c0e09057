"""The tolerance that would have passed. A flag bounds every curve, so it must fit them all."""

import msgspec
import numpy as np

from parity_cli.checks.curves.judging import Judged
from parity_cli.checks.curves.limits import gap_sizes, largest_gaps
from parity_cli.checks.wording import TOO_WIDE, passing_bounds
from parity_cli.model.finding import Finding
from parity_cli.model.run_curves import LR


def with_passing_bounds(
    findings: list[Finding], judged: list[Judged], *, strict: bool
) -> list[Finding]:
    """Fill in `passes` for each curve that broke a limit which was not measured."""
    if not any(found.code == "out_of_tolerance" for found in findings):
        return findings
    rates = [one for one in judged if strict and one.pair.role == LR]
    others = [one for one in judged if not (strict and one.pair.role == LR)]
    advice: dict[str | None, str] = {}
    for group, spelling, whole in (
        (others, "--{} {}", "{}, for all curves"),
        (rates, "{} = {}", 'a rule with match = "lr*" and {}'),
    ):
        names = [one.pair.name for one in group if one.limit and not one.limit.measured]
        if names:
            bounds = _bounds(group, spelling)
            advice |= dict.fromkeys(names, whole.format(bounds) if bounds else TOO_WIDE)
    return [
        _advised(found, advice[found.name])
        if found.code == "out_of_tolerance" and found.name in advice
        else found
        for found in findings
    ]


def _bounds(judged: list[Judged], spelling: str) -> str:
    absolute, relative = np.max([largest_gaps(one.curve) for one in judged], axis=0).tolist()
    size = max(gap_sizes(one.curve).max() for one in judged)
    return passing_bounds(rtol=relative, atol=absolute, size=size, spelling=spelling)


def _advised(found: Finding, passes: str) -> Finding:
    details = {label: text for label, text in found.details.items() if label != "next"}
    details |= {"passes": passes, "next": found.details["next"]}
    return msgspec.structs.replace(found, details=details)
