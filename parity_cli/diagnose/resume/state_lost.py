"""State that a resume did not bring back: state_lost."""

import re
from collections.abc import Iterator, Sequence

from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.diagnose.examiner import Difference
from parity_cli.model.finding import Finding
from parity_cli.model.place import Stage
from parity_cli.model.probes import GRAD_AFTER_CLIP, OPTIMIZER_STATE, ProbeSet, Summary
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LOSS, LR
from parity_cli.model.verdict import Verdict

_TRAINING_STATE = re.compile(r"optim|exp_avg|momentum|sched|rng|random_state|scaler")
_MOST_PARAMETERS = 200


def state_lost(
    differences: Sequence[Difference], evidence: Evidence, *, explained: bool
) -> Iterator[Cause]:
    """`explained`: the values themselves showed a cause."""
    first = differences[0].finding
    reason = _at_seam(evidence) or _restarted_optimizer(first, evidence) or _reset_counter(evidence)
    if reason is None and evidence.job.terms.resume:
        saved = first.stage in SAVED
        reason = (
            _only_training_state(differences)
            if saved
            else _after_resume(first, evidence, explained=explained)
        )
    if reason is not None:
        yield Cause(code="state_lost", name=first.name, step=first.step, message=reason)


def _at_seam(evidence: Evidence) -> str | None:
    """Where the continuation shares no step with the interrupted run."""
    jumps = {found.name: found for found in evidence.findings if found.code == "seam_jump"}
    if LOSS in jumps and jumps[LOSS].data["back_at_start"]:
        return "after the resume the loss is where the run began: were the weights not restored?"
    if any(found.code == "schedule_restarted" for found in evidence.findings):
        return "the schedule starts again at the resume: was the scheduler not restored?"
    if not jumps:
        return None
    name = LOSS if LOSS in jumps else next(iter(jumps))
    if jumps[name].data["from_first_value"]:
        lost = "the weights or the position in the data"
        return f"{name} jumps at the resume: were {lost} not restored, or is it scaled differently?"
    return f"{name} jumps after the first update: was the optimizer's state not restored?"


def _restarted_optimizer(first: Finding, evidence: Evidence) -> str | None:
    """This needs no --resume: a run may save and load in the middle of its evidence."""
    if evidence.probes is None or first.step is None or first.stage is not Stage.OPTIMIZER:
        return None
    baseline, candidate = evidence.probes
    if first.step == min(baseline.steps, default=first.step) and not evidence.job.terms.resume:
        return None
    keys = [key for key in baseline.probes if key[:2] == (first.step, OPTIMIZER_STATE)]
    for _, _, name in keys[:_MOST_PARAMETERS]:
        ours, theirs = (_states(run, first.step, name) for run in evidence.probes)
        counts = [states["step"].l2 for states in (ours, theirs) if "step" in states]
        if len(counts) == 2 and counts[0] and counts[1] and counts[1] < counts[0] - 1:
            return _counter_text(f"{name}.step", counts[0], counts[1])
        for state in sorted(ours.keys() & theirs.keys() - {"step"}):
            if _is_fresh(baseline, candidate, first.step, name, state):
                return (
                    f"after step {first.step}, {name}.{state} holds that step's gradient alone: "
                    "was the optimizer's state not restored?"
                )
    return None


def _states(run: ProbeSet, step: int, name: str) -> dict[str, Summary]:
    rows = run.probes.get((step, OPTIMIZER_STATE, name))
    return rows[0].content if rows and isinstance(rows[0].content, dict) else {}


def _is_fresh(baseline: ProbeSet, candidate: ProbeSet, step: int, name: str, state: str) -> bool:
    """A momentum that starts from nothing is to its gradient as it was at step 1."""
    start = _over_gradient(baseline, 1, name, state)
    ours, theirs = (_over_gradient(run, step, name, state) for run in (baseline, candidate))
    if not (start and ours and theirs):
        return False
    return abs(theirs / start - 1) < 1e-4 and abs(ours / start - 1) > 1e-2


def _over_gradient(run: ProbeSet, step: int, name: str, state: str) -> float | None:
    kept = _states(run, step, name).get(state)
    gradient = run.summary(step, GRAD_AFTER_CLIP, name)
    return kept.l2 / gradient.l2 if kept and kept.l2 and gradient and gradient.l2 else None


def _counter_text(name: str, baseline: float, candidate: float) -> str:
    return (
        f"{name} counts {candidate:g} in the candidate and {baseline:g} in the baseline: "
        "was the optimizer's state not restored?"
    )


def _reset_counter(evidence: Evidence) -> str | None:
    """Saved optimizers that took other numbers of steps, although the runs took the same."""
    if not evidence.job.terms.resume and evidence.curves is None:
        return None
    if any(f.code == "missing_steps" for f in evidence.findings):
        return None
    for item in evidence.tensors:
        row = item.row
        if row.verdict is Verdict.FAIL and item.pair.name.endswith(".step") and row.elements == 1:
            ours, theirs = row.worst_baseline, row.worst_candidate
            if isinstance(ours, int | float) and isinstance(theirs, int | float):
                return _counter_text(row.name or "", ours, theirs) if theirs < ours else None
    return None


def _after_resume(first: Finding, evidence: Evidence, *, explained: bool) -> str | None:
    starts = evidence.first_steps()
    if starts is None or first.step is None or starts[1] <= starts[0]:
        return None
    resumed = starts[1]
    since = f"the runs agree up to the resume at step {resumed}"
    if first.step == resumed and first.name == LR:
        return f"{since}, then the learning rate differs: was the scheduler not restored?"
    if first.step == resumed and (first.probe == OPTIMIZER_STATE or _moves_state(first, evidence)):
        return f"{since}, then the optimizer's state differs: was it not restored?"
    if explained:
        return None
    if first.step == resumed and first.stage in (Stage.FORWARD, Stage.LOSS):
        if _random_state_differs(resumed, evidence):
            return f"{since}, then the random number generator differs: was it not restored?"
    elif first.name == LOSS and _is_second_point(first.step, resumed, evidence):
        return (
            f"the loss agrees at step {resumed}, the first after the resume, and parts with the "
            "first update: was the optimizer's state not restored?"
        )
    return None


def _moves_state(first: Finding, evidence: Evidence) -> bool:
    """Whether the update of a step whose gradients agree left other optimizer state."""
    if evidence.probes is None or first.step is None or first.stage is not Stage.OPTIMIZER:
        return False
    ours, theirs = (_states(run, first.step, first.name or "") for run in evidence.probes)
    norms = [(ours[state].l2 or 0, theirs[state].l2 or 0) for state in ours.keys() & theirs.keys()]
    return any(abs(mine - other) > 0.05 * mine for mine, other in norms)


def _is_second_point(step: int, resumed: int, evidence: Evidence) -> bool:
    if evidence.curves is None or evidence.probes is not None:  # probes would have shown it
        return False
    loss = evidence.curves.aligned.get(LOSS)
    return bool(loss and loss.steps[:2].tolist() == [resumed, step])


def _random_state_differs(step: int, evidence: Evidence) -> bool:
    """It matters only to a run that draws numbers, and so changes it from step to step."""
    now, before = evidence.identities(step), evidence.identities(step - 1)
    return len({row.rng_sha256 for row in (*now, before[0]) if row and row.rng_sha256}) == 3


def _only_training_state(differences: Sequence[Difference]) -> str | None:
    differing = [d.finding for d in differences if d.examiner.is_timed]
    earliest = min(found.moment[:2] for found in differing) if differing else None
    names = [f for f in differing if f.moment[:2] == earliest and f.name]
    files = [(found.file or "").rpartition("/")[2] for found in names]
    places = [f"{file}/{found.name}" for file, found in zip(files, names, strict=True)]
    if not places or not all(map(_TRAINING_STATE.search, places)):
        return None
    return f"only training state differs, such as {names[0].name}: was it not restored?"
