"""The `metrics.jsonl` of case evidence."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import (
    GRAD_NORM,
    LOSS,
    LR,
    PERFORMANCE_ROLES,
    POST_CLIP_NORM,
    CaseRows,
    Hashes,
    RunCurves,
    Steps,
    role_of,
)
from parity_cli.model.source import Location
from parity_cli.readers.rates import rates_by_group
from parity_cli.readers.step_rows import (
    Cell,
    Cells,
    StepRow,
    Table,
    cells_of,
    last_rows,
    step_blocks,
)
from parity_cli.readers.text import decode, line_blocks

FORMAT = "case evidence"
_ROLES = {LOSS: "loss", GRAD_NORM: "grad_norm_pre_clip", POST_CLIP_NORM: "grad_norm_post_clip"}
_HASH_LENGTH = 64
_HASH_OF_NOTHING = hashlib.sha256().hexdigest().encode()
_SAMPLED_ROWS = 200


class MetricsRow(StepRow, gc=False):
    """One optimizer step. `lr` may be a list, with a rate for each parameter group."""

    loss: Cell = None
    grad_norm_pre_clip: Cell = None
    grad_norm_post_clip: Cell = None
    lr: Cell = None
    global_input_sha256: Cell = None
    step_skipped: Cell = None


def read_metrics(file: Location, wanted: Sequence[str] | None = ()) -> RunCurves:
    """The compared fields, and the `wanted` other scalars (None: all of them)."""
    others = _other_scalars(file)
    extra = others if wanted is None else wanted
    extra = [key for key in dict.fromkeys(extra) if _can_be_a_field(key)]
    attributes = {f"extra{index}": key for index, key in enumerate(extra)}
    fields = [(name, Any, None) for name in attributes]
    kind: Any = msgspec.defstruct("Row", fields, bases=(MetricsRow,), rename=attributes, gc=False)
    problems: list[EvidenceError] = []
    table, hashes, skipped = Table(), [np.empty(0, "S1")], [np.empty(0, bool)]
    for steps, rows in step_blocks(file, kind, problems):
        columns = _compared_columns(rows)
        columns |= {key: cells_of(rows, name) for name, key in attributes.items()}
        table.add(steps, columns)
        hashes.append(as_hashes([row.global_input_sha256 for row in rows]))
        skipped.append(np.frombuffer(bytes([row.step_skipped is True for row in rows]), bool))
    if not len(table.steps) and not problems:
        next_step = "check that the run took a step, or restore the file"
        problems.append(EvidenceError(file, "the file has no rows", next_step, code="empty"))
    passes = table.passes()
    last = last_rows(table.steps, passes)
    steps, curves, batches = table.steps[last], table.curves(passes), np.concatenate(hashes)
    if passes:
        batches = _every_batch(table.steps, batches, passes[-1])
    return RunCurves(
        CurveSet(str(file), FORMAT, curves, _roles(curves), problems=problems),
        CaseRows(steps, batches[last], steps[np.concatenate(skipped)[last]]),
        unread=tuple(key for key in others if key not in (*curves, *PERFORMANCE_ROLES)),
    )


def _every_batch(steps: Steps, hashes: Hashes, rows: Steps) -> Hashes:
    """Gives a step whose `rows` name several batches one hash for them all."""
    hashes, steps = hashes.astype(f"S{_HASH_LENGTH}"), steps[rows]
    differs = (steps[1:] == steps[:-1]) & (hashes[rows[1:]] != hashes[rows[:-1]])
    for step in np.unique(steps[1:][differs]).tolist():
        own = rows[steps.searchsorted(step) : steps.searchsorted(step, "right")]
        named = sorted(set(hashes[own].tolist()))
        hashes[own] = hashlib.sha256(b" ".join(named)).hexdigest() if all(named) else ""
    return hashes


def as_case(scalars: CurveSet) -> RunCurves:
    """Case rows that were saved again as CSV or as one JSON array."""
    cells = [(step, cell) for step, own in sorted(scalars.input_hashes.items()) for cell in own]
    steps = np.array([step for step, _ in cells], np.int64)
    hashes = _every_batch(steps, as_hashes([cell for _, cell in cells]), np.arange(len(steps)))
    steps, first = np.unique(steps, return_index=True)
    rows = CaseRows(steps, hashes[first], np.empty(0, np.int64))
    return RunCurves(replace(scalars, roles=_roles(scalars.curves), ambiguous={}), rows)


def _roles(keys: Collection[str]) -> dict[str, str]:
    spelt = {key.lower(): key for key in sorted(keys, key=str.islower)}
    roles = {role: spelt[name] for role, name in _ROLES.items() if name in spelt}
    named = (name for name in spelt if role_of(name) in (LR, *PERFORMANCE_ROLES))
    return roles | {name: spelt[name] for name in named}


def _compared_columns(rows: list[MetricsRow]) -> dict[str, Cells]:
    columns = {name: cells_of(rows, name) for name in (*_ROLES.values(), LR)}
    if isinstance(rates := columns[LR], list):
        columns |= rates_by_group(LR, rates)
    return columns


def as_hashes(cells: list[Any]) -> Hashes:
    """Input hashes as an array. One that identifies no batch becomes empty."""
    try:
        joined = "\n".join(cells).encode("ascii") + b"\n"
    except (TypeError, UnicodeError):
        joined = b""
    # Where every separator is in its place, all have the usual length and need no visit.
    if joined[_HASH_LENGTH :: _HASH_LENGTH + 1] == b"\n" * len(cells) and (
        len(joined) == (_HASH_LENGTH + 1) * len(cells)
    ):
        shape, strides = (len(cells),), (_HASH_LENGTH + 1,)
        hashes = np.ndarray(shape, f"S{_HASH_LENGTH}", joined, strides=strides).copy()
    else:
        hashes = np.array([_as_hash(cell) for cell in cells], "S")
    hashes[hashes == _HASH_OF_NOTHING] = b""
    return hashes


def _as_hash(cell: object) -> bytes:
    text = ascii(cell.strip())[1:-1].encode() if isinstance(cell, str) else b""
    return text if len(text) <= _HASH_LENGTH else hashlib.sha256(text).hexdigest().encode()


def _can_be_a_field(key: str) -> bool:
    own = key in MetricsRow.__struct_fields__ or key.startswith(f"{LR}[")
    return not own and key.isprintable() and not set(key) & set('"\\')


def _other_scalars(file: Location) -> list[str]:
    """The further numeric fields of the first rows."""
    keys = (
        key
        for row in islice(_first_rows(file), _SAMPLED_ROWS)
        for key, value in row.items()
        if type(value) in (int, float)
    )
    return [key for key in dict.fromkeys(keys) if _can_be_a_field(key)]


def _first_rows(file: Location) -> Iterator[dict[str, Any]]:
    try:
        block = next(line_blocks(file), b"")
    except EvidenceError:  # reading the rows reports it
        return
    for line in block.splitlines():
        try:
            row = json.loads(decode(line))
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row
