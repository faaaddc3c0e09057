"""Which evidence is asked why the runs part, and in which order the answers are shown."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parity_cli.diagnose.batches.data_repeat import data_repeat
from parity_cli.diagnose.configs.changed_settings import changed_settings
from parity_cli.diagnose.curves.examiner import curve_causes
from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.guard import optional
from parity_cli.diagnose.resume.state_lost import state_lost
from parity_cli.model.place import Stage
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LOSS

MOST_CAUSES = 12
# Most specific first: each says more than those after it, which it may also bring about.
# A code that is not listed comes before them all.
CODES = (
    "data_repeat",
    "random_masks",
    "step_shift",
    "state_lost",
    "frozen",
    "flat_loss",
    "token_scaled",
    "swapped",
    "transposed",
    "permuted",
    "cast",
    "zeroed",
    "replica_drift",
    "config",
    "mean_of_means",
    "localized",
    "scaled",
    "offset",
)


def find_causes(
    differences: Sequence[Difference], evidence: Evidence, examiners: Iterable[Examiner]
) -> list[Cause]:
    """`differences` is in order of time. What follows the first has that for its cause."""
    first = differences[0]
    hints: list[Cause] = []
    with np.errstate(all="ignore"):
        causes = _gathered(_from_values(differences, evidence, examiners))
        causes += _gathered(state_lost(differences, evidence, explained=bool(causes)))
    with optional():
        timed = first.finding if first.examiner.is_timed else None
        decisive, hints = changed_settings(timed, evidence)
        causes += decisive
    return [*sorted(causes, key=_specificity), *hints][:MOST_CAUSES]


def _specificity(cause: Cause) -> int:
    position = CODES.index(cause.code) if cause.code in CODES else -1
    return min(position, CODES.index("cast")) if cause.rule else position


def _gathered(causes: Iterator[Cause]) -> list[Cause]:
    """Those that were found before any fault."""
    found: list[Cause] = []
    with optional():
        found.extend(causes)
    return found


def _from_values(
    differences: Sequence[Difference], evidence: Evidence, examiners: Iterable[Examiner]
) -> Iterator[Cause]:
    for witness in _witnesses(differences, calibrated=evidence.job.noise is not None):
        if causes := _gathered(_explain(witness, evidence)):
            yield from causes
            return
    for examiner in dict.fromkeys(examiners):
        yield from examiner.lasting_causes(differences[0])


def _witnesses(differences: Sequence[Difference], *, calibrated: bool) -> Iterator[Difference]:
    """The first difference, then those that are not merely its consequences."""
    first = differences[0]
    yield first
    asked = {first.check.result.name}
    # Under measured noise, a difference that was reported is not rounding.
    faint = not calibrated and first.examiner.is_faint(first.finding)
    for other in differences[1:]:
        name, found = other.check.result.name, other.finding
        if leads := name not in asked and found.stage not in SAVED:
            asked.add(name)
        if other.examiner.is_witness(found, first, faint=faint, leads=leads):
            yield other


def _explain(difference: Difference, evidence: Evidence) -> Iterator[Cause]:
    found = difference.finding
    if examined := difference.check.evidence:
        yield from examined.causes_of(found)
    if found.stage is Stage.DATA:
        yield from data_repeat(found, evidence)
        yield from curve_causes(LOSS, None, evidence, only_shift=True)
    else:
        yield from difference.examiner.causes(found)
