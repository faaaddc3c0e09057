"""A parameter that a step changed in the baseline only: frozen."""

from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.wording import frozen_since
from parity_cli.model import probes as stages
from parity_cli.model.finding import Finding
from parity_cli.model.probes import ProbeSet

WEIGHTS_BEFORE = ("main_before", stages.WEIGHT_BEFORE)
_WEIGHTS_AFTER = (stages.WEIGHT_AFTER, "model_after_copy_back")


def _moves(run: ProbeSet, step: int, name: str) -> bool | None:
    """Whether that step changed the parameter. None where the probes do not tell."""
    if update := run.summary(step, stages.UPDATE, name):
        return update.l2 != 0
    before, after = (
        next(filter(None, (run.summary(step, stage, name) for stage in group)), None)
        for group in (WEIGHTS_BEFORE, _WEIGHTS_AFTER)
    )
    before = before or run.summary(step - 1, stages.WEIGHT_AFTER, name)
    after = after or run.summary(step + 1, stages.WEIGHT_BEFORE, name)
    if before is None or after is None:
        return None
    figures = [(side.l2, side.sum, side.min, side.max, side.values) for side in (before, after)]
    return figures[0] != figures[1]


def frozen(first: Finding, runs: tuple[ProbeSet, ProbeSet]) -> Explanation | None:
    """A lost update first shows at its own step, or in the weights that the next one reads."""
    assert first.step is not None and first.name is not None
    if first.probe in stages.ACTIVATION_STAGES:
        return None
    names = [
        first.name,
        *([first.name.rpartition(".")[0]] * (first.probe == stages.OPTIMIZER_STATE)),
    ]
    # A warm-up starts from a rate of zero, so the baseline may not move before the next step.
    steps = [first.step - 1] if first.probe in WEIGHTS_BEFORE else [first.step, first.step + 1]
    for name in names:
        for step in steps:
            baseline, candidate = (_moves(run, step, name) for run in runs)
            if candidate is not False:
                break
            if baseline:
                return frozen_since(f"at step {step}")
    return None
