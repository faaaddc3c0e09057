"""Step time, throughput and memory: a case's `performance*.jsonl`, or a log's columns."""

import re

import numpy as np

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import (
    LOSS,
    MEMORY_ROLES,
    PERFORMANCE_ROLES,
    Steps,
    Timings,
    Values,
)
from parity_cli.model.source import Location
from parity_cli.readers.metrics import FORMAT
from parity_cli.readers.step_rows import Cell, StepRow, Table, cells_of, step_blocks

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
            table.add(steps, {role: cells_of(rows, role) for role in roles})
    steps = table.steps
    columns = {role: table.column(role) for role in roles}
    return {role: (steps, values) for role, (values, present) in columns.items() if present.any()}


def timings_of(scalars: CurveSet) -> Timings:
    """The timing and memory columns of another tool's log."""
    series, whole_run = {}, list(MEMORY_ROLES)
    loss = scalars.curves.get(scalars.roles.get(LOSS, ""))
    for role in PERFORMANCE_ROLES:
        if role in scalars.roles:
            curve = scalars.curves[scalars.roles[role]]
            passes = curve.passes or [(curve.steps, curve.values)]
            steps, values = (np.concatenate(part) for part in zip(*passes, strict=True))
            lost = _lost_steps(curve, loss) if role not in MEMORY_ROLES else steps[:0]
            if len(steps) == 1 and not len(lost):
                whole_run.append(role)
            with np.errstate(over="ignore"):
                values = values * scalars.scales.get(role, 1.0)
            series[role] = np.append(steps, lost), np.append(values, np.full(len(lost), np.nan))
    return Timings(scalars.format, series, scalars.problems, tuple(whole_run))


def _lost_steps(curve: Curve, loss: Curve | None) -> Steps:
    """Where the figure is null, and where it had ceased while the loss went on."""
    nulls = np.array(curve.null_steps, np.int64)
    lost: Steps = nulls[nulls >= curve.steps[0]]
    if loss is None or not (loss.has_steps and curve.has_steps) or loss.step_key != curve.step_key:
        return lost
    interval = max(int(np.diff(curve.steps, prepend=0)[-1]), 1)
    later = loss.steps[loss.steps >= curve.steps[-1] + interval]
    _, due = np.unique((later - curve.steps[-1]) // interval, return_index=True)
    steps: Steps = np.union1d(lost, later[due])
    return steps
