"""Step time, throughput and memory: a case's `performance*.jsonl`, or a log's columns."""

import re

import numpy as np

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import MEMORY_ROLES, PERFORMANCE_ROLES, Steps, Timings, Values
from parity_cli.model.source import Location
from parity_cli.readers.metrics import FORMAT
from parity_cli.readers.step_rows import Cell, StepRow, Table, step_blocks

_RANK_FILE = re.compile(r"performance_rank\d+\.jsonl")


class PerformanceRow(StepRow, gc=False):
    """One optimizer step on one rank."""

    step_time_seconds: Cell = None
    tokens_per_second: Cell = None
    samples_per_second: Cell = None
    peak_memory_allocated_bytes: Cell = None
    peak_memory_reserved_bytes: Cell = None


def read_performance(file: Location, *, with_ranks: bool) -> Timings:
    """Times from `file`. Memory from the rank files beside it, where there are any."""
    problems: list[EvidenceError] = []
    series = _series([file], PERFORMANCE_ROLES, problems)
    neighbours = file.parent.children() if with_ranks else []
    if ranks := [other for other in neighbours if _RANK_FILE.fullmatch(other.name)]:
        series |= _series(ranks, MEMORY_ROLES, problems)
    return Timings(FORMAT, series, list({str(error): error for error in problems}.values()))


def _series(
    files: list[Location], roles: tuple[str, ...], problems: list[EvidenceError]
) -> dict[str, tuple[Steps, Values]]:
    table = Table()
    for file in files:
        for steps, rows in step_blocks(file, PerformanceRow, problems):
            table.add(steps, {role: [getattr(row, role) for row in rows] for role in roles})
    steps = table.steps
    columns = {role: table.column(role) for role in roles}
    return {role: (steps, values) for role, (values, present) in columns.items() if present.any()}


def timings_of(scalars: CurveSet) -> Timings:
    """The timing and memory columns of another tool's log."""
    series = {}
    for role in PERFORMANCE_ROLES:
        if role in scalars.roles:
            curve = scalars.curves[scalars.roles[role]]
            with np.errstate(over="ignore"):
                series[role] = curve.steps, curve.values * scalars.scales.get(role, 1.0)
    whole_run = [role for role, (steps, _) in series.items() if len(steps) == 1]
    return Timings(scalars.format, series, scalars.problems, (*whole_run, *MEMORY_ROLES))
