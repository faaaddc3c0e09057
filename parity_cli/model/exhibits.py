"""What a check measured, kept in the report so that it can be shown without the evidence."""

from typing import Any, Literal

from msgspec import Struct

from parity_cli.model.place import Place
from parity_cli.model.verdict import Verdict


class CurvePlot(Struct, frozen=True, kw_only=True):
    """One compared curve, thinned so that its extremes and first failure survive."""

    name: str
    verdict: Verdict
    points: int  # before thinning
    first_failure: int | None
    steps: list[int]
    baseline: list[float]
    candidate: list[float]
    gap: list[float]
    allowed: list[float]
    axis: str = "step"  # what `steps` counts


class TensorRow(Place, frozen=True, kw_only=True, omit_defaults=True):
    """The measurement of one pair of tensors. A figure that was not measured is None.

    JSON leaves out the fields that have their default.
    """

    name: str | None
    verdict: Verdict | None  # None: measured but not judged
    file: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    candidate_dtype: str | None = None  # only where it differs
    elements: int | None = None
    differing: int | None = None
    out_of_tolerance: int | None = None
    non_finite: int | None = None
    max_abs: float | None
    mean_abs: float | None = None
    rel_l2: float | None
    pcc: float | None
    cosine: float | None = None
    slope: float | None = None
    worst_index: tuple[int, ...] | None = None
    worst_baseline: float | int | str | None = None
    worst_candidate: float | int | str | None = None
    metrics: dict[str, float] = {}  # further metrics that a rule or gate asked for
    over_limit: float | None = None  # error / limit; inf where the limit is equality
    estimated: bool = False  # from a sketch or a summary


class ErrorCell(Struct, frozen=True, kw_only=True, gc=False):
    """The worst error of one module or tensor at one step."""

    name: str
    step: int | None
    over_limit: float
    rel_l2: float | None = None


class ConfigDifference(Struct, frozen=True, kw_only=True):
    path: str
    baseline: Any
    candidate: Any
    absent_from: Literal["baseline", "candidate", "both"] | None = None
    verdict: Verdict | None  # None: listed, but it does not affect the verdict
    reason: str


class Figure(Struct, frozen=True, kw_only=True):
    """One performance figure of both runs."""

    name: str
    unit: str
    baseline: float | None
    candidate: float | None
    budget: str | None = None
    verdict: Verdict | None = None


class OperatorLine(Struct, frozen=True, kw_only=True):
    operator: str
    module: str
    source: str | None = None
    outputs: str = ""
    status: Literal["same", "close", "differs", "baseline_only", "candidate_only"]
    focus: bool = False


class OperatorContext(Struct, frozen=True, kw_only=True):
    """The operators around one point of interest in an op trace."""

    title: str
    rank: int
    lines: list[OperatorLine]
