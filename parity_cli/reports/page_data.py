"""What the page's scripts draw, cut to a size that can be sent to a colleague."""

import math
from operator import attrgetter
from typing import Any, NamedTuple, Self

from msgspec.json import encode

from parity_cli.model.exhibits import CurvePlot, TensorRow
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.wording import apart, clipped
from parity_cli.reports import phrases, selection
from parity_cli.reports.folding import FAIL, family_of, size, worst_first
from parity_cli.reports.text import printable

_CURVE_POINTS = 12_000
_POINTS_OF_A_CURVE = range(100, 3_000)
_TENSOR_BYTES = 3_200_000
_MAP_CELLS = 16_000
_LISTED_ROWS = 400
_FEWEST_LISTED_ROWS = 3
# Rows that agree in these share their verdict, context and kind on the page.
_alike = attrgetter(
    "verdict", "probe", "step", "rank", "file", "dtype", "candidate_dtype", "shape", "estimated"
)


class Allowance(NamedTuple):
    """Each check's share of the page, which all together keeps it under 5 MB."""

    curve_points: int
    tensor_bytes_per_row: float
    map_cells: int
    listed_rows: int  # findings, differences and the like

    @classmethod
    def of(cls, report: Report) -> Self:
        reports = [report, *(case.report for case in report.cases)]
        checks = [check for each in reports for check in each.checks]

        def share(whole: int, among: int) -> int:
            return whole // max(among, 1)

        listing = sum(bool(check.findings or check.differences) for check in checks)
        return cls(
            curve_points=share(_CURVE_POINTS, sum(bool(check.curves) for check in checks)),
            tensor_bytes_per_row=_TENSOR_BYTES / max(sum(len(c.tensors) for c in checks), 1),
            map_cells=share(_MAP_CELLS, sum(bool(c.error_map or c.tensors) for c in checks)),
            listed_rows=max(share(_LISTED_ROWS, listing), _FEWEST_LISTED_ROWS),
        )


def figure(value: float | None, digits: int | None = 6) -> float | str | None:
    """A number as strict JSON, in no more digits than the page shows."""
    if value is None:
        return None
    if not math.isfinite(value):
        return str(value)
    return value if digits is None else float(f"{value:.{digits}g}")


def label(text: str) -> str:
    return printable(clipped(text, 500))


def curve_data(check: CheckResult, allowance: Allowance) -> dict[str, Any]:
    curves = [curve for curve in selection.curves_by_interest(check) if curve.steps]
    shown = curves[: max(allowance.curve_points // _POINTS_OF_A_CURVE.start, 1)]
    most = min(allowance.curve_points // max(len(shown), 1), _POINTS_OF_A_CURVE.stop)
    return {"curves": [_curve(curve, most) for curve in shown], "total": len(curves)}


def _curve(curve: CurvePlot, most: int) -> dict[str, Any]:
    kept = thinned(curve, most)
    return {
        "name": label(curve.name),
        "axis": label(curve.axis),
        "verdict": curve.verdict,
        "points": curve.points,
        "firstFailure": curve.first_failure,
        "steps": [curve.steps[index] for index in kept],
        "baseline": [figure(curve.baseline[index], None) for index in kept],
        "candidate": [figure(curve.candidate[index], None) for index in kept],
        "gap": [figure(abs(curve.gap[index])) for index in kept],
        "allowed": [figure(curve.allowed[index]) for index in kept],
    }


def thinned(curve: CurvePlot, most: int) -> list[int]:
    """About `most` positions: the ends, the first failure, and each stretch's extremes."""
    length = len(curve.steps)
    if length <= most:
        return list(range(length))
    excess = [size(abs(g)) - size(a) for g, a in zip(curve.gap, curve.allowed, strict=True)]
    extremes = [(pick, side) for pick in (min, max) for side in (curve.baseline, curve.candidate)]
    extremes += [(max, excess), (max, list(map(abs, curve.gap)))]
    kept = {0, length - 1}
    if curve.first_failure in curve.steps:
        kept.add(curve.steps.index(curve.first_failure))
    stride = math.ceil(length / max(most // len(extremes), 1))
    for start in range(0, length, stride):
        stretch = range(start, min(start + stride, length))
        kept.update(pick(stretch, key=column.__getitem__) for pick, column in extremes)
    return sorted(kept)


def tensor_data(check: CheckResult, allowance: Allowance) -> dict[str, Any]:
    """Rows, the worst first, in the field order that tensors.js unpacks."""
    room = allowance.tensor_bytes_per_row * len(check.tensors)
    family_numbers: dict[object, int] = {}
    texts: dict[str, int] = {}

    def shared(text: str) -> int:
        nonlocal room
        if text not in texts:
            room -= len(encode(text))
        return texts.setdefault(text, len(texts))

    rows = []
    kinds: dict[object, tuple[int, int, int]] = {}
    for row in worst_first(check.tensors):
        if (kind := kinds.get(alike := _alike(row))) is None:
            context = label(phrases.tensor_context(row) or row.file or "")
            kind = shared(phrases.word(row.verdict)), shared(context), shared(label(_kind(row)))
            kinds[alike] = kind
        fields = [
            label(row.name or ""),
            family_numbers.setdefault(family_of(row), len(family_numbers)),
            kind[0],
            figure(row.over_limit),
            figure(row.rel_l2),
            figure(row.max_abs),
            figure(row.pcc, 7),
            *kind[1:],
            label(_worst_element(row)),
        ]
        room -= len(text := encode(fields)) + 5 * text.count(b"<") + 1
        if room < 0:
            break
        rows.append(fields)
    return {"rows": rows, "texts": list(texts), "total": len(check.tensors)}


def _kind(row: TensorRow) -> str:
    dtype = " → ".join(filter(None, [row.dtype, row.candidate_dtype]))
    shape = None if row.shape is None else str(list(row.shape))
    return " ".join(filter(None, [dtype, shape, "estimated" if row.estimated else None]))


def _worst_element(row: TensorRow) -> str:
    if row.verdict is not FAIL or row.worst_index is None:
        return ""
    values: tuple[object, object] = row.worst_baseline, row.worst_candidate
    if isinstance(row.worst_baseline, float) and isinstance(row.worst_candidate, float):
        values = apart(row.worst_baseline, row.worst_candidate, 4)
    return f"{list(row.worst_index)}: {values[0]} → {values[1]}"
