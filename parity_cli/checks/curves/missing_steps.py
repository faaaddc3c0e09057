"""Findings and notes on steps that only one run has."""

from collections.abc import Iterator

import numpy as np

from parity_cli.checks.curves.request import Pair
from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.run_curves import Steps
from parity_cli.model.steps import StepRange
from parity_cli.model.wording import count
from parity_cli.terms.logging_intervals import Shortfall, unvouched
from parity_cli.terms.steps import among, spell


def reached_steps(curve: Curve) -> Steps:
    """A null has a finding of its own, and shows that the run reached its step."""
    return np.union1d(curve.steps, curve.null_steps) if curve.null_steps else curve.steps


def too_few_shared(pair: Pair, span: StepRange) -> Iterator[Finding]:
    curves = [span.clip(curve) for curve in pair.sides.values()]
    means = any(curve.interval_mean for curve in curves)
    if len(stretch := unvouched(*(curve.steps for curve in curves), means=means)):
        yield blocked(
            "few_shared_steps",
            f"{pair.name}: too few steps are shared to vouch for the run: none of {spell(stretch)}",
            "log both runs at the same steps, or align them with --step-offset",
            step=int(stretch[0]),
            name=pair.name,
        )


def shortfall_finding(shortfall: Shortfall, *, resume: bool, strict: bool) -> Finding:
    """A run of another length is a difference. A step that may have been lost is not."""
    message = str(shortfall)
    step = int(shortfall.steps[0])
    data = {"side": shortfall.side, "missing": len(shortfall.steps)}
    if resume and shortfall.side == "candidate":
        next_step = "let the run cover every step after its checkpoint, or narrow --steps"
    else:
        next_step = {
            "start": "for a resumed candidate add --resume; else align the runs with "
            "--step-offset, or narrow the range with --steps",
            "middle": "restore the missing rows, or narrow the range with --steps",
            "end": f"to compare the common part, add --steps :{step - 1}",
        }[shortfall.where]
        # The run that a resume continues was cut short, and that is no difference.
        if strict or (shortfall.where == "end" and not resume):
            details = {"next": next_step}
            return fail("missing_steps", message, step=step, details=details, data=data)
    return blocked("missing_steps", message, next_step, step=step, data=data)


def no_shared_step(pair: Pair, span: StepRange, offset: int) -> Finding:
    baseline, candidate = pair.baseline.steps, pair.candidate.steps
    within = f" within --steps {span}" if among(baseline, candidate).any() else ""
    message = (
        f"{pair.name} has no shared step{within}: the baseline has {spell(baseline)}, "
        f"the candidate {spell(candidate)}"
    )
    if within or not (len(baseline) and len(candidate)):
        return blocked("no_shared_step", message, "choose steps that both logged", name=pair.name)
    fitting = offset + _fitting_offset(baseline, candidate)
    next_step = f"if the runs only count steps differently, add --step-offset {fitting}"
    return blocked(
        "no_shared_step", message, next_step, name=pair.name, data={"step_offset": fitting}
    )


def _fitting_offset(baseline: Steps, candidate: Steps) -> int:
    """Of the likely shifts, the one under which most steps are shared."""
    shifts = (int(baseline[0] - candidate[0]), 1, -1, int(baseline[-1] - candidate[-1]))
    return max(shifts, key=lambda shift: int(among(candidate + shift, baseline).sum()))


def interval_notes(pair: Pair, span: StepRange) -> Iterator[str]:
    baseline, candidate = (span.clip(curve).steps for curve in pair.sides.values())
    shared = int(among(baseline, candidate).sum())
    if shared < max(len(baseline), len(candidate)):
        yield (
            f"{pair.name} was logged at different intervals: {count(shared, 'shared step')}, "
            f"of {len(baseline):,} in the baseline and {len(candidate):,} in the candidate"
        )


def shift_notes(pair: Pair, offset: int) -> Iterator[str]:
    baseline, candidate = pair.baseline.steps, pair.candidate.steps
    shift = int(baseline[0] - candidate[0])
    if np.array_equal(baseline, candidate + shift):
        yield f"the steps would line up with --step-offset {offset + shift}"
