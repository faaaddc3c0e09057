"""Which controls are fit to set limits. One that is too far away would let faults pass."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile
from statistics import median

import numpy as np

from parity_cli.model.numbers import relative_to
from parity_cli.model.place import Moment, Place, Stage
from parity_cli.model.run_curves import LOSS, LR
from parity_cli.model.wording import count, some
from parity_cli.noise.measuring import Control, CurveGaps, short
from parity_cli.noise.peers import ONLY_NOISE
from parity_cli.noise.record import SAME_GAPS, TensorNoise

_EARLY_STEPS = 10
_BEYOND_ROUNDING = 1e-3  # relative gap of the loss in those steps; bfloat16 gives a tenth of it
_UNRELATED_LOSS = 0.05
_OTHER_DATA = 0.25  # of the change of the loss in one step
_SCALED, _MANY_ELEMENTS = 0.1, 64  # a slope this far from 1, over so many elements
_OUTLIER = 100  # times the distance of every other control
_FLOAT32_STEP, _BFLOAT16_STEP = 2.0**-23, 2.0**-7
_ROUNDED_OUTPUTS = 0.1  # relative; 30 pretrained layers in bfloat16 give a few percent
_ALL_ALIKE = (
    "its gaps equal those of every other control, so it adds nothing to tell noise from a bias: "
    "make them with the baseline's code, and give each control its own number"
)


def rejections(controls: Sequence[Control], candidate: Control | None) -> dict[str, str]:
    """By path, why a control is left out."""
    reasons = {c.path: why for c in controls for why in islice(_objections(c, candidate), 1)}
    reasons |= _outliers({c.path: _first_distance(c) for c in controls if c.path not in reasons})
    used = [control for control in controls if control.path not in reasons]
    if len(distinct(used)) == 1 < len(used) and _differs_widely(used[0]):
        reasons |= {control.path: _ALL_ALIKE for control in used}
    return reasons


def distinct(controls: Sequence[Control]) -> list[Control]:
    return [c for n, c in enumerate(controls) if not any(map(c.repeats, controls[:n]))]


def warnings_on(control: Control, used: Sequence[Control]) -> list[str]:
    return [*_warnings(control), *_repeats(control, used)]


def _objections(control: Control, candidate: Control | None) -> Iterator[str]:
    if control.lacks:
        yield f"it is not a whole run ({control.lacks[0].message})"
    if control.inputs_part_at is not None:
        yield f"it saw other inputs, from step {control.inputs_part_at}"
    for found in control.findings:
        if found.code == "non_finite":
            yield f"it is not finite ({found.message})"
        if found.code == "out_of_tolerance" and (found.name or "").startswith(LR):
            yield f"its learning rate differs, from step {found.step}"
    if not control.curves and not control.tensors:
        defect = f" ({control.findings[0].message})" if control.findings else ""
        yield f"it shares no curve or tensor with the baseline{defect}"
    if not _first_distance(control):
        yield "it has no spread: it equals the baseline, so it says nothing about rounding"
    for sign in _signs_of_another_run(control):
        yield f"it has so much spread that unrelated data would pass ({sign})"
    if scaled := _scaled_tensors(control):
        yield f"{count(len(scaled), 'tensor')} of its first step, such as {scaled[0]}, are scaled"
    if candidate and control.repeats(candidate):
        yield "it is a copy of the candidate, which could then only pass"


def _differs_widely(control: Control) -> bool:
    """Controls whose logs are coarse may well agree in a few changed digits."""
    moved = (sum(map(bool, curve.gaps)) / len(curve.gaps) for curve in control.curves.values())
    return any(noise.error for noise in control.tensors) or max(moved, default=0) > 0.1


def _warnings(control: Control) -> Iterator[str]:
    if control.uncounted:
        yield (
            f"differs in {some(list(dict.fromkeys(control.uncounted)), 3)} by far more than the "
            "runs scatter, which is a bias or a blip and was not counted as noise"
        )
    if control.findings:
        yield f"has a defect: {control.findings[0].message}"
    if _starts_beyond_rounding(control):
        yield (
            f"has more spread than rounding explains: its first losses differ by "
            f"{_first_loss_gap(control):.2%}, as with another seed or other data"
        )


def _repeats(control: Control, used: Sequence[Control]) -> Iterator[str]:
    """Rounding moves each control its own way."""
    for earlier in takewhile(lambda other: other is not control, used):
        if control.repeats(earlier):
            yield f"repeats {earlier.path}, so it adds nothing: give each control its own number"
            return
        if _same_gaps(earlier, control):
            yield (
                f"{SAME_GAPS} {earlier.path}, which rounding does not explain: "
                "were they made with other code or settings than the baseline?"
            )
            return


def _same_gaps(first: Control, second: Control) -> bool:
    points = zip(_first_losses(first), _first_losses(second), strict=False)
    gaps = [(ours[2], theirs[2]) for ours, theirs in points if ours[2]]
    alike = {short(ours) for ours, theirs in gaps if math.isclose(ours, theirs, rel_tol=0.02)}
    return len(alike) >= max(5, 0.7 * len(gaps))


def _scaled_tensors(control: Control) -> list[str]:
    """Noise turns a tensor. If it stretched many instead, the control has a fault of its own."""
    first = [noise for noise in _at_first_step(control) if noise.elements >= _MANY_ELEMENTS]
    scaled = [
        noise.name for noise in first if (noise.bias or 0) > max(_SCALED, 0.95 * noise.relative)
    ]
    return scaled if len(scaled) > max(1, len(first) // 10) else []


def _signs_of_another_run(control: Control) -> Iterator[str]:
    """Rounding errors may grow to any size, so it takes early evidence to tell."""
    for tensors in _first_tensors(control):
        if (error := _typical_error(tensors)) >= ONLY_NOISE:
            yield f"its first tensors differ by {error:.0%}"
    gap = _first_loss_gap(control)
    if control.tensors:  # they are the better witness: a loss near zero is far off by any ratio
        unrelated = (
            _starts_beyond_rounding(control) and _typical_error(control.tensors) >= ONLY_NOISE
        )
    else:
        unrelated = gap > _UNRELATED_LOSS
    if unrelated or _scatters_like_other_data(control):
        yield f"its first losses differ by {gap:.2%}"


def _scatters_like_other_data(control: Control) -> bool:
    """Other batches move the loss about as far as it moves from one step to the next."""
    losses = _first_losses(control)
    vouched = any(noise.stage is Stage.FORWARD for noise in _at_first_step(control))
    if vouched or len(losses) < 3 or not _starts_beyond_rounding(control):
        return False
    usual_step = median(abs(after[1] - before[1]) for before, after in pairwise(losses))
    return median(gap for _, _, gap in losses) > _OTHER_DATA * usual_step


def _at_first_step(control: Control) -> list[TensorNoise]:
    steps = [curve.steps[0] for curve in control.curves.values()]
    steps += [noise.step for noise in control.tensors if noise.step is not None]
    first = min(steps, default=None)
    return [noise for noise in control.tensors if noise.step == first]


def _first_tensors(control: Control) -> list[list[TensorNoise]]:
    """Gradients can be noisy at once, so they decide last."""
    tensors = _at_first_step(control)
    start, forward = ([n for n in tensors if n.stage is s] for s in (Stage.START, Stage.FORWARD))
    return [start, forward or tensors]


def _typical_error(tensors: Sequence[TensorNoise]) -> float:
    """The median over elements, so that many small biases do not outvote the weights."""
    ordered = sorted((n for n in tensors if n.norm and n.error), key=lambda noise: noise.relative)
    if not ordered:
        return 0.0
    elements = np.cumsum([noise.elements for noise in ordered])
    return ordered[int(np.searchsorted(elements, elements[-1] / 2))].relative


def _first_losses(control: Control) -> list[tuple[int, float, float]]:
    return (
        list(islice(_points(control.curves[LOSS]), _EARLY_STEPS)) if LOSS in control.curves else []
    )


def _points(curve: CurveGaps) -> Iterator[tuple[int, float, float]]:
    return zip(curve.steps, curve.baseline, map(abs, curve.gaps), strict=True)


def _first_loss_gap(control: Control) -> float:
    return median([relative_to(gap, abs(loss)) for _, loss, gap in _first_losses(control)] or [0.0])


def _starts_beyond_rounding(control: Control) -> bool:
    early = all(step <= _EARLY_STEPS for step, _, _ in _first_losses(control))
    return early and _first_loss_gap(control) > _BEYOND_ROUNDING and not _was_rounded(control)


def _was_rounded(control: Control) -> bool:
    """Its weights started one rounding away, and its first outputs followed. On a trained model
    in bfloat16 the loss may then move by percents."""
    start, forward = map(_typical_error, _first_tensors(control))
    probed = any(noise.stage is Stage.FORWARD for noise in _at_first_step(control))
    return probed and 0 < start <= _BFLOAT16_STEP and forward < _ROUNDED_OUTPUTS


def _first_distance(control: Control) -> float:
    """The typical relative error at the first moment at which the control differs at all."""
    errors: dict[Moment, list[float]] = defaultdict(list)
    for noise in control.tensors:
        if noise.error:
            errors[Place(step=noise.step, stage=noise.stage).moment].append(noise.relative)
    for curve in control.curves.values():
        if point := next((point for point in _points(curve) if point[2]), None):
            step, value, gap = point
            errors[Place(step=step).moment].append(relative_to(gap, abs(value)))
    return median(errors[min(errors)]) if errors else 0.0


def _outliers(starts: dict[str, float]) -> dict[str, str]:
    """The one control that starts far further away than all the others, of which two agree."""
    if len(starts) < 3:
        return {}
    *_, second, furthest = sorted(starts, key=starts.__getitem__)
    times = starts[furthest] / max(starts[second], _FLOAT32_STEP)
    if not _OUTLIER <= times < math.inf:
        return {}
    return {furthest: f"it starts {times:,.0f} times as far from the baseline as any other control"}
