"""A noise file: how far the control runs are from their baseline. It holds no limits."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from parity_cli.model.numbers import Finite, Magnitude, relative_to
from parity_cli.model.place import Stage
from parity_cli.model.tensors import is_integer
from parity_cli.model.version import VERSION

NOISE_FORMAT: Literal["parity-noise"] = "parity-noise"
NOISE_VERSION = 1
SAME_GAPS = "has the same loss gaps as"  # the start of a warning

Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
TensorKey = tuple[str, int | None, str]  # group, step, name


class CurveNoise(Struct, frozen=True, kw_only=True):
    name: str
    # The step, the baseline's value, and the largest gap of any control.
    points: Annotated[list[tuple[Integer, Finite, Magnitude]], Meta(min_length=1)]

    def __post_init__(self) -> None:
        steps = [point[0] for point in self.points]
        if steps != sorted(set(steps)):
            raise ValueError("the steps of a curve must rise")


class TensorNoise(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One tensor of the baseline, with the largest errors of any control."""

    check: str
    group: str = ""  # a tensor file, a probe's stage, an op trace's rank and phase
    step: Integer | None = None
    stage: Stage | None = None
    name: str
    dtype: str | None = None
    elements: Count
    samples: Count | None = None  # where the errors are estimates: from how many numbers
    norm: Magnitude  # the baseline's L2 norm in full, which ties the file to that baseline
    error: Magnitude  # L2 norm of control - baseline
    bias: Magnitude | None = None  # abs(slope - 1)
    max_abs: Magnitude | None = None
    drift: tuple[Magnitude, ...] | None = None  # see TensorGap

    @property
    def key(self) -> TensorKey:
        return self.group, self.step, self.name

    @property
    def relative(self) -> float:
        return relative_to(self.error, self.norm)

    @property
    def integer(self) -> bool:
        return is_integer(self.dtype or "")

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.elements)


class ControlRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    path: str
    rejected: str | None = None  # why it was left out
    warnings: list[str] = []


class Calibration(Struct, frozen=True, kw_only=True):
    format: Literal["parity-noise"] = NOISE_FORMAT
    format_version: Count = NOISE_VERSION
    parity_version: str = VERSION
    baseline: str  # for people: the recorded values are what identifies the baseline
    controls: list[ControlRun]
    fingerprints: dict[str, str] = {}  # of the baseline's tensor files
    cross_checked: bool = False  # whether the controls were compared with one another
    curves: list[CurveNoise] = []
    tensors: list[TensorNoise] = []

    @property
    def usable_controls(self) -> int:
        return sum(control.rejected is None for control in self.controls)

    @property
    def holds_a_bias(self) -> bool:
        """The controls were seen to share their gaps, which were stored as noise all the same."""
        warnings = (text for run in self.controls if not run.rejected for text in run.warnings)
        return not self.cross_checked and any(text.startswith(SAME_GAPS) for text in warnings)

    @property
    def remarks(self) -> list[str]:
        """What is wrong with the controls."""
        return [
            f"the control {control.path} {remark}"
            for control in self.controls
            for remark in (
                [f"was left out: {control.rejected}"] if control.rejected else control.warnings
            )
        ]
