"""The noise of several controls: their largest gap, as far as the runs' scatter confirms it.

Rounding scatters the baseline and the controls about one another. Link the runs by their shortest
distances. Where the longest link dwarfs the second longest, it parts them into two tight groups:
all controls share a bias, or some had a blip. The second longest link is the noise then.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
from msgspec.structs import replace

from parity_cli.model.run_curves import Values
from parity_cli.noise.bands import band_of, resolution_of
from parity_cli.noise.blips import credited, sustained, without_blips
from parity_cli.noise.margins import FLOAT32_FLOOR
from parity_cli.noise.measuring import Control, short
from parity_cli.noise.peers import InContext, in_context
from parity_cli.noise.record import CurveNoise, TensorKey, TensorNoise

BASELINE = ""  # in place of a control's path
Link = tuple[str, str]

# The longest link over the second longest that chance gives.
_CURVE_CHANCE, _NORM_CHANCE, _SLOPE_CHANCE, _ELEMENT_CHANCE = 4.0, 2.5, 10.0, 10.0
# The nearest control's distance over that scatter, from which they all sit away from the baseline.
_CURVE_APART, _NORM_APART, _SLOPE_APART = 1.5, 2.0, 3.0
_TWO_CONTROLS = 1.5  # two runs fall close together more easily than three
_FEW_DRAWS = 128
# A ReLU or a top-k within rounding of a tie switches in some runs only. Up to these relative
# sizes, the gap of some controls is taken for that.
_CURVE_SWITCH, _TENSOR_SWITCH = 1e-3, 2.0**-6
_LONE_JUMP = 1 / 8  # of one element's jump in some controls: with the margin, room for its like
_WORTH_A_NOTE = 8  # times less noise than the gap


def merged_curves(controls: Sequence[Control]) -> Iterator[CurveNoise]:
    for name in dict.fromkeys(name for control in controls for name in control.curves):
        having = [control for control in controls if name in control.curves]
        curves = [control.curves[name] for control in having]
        steps = np.unique(np.concatenate([curve.steps for curve in curves]))
        baseline, gaps = np.zeros(len(steps)), np.full((len(curves), len(steps)), np.nan)
        for row, curve in zip(gaps, curves, strict=True):
            # A step with several values keeps the baseline's first, and its largest gap.
            at, order = np.searchsorted(steps, curve.steps), np.argsort(np.abs(curve.gaps))
            baseline[at[::-1]], row[at[order]] = curve.baseline[::-1], np.take(curve.gaps, order)
        distances = np.abs(gaps)
        noise = _curve_noise(baseline, gaps) if len(gaps) > 1 else distances[0]
        for at in np.flatnonzero(noise * _WORTH_A_NOTE < np.nanmax(distances, axis=0))[:1]:
            for control, distance in zip(having, distances[:, at], strict=True):
                if distance > noise[at] * _WORTH_A_NOTE:
                    control.uncounted.append(f"{name} at step {steps[at]}")
        columns = steps.tolist(), baseline.tolist(), map(short, noise.tolist())
        yield CurveNoise(name=name, points=list(zip(*columns, strict=True)))


def _curve_noise(baseline: Values, gaps: Values) -> Values:
    furthest, nearest = np.nanmax(np.abs(gaps), axis=0), np.nanmin(np.abs(gaps), axis=0)
    runs = np.sort(np.vstack([gaps, np.zeros(len(baseline))]), axis=0)
    links = np.sort(np.nan_to_num(np.diff(runs, axis=0)), axis=0)
    resolution = resolution_of(baseline, links.ravel())
    luck = _TWO_CONTROLS if len(gaps) == 2 else 1
    chance = _CURVE_CHANCE * luck
    second = np.maximum(links[-2], band_of(baseline, links[-2], resolution))
    confirmed = np.maximum(second, resolution)
    # A switch leaves some control with the baseline, and its effect stays to the end.
    lasting = np.median(furthest[-max(len(furthest) // 10, 3) :])
    switch = (nearest <= chance * confirmed) & (furthest <= _CURVE_SWITCH * np.abs(baseline))
    switch &= without_blips(furthest, chance**2) <= chance**2 * lasting
    alone = np.isfinite(gaps).sum(axis=0) < 2
    noise = np.where(switch, furthest, credited(furthest, confirmed, chance))
    apart = sustained(nearest - luck * _CURVE_APART * confirmed) > 0
    return np.where(alone, furthest, np.where(apart, np.minimum(noise, confirmed), noise))


def merged_tensors(
    controls: Sequence[Control], between: Mapping[Link, Control]
) -> list[TensorNoise]:
    """`between` holds some controls measured against one another."""
    by_path = {control.path: control for control in controls}
    seen: dict[tuple[str, TensorKey], dict[Link, TensorNoise]] = defaultdict(dict)
    for link, control in (
        {(BASELINE, path): c for path, c in by_path.items()} | {**between}
    ).items():
        for noise in control.tensors:
            if link[0] == BASELINE or (noise.check, noise.key) in seen:
                seen[noise.check, noise.key][link] = noise
    merged = {key: _worst(links) for key, links in seen.items()}
    scatters = defaultdict(list)
    for key, links in seen.items():
        if (error := _second_link(links, "error")) is not None:
            bias, max_abs = _second_link(links, "bias"), _second_link(links, "max_abs")
            scatters[key[0]].append(replace(merged[key], error=error, bias=bias, max_abs=max_abs))
    # A few runs can fall close together by chance in one tensor, but not in all that is near it.
    for scatter in chain.from_iterable(map(in_context, scatters.values())):
        key = scatter.noise.check, scatter.noise.key
        own = {path: noise for (start, path), noise in seen[key].items() if start == BASELINE}
        merged[key] = _confirmed(merged[key], list(own.values()), scatter)
        for path, noise in own.items():
            if _dwarfs(noise, merged[key]):
                by_path[path].uncounted.append(noise.name)
    return list(merged.values())


def _dwarfs(own: TensorNoise, noise: TensorNoise) -> bool:
    slope = max(noise.bias or 0.0, FLOAT32_FLOOR / _WORTH_A_NOTE)
    return own.error > noise.error * _WORTH_A_NOTE or (own.bias or 0.0) > slope * _WORTH_A_NOTE


def _worst(links: Mapping[Link, TensorNoise]) -> TensorNoise:
    draws = [noise for (start, _), noise in links.items() if start == BASELINE]
    drifts = [noise.drift for noise in draws if noise.drift]
    return replace(
        draws[0],
        drift=tuple(map(max, zip(*drifts, strict=True))) or None,
        error=max(noise.error for noise in draws),
        bias=max((noise.bias for noise in draws if noise.bias is not None), default=None),
        max_abs=max((noise.max_abs for noise in draws if noise.max_abs is not None), default=None),
    )


def _second_link(links: Mapping[Link, TensorNoise], figure: str) -> float | None:
    """Of the minimum spanning tree. None unless controls were measured against one another."""
    known = {link: size for link, n in links.items() if (size := getattr(n, figure)) is not None}
    if all(start == BASELINE for start, _ in known):
        return None
    groups = {run: run for link in known for run in link}
    tree: list[float] = []
    for start, end in sorted(known, key=known.__getitem__):
        if (ours := groups[start]) != (theirs := groups[end]):
            groups = {run: ours if group == theirs else group for run, group in groups.items()}
            tree.append(known[start, end])
    return tree[-2] if len(tree) > 1 else None


def _confirmed(worst: TensorNoise, own: Sequence[TensorNoise], scatter: InContext) -> TensorNoise:
    """`own` is each control against the baseline, and `scatter` holds the second longest links."""
    nearest = min(noise.error for noise in own)
    luck = _TWO_CONTROLS if len(own) == 2 else 1
    luck *= math.sqrt(1 + _FEW_DRAWS / min(worst.elements, worst.samples or worst.elements))
    is_switch = nearest * _NORM_CHANCE < worst.error <= _TENSOR_SWITCH * worst.norm
    is_jump = (worst.max_abs or 0.0) > 0.9 * worst.error and worst.elements >= _FEW_DRAWS
    if (is_switch and not is_jump) or worst.integer:
        return worst
    second, peers = scatter.noise, scatter.peers
    flip = min(peers.largest_jump, 2 * worst.rms)  # of one element's sign, in Adam's first step
    jump, root = max(peers.jump_for(second), flip), math.sqrt(worst.elements)
    error = max(second.error, peers.level * worst.norm, jump, scatter.rounding)
    figures = {"error": (error, luck * _NORM_CHANCE)}
    if second.max_abs is not None:
        figures["max_abs"] = max(second.max_abs, jump, error / root), luck * _ELEMENT_CHANCE
    if worst.norm and second.bias is not None:
        relative = error / worst.norm  # which moves a slope by chance, and lowers it
        slope = max(second.bias, peers.coherence * relative / root, relative * relative)
        figures["bias"] = slope, luck * _SLOPE_CHANCE
    kept = _LONE_JUMP if is_switch else 0.0
    lowered = {
        figure: short(max(float(credited(size, confirmed, chance)), size * kept))
        for figure, (confirmed, chance) in figures.items()
        if ((size := getattr(worst, figure)) or 0) > chance * confirmed
    }
    for figure, apart in (("error", _NORM_APART), ("bias", _SLOPE_APART)):
        confirmed = figures.get(figure, (math.inf,))[0]
        if min(getattr(noise, figure) or 0.0 for noise in own) > luck * apart * confirmed:
            lowered[figure] = short(max(confirmed, getattr(worst, figure) * kept))
    return replace(worst, **lowered) if lowered else worst
