"""`--envelope`: the runs have different seeds, so only their loss can be compared."""

from parity_cli.checks.controls import control_locations
from parity_cli.checks.curves.load import loss_curve
from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.checks import CHECK_NAMES
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import blocked
from parity_cli.model.report import NotChecked, conclude, could_not_read
from parity_cli.model.run_curves import LOSS
from parity_cli.model.wording import some
from parity_cli.noise.envelope import compare_envelope

_WHY_NOT = "--envelope judges the loss alone"


def run_envelope(job: Job, check: str | None) -> tuple[dict[str, Outcome], list[NotChecked]]:
    """The baseline and its controls are the seeds."""
    options = job.options
    if check not in (None, "curves") or "curves" in options.skip or set(options.only) - {"curves"}:
        raise UsageError(f"{_WHY_NOT}. Use it with compare or compare-curves, for the curves.")
    if options.gates is not None or len(options.metric) > 1:
        raise UsageError(f"{_WHY_NOT}, or one --metric. Leave out --gates and further metrics.")
    if options.noise is not None or job.terms.quick is not None or options.require_inputs:
        raise UsageError(
            "--envelope takes its limit from other seeds, given with --control. "
            "Leave out --noise, --rtol, --atol and --require-inputs."
        )
    sides = [job.baseline, *map(Side, control_locations(job))]
    try:
        seeds = {str(side.location): loss_curve(side, options) for side in sides}
        candidate = {str(job.candidate.location): loss_curve(job.candidate, options, "candidate")}
        result = compare_envelope("curves", seeds, candidate)
    except EvidenceError as error:
        result = could_not_read("curves", error)
    outcomes = {"curves": Outcome(result)}
    others = [] if check else [name for name in CHECK_NAMES if name != "curves"]
    unjudged = set(job.terms.policy.curves.metrics) - {*(options.metric or [LOSS])}
    asked = [name for name in others if _is_asked_for(job, name)] + ["metrics"] * bool(unjudged)
    for name in asked:
        what = some(sorted(unjudged)) if name == "metrics" else f"the {name} check"
        message = f"{job.terms.source} requires {what}, but {_WHY_NOT}"
        finding = blocked("missing", message, "compare runs of one seed, or use another policy")
        outcomes[name] = Outcome(conclude(name, [finding], compared=0))
    return outcomes, [NotChecked(name, _WHY_NOT) for name in others if name not in outcomes]


def _is_asked_for(job: Job, name: str) -> bool:
    policy = job.terms.policy
    by_key = {"configs": policy.configs.invariants, "performance": policy.performance.has_budget}
    return name in policy.required or (bool(by_key.get(name)) and name not in job.options.skip)
