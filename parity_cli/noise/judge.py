"""Holding one check's curves and tensors against a calibration."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from parity_cli.model.examined import Examined
from parity_cli.model.place import Place
from parity_cli.model.run_curves import Steps, Values
from parity_cli.model.wording import apart, count
from parity_cli.noise.bands import CurveLimit, curve_limit, schedule_band
from parity_cli.noise.fingerprints import baseline_fingerprints
from parity_cli.noise.limits import NoiseLimit, tensor_limits
from parity_cli.noise.peers import without_stretch
from parity_cli.noise.record import Calibration, TensorKey
from parity_cli.terms.noise import Band, NoisePolicy, Ruling, TensorGap
from parity_cli.terms.rules import FULL_TENSOR_CHECKS

# Relative room for another order of summation. Norms are partly summed in float32.
_SAME_VALUE, _SAME_NORM = 1e-12, 2e-6
_NOT_JUDGED = Ruling(over_limit=None)


@dataclass(kw_only=True)
class Judge:
    """The `Noise` of a check that runs on a candidate. It keeps account of what it was asked."""

    calibration: Calibration
    source: str  # the flag or the file, for messages
    check: str
    policy: NoisePolicy
    has_fallback: bool  # whether another declared limit takes what no control measured

    applied: dict[TensorKey, NoiseLimit] = field(default_factory=dict)
    only_noise: dict[TensorKey, NoiseLimit] = field(default_factory=dict)
    unmeasured: list[Place] = field(default_factory=list)  # they differ, but have no noise
    changed: list[str] = field(default_factory=list)  # not as the baseline had them
    # With --base: by name, whether the limit is below the tensor's change, where it has one.
    sees_change: dict[str, bool] = field(default_factory=dict)
    consulted: bool = False
    _curves_seen: set[str] = field(default_factory=set)

    @property
    def origin(self) -> str:
        return f"the noise of {count(self.calibration.usable_controls, 'control')}, {self.source}"

    @cached_property
    def _tensor_limits(self) -> dict[TensorKey, NoiseLimit]:
        # Which of the two checks reads a tensor file depends on the command.
        checks = FULL_TENSOR_CHECKS if self.check in FULL_TENSOR_CHECKS else (self.check,)
        own = [noise for noise in self.calibration.tensors if noise.check in checks]
        if not self.calibration.cross_checked:
            own = [without_stretch(noise) for noise in own]
        return tensor_limits(own, self.calibration.usable_controls, self.policy)

    def verify(self, evidence: Examined | None) -> None:
        known, fingerprints = self.calibration.fingerprints, baseline_fingerprints(evidence)
        self.changed += [
            file for file, mark in fingerprints.items() if known.get(file, mark) != mark
        ]

    def tensor(self, gap: TensorGap) -> Ruling | None:
        self.consulted = True
        key = gap.group, gap.step, gap.name
        # A baseline's file that has no step borrows the candidate's.
        limit = self._tensor_limits.get(key) or self._tensor_limits.get((gap.group, None, gap.name))
        if limit is None:
            return self._without_noise(gap)
        noise = limit.noise
        same_norm = math.isclose(gap.norm, noise.norm, rel_tol=_SAME_NORM)
        if not same_norm or gap.elements != noise.elements:
            self.changed.append(gap.name)
        if gap.change is not None:
            limit = limit.on_change(gap.change)
        if gap.change:
            self.sees_change[gap.name] = self.sees_change.get(gap.name) or limit.error < gap.change
        excess = limit.excess(gap)
        if limit.judged:
            self.applied[key] = limit
        elif gap.error and excess.ratio <= 1:
            self.only_noise[key] = limit
            return _NOT_JUDGED
        if excess.ratio <= 1:
            return Ruling(over_limit=excess.ratio)
        value, allowed = apart(excess.value, excess.allowed, 3)
        seen = f"up to {noise.relative:.2g} (relative L2)" if noise.error else "nothing"
        return Ruling(
            over_limit=excess.ratio,
            measured=f"{excess.figure} {value}, allowed {allowed}",
            limit=f"{self.origin}; they differ here by {seen}",
        )

    def drift(self, gap: TensorGap) -> tuple[float, ...] | None:
        limit = self._tensor_limits.get((gap.group, gap.step, gap.name))
        return limit.noise.drift if limit else None

    def _without_noise(self, gap: TensorGap) -> Ruling | None:
        if self.has_fallback or not gap.error:
            return None
        self.unmeasured.append(Place(step=gap.step, stage=gap.stage, name=gap.name))
        return _NOT_JUDGED

    def curve(self, name: str, steps: Steps, baseline: Values, candidate: Values) -> Band | None:
        self.consulted = True
        if schedule := schedule_band(name, baseline):
            return schedule
        noise = next((curve for curve in self.calibration.curves if curve.name == name), None)
        if noise is None:
            if self.has_fallback or np.array_equal(baseline, candidate):
                return None
            self.unmeasured.append(Place(step=int(steps[baseline != candidate][0]), name=name))
            return Band(np.full(len(steps), np.inf), "none: no usable control has this curve")
        limit = curve_limit(noise, self.calibration.usable_controls, self.policy)
        at = np.searchsorted(limit.steps, steps).clip(max=len(limit.steps) - 1)
        measured = limit.steps[at] == steps
        same = np.allclose(baseline[measured], limit.baseline[at][measured], _SAME_VALUE, 0)
        if not same and name not in self._curves_seen:  # later come the values of repeated steps
            self.changed.append(name)
        self._curves_seen.add(name)
        if not limit.judged:
            return Band(None)
        if (beyond := ~measured & (baseline != candidate)).any():
            self.unmeasured.append(Place(step=int(steps[beyond][0]), name=name))
        allowed = np.where(measured, limit.allowed[at], np.where(beyond, np.inf, 0.0))
        return Band(allowed, self._band_text(limit, int(at[0]), int(at[-1])))

    def _band_text(self, limit: CurveLimit, first: int, last: int) -> str:
        ends = [
            f"{limit.allowed[index]:.2g} at step {limit.steps[index]}"
            for index in dict.fromkeys((first, last))
        ]
        return f"the smallest visible gap is {' and '.join(ends)} ({self.origin})"
