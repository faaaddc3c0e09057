"""What to record next, where the evidence is too coarse to name the place."""

from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.model.place import Place, Stage

RECORDER = "parity_cli.capture.Recorder"
ABOUT_VALUES = ("out_of_tolerance", "non_finite", "hash_differs")


def step_list(first: int, last: int) -> str:
    return f"[{last}]" if first >= last else f"range({first}, {last + 1})"


def after_tensors(
    first: Place, evidence: Evidence, *, explained: bool, has_activations: bool = True
) -> str | None:
    """For a difference in the values of a probe or a whole tensor."""
    if first.stage in SAVED:
        return None if explained else _after_saved_tensors(first)
    if unseen := _unprobed_steps(first, evidence):
        return f"probe the steps between: {RECORDER}(..., steps={unseen})"
    if explained or first.stage not in (Stage.FORWARD, Stage.LOSS, Stage.BACKWARD):
        return None
    step = 1 if first.step is None else first.step
    if not has_activations:
        return f"record activations too: {RECORDER}(..., steps=[{step}]), with every stage"
    return f"trace this step in both runs to find the operator: {RECORDER}(..., ops=[{step}])"


def _after_saved_tensors(first: Place) -> str | None:
    if first.stage is None:
        return (
            "these tensors do not tell their stage: name them act/…, act_grad/… and grad/…, "
            "and save them in the order that they ran, as step1.npz"
        )
    until = "" if first.step is None else f"(..., steps={step_list(1, first.step)})"
    return (
        "saved state does not show when it parted: if it was trained, "
        f"record both runs with {RECORDER}{until}"
    )


def _unprobed_steps(first: Place, evidence: Evidence) -> str | None:
    """The steps before the first difference, back to the last that has tensors."""
    if first.step is None:
        return None
    seen = {item.pair.place.step for item in evidence.tensors}
    seen |= evidence.probes[1].steps if evidence.probes else set()
    starts = evidence.first_steps()
    before = [step + 1 for step in seen if step is not None and step < first.step]
    since = max(before, default=starts[1] if starts else first.step)
    return step_list(since, first.step) if since < first.step else None
