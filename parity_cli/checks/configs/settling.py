"""What the other checks have shown about the inputs that a config only names."""

from collections.abc import Iterable

from parity_cli.checks.configs.harmless import Settled
from parity_cli.checks.job import Outcome
from parity_cli.model.verdict import Verdict

_NO_MODEL = ("adapter", "optim", "sched", "scaler", "rng_state", "random_states")


def settled_by(outcomes: Iterable[Outcome]) -> Settled:
    outcomes = list(outcomes)
    passed = {o.result.name: o.result for o in outcomes if o.result.verdict is Verdict.PASS}
    plots = passed["curves"].curves if "curves" in passed else []
    return Settled(
        weights=any(map(_compared_a_model, outcomes)),
        data="batches" in passed or any(o.result.data.get("inputs_verified") for o in outcomes),
        training=any("loss" in plot.name and plot.points > 1 for plot in plots)
        and all(plot.baseline == plot.candidate for plot in plots),
        agreed=any("loss" in plot.name and plot.points > 1 for plot in plots) or "probes" in passed,
    )


def _compared_a_model(outcome: Outcome) -> bool:
    """Equal adapters or optimizer states say nothing of the model beneath."""
    if outcome.result.name != "checkpoints":
        return False
    from parity_cli.checks.tensors.evidence import TensorEvidence  # NumPy is slow to import

    if not isinstance(outcome.evidence, TensorEvidence):
        return False
    judged = (item.pair for item in outcome.evidence.pairs if item.row.verdict is not None)
    names = (pair.sets.baseline.label.rpartition("/")[2] for pair in judged)
    return any(not name.startswith(_NO_MODEL) for name in names)
