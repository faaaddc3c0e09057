"""What the place of a first divergence implies, and what to record where it is too coarse."""

from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.finding import Finding
from parity_cli.model.names import ACT_GRAD, GRAD
from parity_cli.model.place import Place, Stage
from parity_cli.model.probes import ACTIVATION, ACTIVATION_GRAD, GRAD_BEFORE_CLIP
from parity_cli.model.report import Divergence
from parity_cli.model.verdict import Verdict

_RECORDER = "parity_cli.capture.Recorder"
_ABOUT_VALUES = ("out_of_tolerance", "non_finite", "hash_differs")


def reading_of(first: Divergence, evidence: Evidence) -> str | None:
    """Where to look, if that is not the place that differs."""
    if first.stage is Stage.DATA and first.step is not None:
        from parity_cli.diagnose.inputs import baseline_step_of_batch

        step = baseline_step_of_batch(evidence, first.step)
        return None if step is None else f"the candidate got the baseline's batch of step {step}"
    if first.suspect:
        return (
            f"it is the gradient of this module's output, so check the backward pass of "
            f"{first.suspect}, which ran just before, and of any code between the two"
        )
    if first.probe == GRAD_BEFORE_CLIP and _only_weight_gradients_differ(first, evidence):
        return "activation gradients agree, so check how weight gradients are made and reduced"
    return None


def suspect_of(first: Place, last: Place | None) -> str | None:
    """A wrong backward pass gets a sound gradient, and hands a wrong one to the module before."""
    if last is None or last.name is None or last.moment[:2] != first.moment[:2]:
        return None
    if not _is_output_gradient(first):
        return None
    if _is_output_gradient(last):
        return last.name.removeprefix(ACT_GRAD)
    return last.name.removeprefix(GRAD).rpartition(".")[0] or None


def _is_output_gradient(place: Place) -> bool:
    return place.probe == ACTIVATION_GRAD or (place.name or "").startswith(ACT_GRAD)


def _only_weight_gradients_differ(first: Place, evidence: Evidence) -> bool:
    result = evidence.results["probes"]
    judged = first.step is not None and _probed(evidence, first.step, ACTIVATION_GRAD)
    at_step = [f for f in result.findings if f.step == first.step and f.verdict is Verdict.FAIL]
    all_listed = len(at_step) < len(result.findings) or len(at_step) == result.findings_total
    return judged and all_listed and all(found.probe != ACTIVATION_GRAD for found in at_step)


def record_next(
    first: Divergence, found: Finding, evidence: Evidence, *, explained: bool
) -> str | None:
    """None where the evidence already names the place, or a cause leaves nothing to narrow."""
    if first.stage is Stage.DATA:
        if explained or first.check != "curves":
            return None
        return (
            f"save the batches of step {first.step} in both runs, and run `parity compare-batches`"
        )
    if found.code not in _ABOUT_VALUES or first.check == "ops":
        return None
    if first.check == "curves":
        return None if first.stage is Stage.OPTIMIZER else _after_curve(first, evidence)
    if first.stage in (None, Stage.CHECKPOINT):
        return None if explained else _after_saved_tensors(first)
    if first.step is not None and (unseen := _unprobed_steps(first, evidence)):
        return f"probe the steps between: {_RECORDER}(..., steps={unseen})"
    return None if explained or first.stage is Stage.START else _within_step(first, evidence)


def _steps(first: int, last: int) -> str:
    return f"[{last}]" if first >= last else f"range({first}, {last + 1})"


def _after_curve(first: Divergence, evidence: Evidence) -> str:
    if first.step is None:
        return f"record both runs with {_RECORDER}, to find the first step and module that differ"
    traced = f"{_RECORDER}(..., ops=[{first.step}])"
    if first.stage is Stage.LOSS and _probed(evidence, first.step, ACTIVATION):
        return f"the activations that were compared agree, so trace the loss: {traced}"
    if evidence.probes and all(first.step in run.steps for run in evidence.probes):
        return f"the probes of this step show nothing earlier, so record every stage: {traced}"
    # A loss also shows what the update before it did, and that update left no other trace.
    last = first.last_agreed
    since = first.step if last is None or last.step is None else last.step
    return (
        f"record both runs with {_RECORDER}(..., steps={_steps(since, first.step)}), "
        "to find the first stage and module that differ"
    )


def _after_saved_tensors(first: Divergence) -> str | None:
    if first.stage is None:
        return (
            "these tensors do not tell their stage: name them act/…, act_grad/… and grad/…, "
            "and save them in the order that they ran, as step1.npz"
        )
    until = "" if first.step is None else f"(..., steps={_steps(1, first.step)})"
    return (
        "saved state does not show when it parted: if it was trained, "
        f"record both runs with {_RECORDER}{until}"
    )


def _unprobed_steps(first: Divergence, evidence: Evidence) -> str | None:
    """The steps before the first difference, back to the last that has tensors."""
    assert first.step is not None
    seen = {item.pair.place.step for item in evidence.tensors}
    seen |= evidence.probes[1].steps if evidence.probes else set()
    starts = evidence.first_steps()
    before = [step + 1 for step in seen if step is not None and step < first.step]
    since = max(before, default=starts[1] if starts else first.step)
    return _steps(since, first.step) if since < first.step else None


def _within_step(first: Divergence, evidence: Evidence) -> str | None:
    if first.stage not in (Stage.FORWARD, Stage.LOSS, Stage.BACKWARD):
        return None
    step = 1 if first.step is None else first.step
    if first.check == "probes" and not _probed(evidence, step, ACTIVATION):
        return f"record activations too: {_RECORDER}(..., steps=[{step}]), with every stage"
    return f"trace this step in both runs to find the operator: {_RECORDER}(..., ops=[{step}])"


def _probed(evidence: Evidence, step: int, stage: str) -> bool:
    keys = evidence.probes[0].probes if evidence.probes else ()
    return any(evidence.probes_line_up(key) for key in keys if key[:2] == (step, stage))
