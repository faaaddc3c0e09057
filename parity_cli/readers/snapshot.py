"""Snapshots: a run's curves as JSON with one value on each line, to commit as a baseline."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from parity_cli.model.curves import Curve, CurveSet, Pass, Precision
from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.run_curves import CaseRows, RunCurves, Steps
from parity_cli.model.source import Location
from parity_cli.model.steps import LARGEST_STEP
from parity_cli.readers.documents import parse_document
from parity_cli.readers.json_text import as_record
from parity_cli.readers.metrics import as_hashes
from parity_cli.readers.passes import as_pass
from parity_cli.readers.text import read_text

SNAPSHOT_VERSION = 1
_TAKE_AGAIN = "restore the file, or run `parity snapshot` again"

Step = Annotated[int, Meta(ge=-LARGEST_STEP, le=LARGEST_STEP)]
Value = float | Literal["nan", "inf", "-inf"]
StepKey = Annotated[str, Meta(pattern=r"^(0|-?[1-9][0-9]{0,15})$")]


class StoredCurve(Struct, frozen=True, kw_only=True, omit_defaults=True):
    precision: Literal["exact", "float32", "decimals", "significant"] = "exact"
    digits: Annotated[int, Meta(ge=0, le=300)] = 0
    precision_inferred: bool = False
    has_steps: bool = True
    interval_mean: bool = False
    values: dict[StepKey, Value]
    null_steps: list[Step] = []
    passes: list[list[tuple[Step, Value]]] = []  # every value, where steps repeat
    reached: Step | None = None


class StoredRows(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Present only for case evidence, which is then judged as strictly as its source."""

    input_sha256: dict[StepKey, str | None]
    skipped_steps: list[Step] = []


class Snapshot(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The file that `parity snapshot` writes."""

    format: Literal["parity-curves"]
    schema_version: Literal[1]
    source_format: str
    roles: dict[str, str]  # loss, grad_norm, lr -> key in `curves`
    ambiguous: dict[str, list[str]] = {}
    blank: dict[str, str] = {}  # role -> a key that held no number
    curves: dict[str, StoredCurve]
    rows: StoredRows | None = None


def as_snapshot(run: RunCurves, keys: list[str]) -> Snapshot:
    """Holds no path and no date, so that the same run always gives the same bytes."""
    scalars, rows = run.scalars, run.rows
    ambiguous = {
        role: [k for k in many if k in keys] for role, many in sorted(scalars.ambiguous.items())
    }
    return Snapshot(
        format="parity-curves",
        schema_version=1,
        source_format=scalars.format.removeprefix("snapshot of "),
        roles={role: key for role, key in sorted(scalars.roles.items()) if key in keys},
        ambiguous={role: many for role, many in ambiguous.items() if many},
        blank=scalars.blank,
        curves={key: _stored(scalars.curves[key]) for key in sorted(keys)},
        rows=None
        if rows is None
        else StoredRows(
            input_sha256=_by_step(rows.steps, [h.decode() or None for h in rows.hashes.tolist()]),
            skipped_steps=rows.skipped.tolist(),
        ),
    )


def _by_step(steps: Steps, values: list[Any]) -> dict[str, Any]:
    return dict(zip(map(str, steps.tolist()), values, strict=True))


def _stored(curve: Curve) -> StoredCurve:
    return StoredCurve(
        precision=curve.precision.kind,
        digits=curve.precision.digits,
        precision_inferred=curve.precision.inferred,
        has_steps=curve.has_steps,
        interval_mean=curve.interval_mean,
        values=_by_step(curve.steps, curve.values.tolist()),
        null_steps=list(curve.null_steps),
        passes=[list(zip(at.tolist(), v.tolist(), strict=True)) for at, v in curve.passes],
        reached=curve.reached,
    )


def read_snapshot(file: Location) -> RunCurves:
    document = parse_document(read_text(file), file)
    refuse_newer(file, "a snapshot", document.get("schema_version"), SNAPSHOT_VERSION)
    stored = as_record(document, Snapshot, file)
    curves = {key: _curve(key, curve) for key, curve in stored.curves.items() if curve.values}
    named = [*stored.roles.values(), *(key for many in stored.ambiguous.values() for key in many)]
    if lost := [key for key in named if key not in curves]:
        raise EvidenceError(file, f"the snapshot has no values for {lost[0]!r}", _TAKE_AGAIN)
    if not curves:
        raise EvidenceError(file, "the snapshot holds no curves", _TAKE_AGAIN, code="empty")
    format_ = f"snapshot of {stored.source_format}"
    scalars = CurveSet(
        str(file), format_, curves, stored.roles, stored.ambiguous, blank=stored.blank
    )
    if stored.rows is None:
        return RunCurves(scalars)
    steps, hashes = _in_order(stored.rows.input_sha256)
    if any(not np.isin(curve.steps, steps).all() for curve in curves.values()):
        raise EvidenceError(file, "rows.input_sha256 lacks a step that a curve has", _TAKE_AGAIN)
    skipped = np.unique(np.array(stored.rows.skipped_steps, np.int64))
    return RunCurves(scalars, CaseRows(steps, as_hashes(hashes), skipped))


def _in_order(by_step: dict[str, Any]) -> tuple[Steps, list[Any]]:
    keys = sorted(by_step, key=int)
    return np.array([int(key) for key in keys], np.int64), [by_step[key] for key in keys]


def _pass(points: list[tuple[int, Value]]) -> Pass:
    steps = np.array([step for step, _ in points], np.int64)
    return as_pass(steps, np.array([float(value) for _, value in points]))


def _curve(key: str, stored: StoredCurve) -> Curve:
    steps, values = _in_order(stored.values)
    return Curve(
        key,
        steps,
        np.array([float(value) for value in values]),
        Precision(stored.precision, stored.digits, stored.precision_inferred),
        has_steps=stored.has_steps,
        interval_mean=stored.interval_mean,
        null_steps=tuple(sorted(set(stored.null_steps))),
        passes=tuple(map(_pass, stored.passes)),
        reached=stored.reached,
    )
