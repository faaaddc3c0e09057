"""A side's curves, whatever holds them: case evidence, a snapshot or another tool's log."""

import re

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.recording import RECORDING_FILE
from parity_cli.model.run_curves import RunCurves
from parity_cli.model.source import Location
from parity_cli.readers.case import METRICS, is_case, runtime_file
from parity_cli.readers.recording import recording_damage
from parity_cli.readers.tensors import is_tensor_file
from parity_cli.readers.text import utf8_blocks

_CASE_KEYS = (b'"grad_norm_pre_clip"', b'"global_input_sha256"')
_SNAPSHOT_MARK = re.compile(rb'"format"\s*:\s*"parity-curves"')


def _first_block(file: Location) -> bytes:
    """The start of a text file. Empty if it cannot be read, which its reader will report."""
    try:
        is_text = file.is_file() and not is_tensor_file(file)
        return next(utf8_blocks(file), b"") if is_text else b""
    except EvidenceError:
        return b""


def _has_case_rows(file: Location) -> bool:
    """Whether an early line is a JSON object with one of the keys that mark case evidence."""
    block = _first_block(file)
    if b"{" not in block or block.lstrip().startswith(b"["):  # an array, or a log with prefixes
        return False
    for key in _CASE_KEYS:
        if (at := block.find(key)) >= 0:
            line = block[block.rfind(b"\n", 0, at) + 1 : at].lstrip()
            if line.startswith(b"{") and line.count(b"{") == line.count(b"}") + 1:
                return True
    return False


def is_snapshot(file: Location) -> bool:
    block = _first_block(file)
    marked = b"{" in block and b"parity-curves" in block  # found far faster than the pattern
    return marked and block.lstrip().startswith(b"{") and _SNAPSHOT_MARK.search(block) is not None


def _owes_metrics(location: Location) -> bool:
    return is_case(location) or (location / RECORDING_FILE).is_file()


def case_metrics(location: Location) -> Location | None:
    """The file of metrics rows, where the side is case evidence."""
    if not location.is_dir():
        return location if _has_case_rows(location) and not is_snapshot(location) else None
    file = runtime_file(location, METRICS)
    # Other tools also write a metrics.jsonl at the top of their directory.
    if file == location / METRICS and not (_owes_metrics(location) or _has_case_rows(file)):
        return None
    return file


def may_hold_input_hashes(location: Location) -> bool:
    return case_metrics(location) is not None or is_snapshot(location)


def has_curves(location: Location) -> bool:
    if may_hold_input_hashes(location):
        return True
    if is_case(location):
        return False
    from parity_cli.readers.curves import find_curves

    return _owes_metrics(location) or bool(find_curves(location))


def read_run(
    location: Location, run: str | None, pattern: str | None, wanted: tuple[str, ...] | None
) -> RunCurves:
    """`wanted` names further scalars, for sources that skip the rest. None wants them all."""
    found = _read_run(location, run, pattern, wanted)
    if run is None:
        return found
    by_name = run in (location.name, location.name.partition(".")[0])
    answered = found.scalars.run or (location.name if by_name else None)
    return replace(found, scalars=replace(found.scalars, asked_run=run, run=answered))


def _read_run(
    location: Location, run: str | None, pattern: str | None, wanted: tuple[str, ...] | None
) -> RunCurves:
    if is_snapshot(location):
        from parity_cli.readers.snapshot import read_snapshot

        return read_snapshot(location)
    if (file := case_metrics(location)) is not None:
        return _read_case(file, wanted)
    if _owes_metrics(location):
        next_step = "restore it, directly in the run's directory or under cases/runtime/"
        missing = EvidenceError(location, f"the run has no {METRICS}", next_step, code="missing")
        raise next(iter(recording_damage(location)), missing)
    from parity_cli.readers.curves import find_curves, read_curves

    scalars = read_curves(location, run=run, pattern=pattern, wanted=wanted)
    # A search may end at case evidence, deeper down or gzipped, whose hashes must still count.
    for source in find_curves(location) if location.is_dir() else ():
        if str(source.location) == scalars.label and _has_case_rows(source.location):
            case = _read_case(source.location, wanted)
            return replace(case, scalars=replace(case.scalars, run=scalars.run))
    if scalars.input_hashes:
        from parity_cli.readers.metrics import as_case

        return as_case(scalars)
    return RunCurves(scalars)


def _read_case(file: Location, wanted: tuple[str, ...] | None) -> RunCurves:
    from parity_cli.readers.metrics import read_metrics

    run = read_metrics(file, wanted)
    problems = [*recording_damage(file), *run.scalars.problems]
    return replace(run, scalars=replace(run.scalars, problems=problems))
