"""A side's curves, whatever holds them: case evidence, a snapshot or another tool's log."""

import re
from dataclasses import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import RunCurves
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case, runtime_file
from parity_cli.readers.text import utf8_blocks

METRICS = "metrics.jsonl"
INCOMPLETE = "INCOMPLETE"
_SNAPSHOT_MARK = re.compile(rb'"format"\s*:\s*"parity-curves"')


def first_block(file: Location) -> bytes:
    """The start of a text file. Empty if it cannot be read, which its reader will report."""
    try:
        return next(utf8_blocks(file), b"") if file.is_file() else b""
    except EvidenceError:
        return b""


def has_rows_with(file: Location, *keys: str) -> bool:
    """Whether an early line is a JSON object that names one of these keys."""
    block = first_block(file)
    for key in keys:
        if (at := block.find(f'"{key}"'.encode())) >= 0:
            line = block[block.rfind(b"\n", 0, at) + 1 : at].lstrip()
            if line.startswith(b"{") and line.count(b"{") == line.count(b"}") + 1:
                return True
    return False


def is_snapshot(file: Location) -> bool:
    block = first_block(file)
    return block.lstrip().startswith(b"{") and _SNAPSHOT_MARK.search(block) is not None


def case_metrics(location: Location) -> Location | None:
    """The file of metrics rows, where the side is case evidence."""
    file = runtime_file(location, METRICS) if location.is_dir() else location
    if file is None:
        return None
    if file != location and (is_case(location) or file != location / METRICS):
        return file
    return file if has_rows_with(file, "grad_norm_pre_clip", "global_input_sha256") else None


def has_curves(location: Location) -> bool:
    if case_metrics(location) is not None or is_snapshot(location):
        return True
    if is_case(location):
        return False
    from parity_cli.readers.curves import find_curves

    return bool(find_curves(location))


def read_run(
    location: Location, run: str | None, pattern: str | None, wanted: tuple[str, ...] | None
) -> RunCurves:
    """`wanted` names further scalars, for sources that skip the rest. None wants them all."""
    if is_snapshot(location):
        from parity_cli.readers.snapshot import read_snapshot

        return read_snapshot(location)
    if (file := case_metrics(location)) is not None:
        from parity_cli.readers.metrics import read_metrics

        return _unless_incomplete(read_metrics(file, wanted), file.parent / INCOMPLETE)
    if is_case(location):
        next_step = "restore it, directly in the case or under cases/runtime/"
        raise EvidenceError(location, f"the case has no {METRICS}", next_step, code="missing")
    from parity_cli.readers.curves import read_curves

    return RunCurves(read_curves(location, run=run, pattern=pattern))


def _unless_incomplete(run: RunCurves, marker: Location) -> RunCurves:
    if not marker.is_file():
        return run
    problem = EvidenceError(
        marker,
        "the recording is incomplete: the run crashed, was killed or is still going",
        "let the run finish, or record it again",
        code="incomplete",
    )
    return replace(run, scalars=replace(run.scalars, problems=[*run.scalars.problems, problem]))
