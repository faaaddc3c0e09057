"""Small plots in characters. Shape alone tells what is over the limit; colour only helps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from parity_cli.model.exhibits import CurvePlot, ErrorCell
from parity_cli.model.names import layer_of
from parity_cli.model.report import CheckResult
from parity_cli.reports.folding import error_cells, size
from parity_cli.reports.phrases import number, times_limit
from parity_cli.reports.screen import Line, Span, labelled, margin

_BARS = " ▁▂▃▄▅▆▇█"
_EIGHTHS = len(_BARS) - 1
_COLUMNS = 60
_WIDEST_POINT = 8
_ROWS_OVER = 3
_DECADES_UNDER = 2
_AXIS = 11


def gap_plot(curve: CurvePlot) -> Iterator[Line]:
    """The gap at each step on a log scale, as a multiple of its limit where there is one."""
    exact = not any(allowed > 0 for allowed in curve.allowed)
    gaps = [size(abs(gap)) for gap in curve.gap]
    values = gaps if exact else list(map(_ratio, gaps, curve.allowed))
    limit = 0.0 if exact else 1.0
    columns = _columns(curve.steps, values)
    over = [value for value in columns if limit < value < math.inf]
    if len(curve.steps) < 2 or max(columns) <= limit:
        return
    top = max(over, default=math.inf)
    heights = _log_heights(columns, min(over, default=0) if exact else 1, top, limit)
    scale = "gap" if exact else "gap over its limit"
    unbounded = "; ! is off the scale" if math.inf in columns else ""
    yield labelled("plot", f"{curve.name}: {scale}, log scale{unbounded}")
    for row in reversed(range(_ROWS_OVER)):
        bars = "".join(
            "!" if value == math.inf else _bar(height * _ROWS_OVER - row) if height else " "
            for value, height in zip(columns, heights, strict=True)
        )
        label = number(top) if exact else times_limit(top)
        yield _plot_row(label if over and row == _ROWS_OVER - 1 else "", "│", Span(bars, "red"))
    yield _plot_row("exact" if exact else "limit", "┼", Span("─" * len(columns), "dim"))
    if not exact:
        under = (
            _bar(1 + math.log10(value) / _DECADES_UNDER) if value else " " for value in columns
        )
        yield _plot_row(times_limit(10**-_DECADES_UNDER), "│", Span("".join(under), "dim"))
    first, last = str(curve.steps[0]), str(curve.steps[-1])
    yield _plot_row(
        curve.axis, " ", Span(f"{first} {last:>{max(len(columns) - len(first) - 1, 1)}}")
    )


def _ratio(gap: float, allowed: float) -> float:
    if 0 < allowed < math.inf:
        return gap / allowed
    return math.inf if gap > size(allowed) or gap == math.inf else 0.0


def _columns(steps: Sequence[int], values: Sequence[float]) -> list[float]:
    """The worst value in each column. A column between two points repeats the earlier one."""
    if not steps:
        return []
    span = max(steps) - (first := min(steps)) + 1
    width = min(_COLUMNS, len(steps) * _WIDEST_POINT)
    worst: dict[int, float] = {}
    for step, value in zip(steps, values, strict=False):
        column = (step - first) * width // span
        worst[column] = max(value, worst.get(column, 0.0))
    columns = [0.0]
    for column in range(width):
        columns.append(worst.get(column, columns[-1]))
    return columns[1:]


def _log_heights(values: Sequence[float], low: float, top: float, limit: float) -> list[float]:
    """Each value's share of the full height. Whatever is over the limit is visible."""

    def height(value: float) -> float:
        if value <= limit:
            return 0.0
        if value >= top:
            return 1.0
        # At least a decade, or rounding alone would give equal gaps unequal bars.
        decades = max(math.log10(top) - math.log10(low), 1)
        return max(1 - (math.log10(top) - math.log10(value)) / decades, 1e-9)

    return [height(value) for value in values]


def _bar(fill: float) -> str:
    return _BARS[math.ceil(min(max(fill, 0), 1) * _EIGHTHS)]


def _plot_row(label: str, axis: str, marks: Span) -> Line:
    return Line([Span(f"{label:>{_AXIS}} {axis}", "dim"), marks])


def layer_strips(check: CheckResult, most: int | None) -> Iterator[Line]:
    """For each stack of layers with a failure: a dot where a layer agrees, else a bar."""
    failing = [
        (name, errors) for name, errors in _layer_errors(check).items() if any(errors.values())
    ]
    for stack, errors in failing[:most]:
        if len(errors) < 2:
            continue
        layers = sorted(errors)
        values = [errors[layer] for layer in layers]
        if len(layers) > _COLUMNS:
            values = _columns(range(len(layers)), values)
        finite = [value for value in values if 0 < value < math.inf]
        heights = _log_heights(values, min(finite, default=0), max(finite, default=0), 0)
        marks = [Span(_bar(height), "red") if height else Span("·", "dim") for height in heights]
        ends = Span(f"{layers[0]} "), Span(f" {layers[-1]}")
        yield Line([margin("layers"), ends[0], *marks, ends[1]])
        bad = [layer for layer in layers if errors[layer]]
        summary = f"{len(bad):,} of {len(layers):,} over the limit, lowest {bad[0]}"
        yield labelled(
            "", f"{stack or 'layers'}: {summary}, worst {max(bad, key=errors.__getitem__)}", "dim"
        )


def _layer_errors(check: CheckResult) -> dict[str, dict[int, float]]:
    """Stack -> layer -> its worst failing error, or 0 where it agrees."""
    errors: dict[tuple[str, int] | None, list[float]] = defaultdict(list)
    for cell in check.error_map or error_cells(check.tensors):
        errors[layer_of(cell.name)].append(_failing_error(cell))
    stacks: dict[str, dict[int, float]] = {}
    for place in filter(None, errors):
        stacks.setdefault(place[0], {})[place[1]] = max(0.0, *errors[place])
    return stacks


def _failing_error(cell: ErrorCell) -> float:
    ratio = size(cell.over_limit)
    if ratio == math.inf:  # the limit is equality, so only the error itself ranks layers
        return size(cell.rel_l2) or math.inf
    return ratio if ratio > 1 else 0.0
