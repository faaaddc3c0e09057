"""Which evidence is asked why the runs part, and in which order the answers are shown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity_cli.diagnose.curves import curve_causes
from parity_cli.diagnose.evidence import UNTIMED_CHECKS, Difference, Evidence
from parity_cli.diagnose.fit import FAINT, FAINT_ON_A_CURVE
from parity_cli.diagnose.guard import optional
from parity_cli.diagnose.inputs import data_repeat
from parity_cli.diagnose.resume import state_lost
from parity_cli.diagnose.settings import changed_settings
from parity_cli.model.finding import Finding
from parity_cli.model.place import Stage
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LOSS
from parity_cli.policy.rules import FULL_TENSOR_CHECKS

MOST_CAUSES = 12
# Most specific first: each says more than those after it, which it may also bring about.
CODES = (
    "data_repeat",
    "step_shift",
    "state_lost",
    "frozen",
    "swapped",
    "transposed",
    "permuted",
    "cast",
    "zeroed",
    "replica_drift",
    "config",
    "localized",
    "scaled",
    "offset",
)


def find_causes(differences: Sequence[Difference], evidence: Evidence) -> list[Cause]:
    """`differences` is in order of time. What follows the first has that for its cause."""
    first = differences[0]
    if evidence.tensors:
        from parity_cli.diagnose.rationing import rationed

        evidence = replace(evidence, tensors=rationed(evidence.tensors))
    with np.errstate(all="ignore"):
        causes = _gathered(_from_values(differences, evidence))
        causes += _gathered(state_lost(first.finding, evidence, causes))
        timed = None if first.check in UNTIMED_CHECKS else first.finding
        causes += _gathered(changed_settings(timed, evidence))
    return sorted(causes, key=_specificity)[:MOST_CAUSES]


def _specificity(cause: Cause) -> int:
    if cause.code == "config" and not cause.data["decisive"]:
        return len(CODES)
    position = CODES.index(cause.code)
    return min(position, CODES.index("cast")) if cause.rule else position


def _gathered(causes: Iterable[Cause]) -> list[Cause]:
    """Those that were found before any fault."""
    found: list[Cause] = []
    with optional():
        found.extend(causes)
    return found


def _from_values(differences: Sequence[Difference], evidence: Evidence) -> Iterator[Cause]:
    for witness in _witnesses(differences, calibrated=evidence.calibrated):
        if causes := _gathered(_explain(witness, evidence)):
            yield from causes
            return
    first = differences[0]
    untimed = first.check in FULL_TENSOR_CHECKS and first.finding.stage in (None, Stage.CHECKPOINT)
    if evidence.tensors and not untimed:
        from parity_cli.diagnose.tensors import saved_state_causes

        yield from saved_state_causes(evidence)


def _witnesses(differences: Sequence[Difference], *, calibrated: bool) -> Iterator[Difference]:
    """The first difference, then those that are not merely its consequences."""
    first = differences[0]
    yield first
    asked = {first.check}
    faint = not calibrated and _is_faint(first.finding)
    for other in differences[1:]:
        found = other.finding
        if other.check == "curves":
            if _is_independent(found) or faint or _same_event(first, found):
                yield other
        elif other.check not in asked and found.stage not in (None, Stage.CHECKPOINT):
            asked.add(other.check)
            if faint or (first.check == "ops" and found.moment[:2] == first.finding.moment[:2]):
                yield other


def _is_faint(found: Finding) -> bool:
    """Where no tolerance is set, the first difference may be rounding, and the fault later."""
    if "allowed" in found.data:
        baseline, candidate = found.data["baseline"], found.data["candidate"]
        return bool(abs(candidate - baseline) < FAINT_ON_A_CURVE * abs(baseline))
    return bool(found.data.get("rel_l2", FAINT) < FAINT)


def _is_independent(curve: Finding) -> bool:
    """No difference in the model changes the batches or the schedule."""
    return curve.stage in (Stage.DATA, Stage.OPTIMIZER)


def _same_event(difference: Difference, curve: Finding) -> bool:
    first = difference.finding
    if first.code == "missing_steps":
        return True  # a log that is numbered differently lacks steps at one end
    if difference.check in FULL_TENSOR_CHECKS:
        return False  # a norm cannot show a factor that the gradients themselves do not
    gradients = (first.stage, curve.stage) == (Stage.BACKWARD, Stage.REDUCTION)
    return gradients and curve.step == first.step


def _explain(difference: Difference, evidence: Evidence) -> Iterator[Cause]:
    check, found = difference.check, difference.finding
    if found.stage is Stage.DATA:
        yield from data_repeat(found, evidence)
        yield from curve_causes(LOSS, None, evidence, only_shift=True)
    elif check == "curves" and found.name is not None:
        yield from curve_causes(found.name, found.step, evidence)
    elif check == "probes":
        from parity_cli.diagnose.probes import probe_causes

        yield from probe_causes(found, evidence)
    elif check == "ops":
        from parity_cli.diagnose.summaries import operator_causes

        yield from operator_causes(found, evidence)
    elif check in FULL_TENSOR_CHECKS:
        from parity_cli.diagnose.tensors import tensor_causes

        yield from tensor_causes(found, evidence)
