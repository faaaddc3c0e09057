"""Which stretch of a curve is examined, and by which test."""

import math
from collections.abc import Iterator

import numpy as np

from parity_cli.diagnose.curves.scaled_or_offset import affine, at_first_step, stuck
from parity_cli.diagnose.curves.step_shift import shifts
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.values import run_sizes
from parity_cli.diagnose.values.fit import (
    FAINT,
    FAINT_ON_A_CURVE,
)
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import AlignedCurve

# A fault changes the training that follows it, so its shape is clearest where it starts.
_WINDOWS = (200, 20, 6)
_JUMP = 30


def curve_causes(
    name: str, since: int | None, evidence: Evidence, *, only_shift: bool = False
) -> Iterator[Cause]:
    if evidence.curves is None or name not in evidence.curves.aligned:
        return
    whole = evidence.curves.aligned[name]
    curve = whole.where(np.isfinite(whole.baseline) & np.isfinite(whole.candidate))
    curve = curve.where(curve.steps >= (-math.inf if since is None else since))
    if not len(curve.steps) or (since is not None and curve.steps[0] != since):
        return
    causes = list(_from_start(curve, evidence, only_shift=only_shift))
    if not causes and (jump := _first_jump(curve)) is not None:
        causes += _from_start(curve.where(curve.steps >= jump), evidence, only_shift=only_shift)
    yield from causes


def _first_jump(curve: AlignedCurve) -> int | None:
    """The step at which a gap that was only rounding leaps."""
    gaps = np.nan_to_num(np.abs(curve.candidate / curve.baseline - 1))
    before = np.maximum.accumulate(gaps)[:-1]
    jumps = (gaps[1:] > np.maximum(_JUMP * before, FAINT_ON_A_CURVE)) & (before < FAINT)
    return int(curve.steps[1:][jumps][0]) if jumps.any() else None


def _from_start(curve: AlignedCurve, evidence: Evidence, *, only_shift: bool) -> Iterator[Cause]:
    assert evidence.curves is not None
    sizes = run_sizes.sizes_of(evidence)
    for length in _WINDOWS:
        window = curve.where(np.arange(len(curve.steps)) < length)
        found = [*shifts(window, evidence.curves)]
        found += [] if only_shift else affine(window, sizes)
        if found:
            yield min(found, key=lambda item: max(item[0], 1e-6))[1]
            return
    if not only_shift:
        yield from list(stuck(curve, evidence)) or at_first_step(curve, sizes)
