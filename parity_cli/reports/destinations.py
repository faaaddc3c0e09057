"""Where output goes: checked before the work starts, and written whole."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from parity_cli.model.atomic import atomic_writer
from parity_cli.model.errors import UsageError
from parity_cli.model.report import Report
from parity_cli.reports.formats import OPENING_BYTES, is_report, render

STANDARD_OUTPUT = "-"
_STEP_SUMMARY_BYTES = 1 << 20  # GitHub drops a larger summary


def is_standard_output(target: str) -> bool:
    return target in (STANDARD_OUTPUT, "/dev/stdout")


def require_writable(flag: str, target: str, *inputs: str) -> None:
    """Refuse, before the work starts, a path that cannot be written or that is an input."""
    if not is_standard_output(target) and (problem := _obstacle(target, inputs)):
        raise _refusal(flag, target, problem)


def _refusal(flag: str, target: str, problem: str) -> UsageError:
    return UsageError(f"{flag} cannot write {target!r}: {problem}. Choose another path.")


def _obstacle(target: str, inputs: tuple[str, ...]) -> str | None:
    path = Path(os.path.realpath(target))
    folder = next(parent for parent in (*path.parents, path) if os.path.exists(parent))
    if os.path.isdir(path) or target.endswith(os.sep):
        return "it is a directory"
    if os.path.exists(target) and not os.path.isfile(target):
        return None  # a device or a pipe
    if any(os.path.realpath(given) == str(path) for given in inputs):
        return "it is an input, and evidence is never changed"
    if not folder.is_dir():
        return f"{folder} is not a directory"
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "it is read-only"
    from tempfile import TemporaryFile

    try:
        with suppress(FileNotFoundError):
            path.stat()  # fails on a name that is too long, or a loop of links
        with TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return f"{error.strerror} (in {folder})"


def require_report_targets(targets: Mapping[str, str], *inputs: str) -> None:
    """`targets` maps each format to its path."""
    discard_earlier_reports(targets.values(), inputs)
    places = [
        STANDARD_OUTPUT if is_standard_output(target) else os.path.realpath(target)
        for target in targets.values()
        if target != os.devnull
    ]
    if len(set(places)) < len(places):
        raise UsageError("Two reports cannot go to the same place. Give each its own file.")
    for format, target in targets.items():
        require_writable(f"--{format}", target, *inputs)
        if _belongs_to_a_run(target, inputs):
            problem = "it belongs to a run that is compared, and evidence is never changed"
            raise _refusal(f"--{format}", target, problem)


def _belongs_to_a_run(target: str, inputs: tuple[str, ...]) -> bool:
    """Whether a file lies within an input directory, and is not an earlier report."""
    if is_standard_output(target) or _is_step_summary(target) or not os.path.isfile(target):
        return False
    path = Path(os.path.realpath(target))
    if not any(path.is_relative_to(os.path.realpath(given)) for given in inputs):
        return False
    return bool(path.stat().st_size) and not _is_report(path)


def _is_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as existing:
        return is_report(existing.read(OPENING_BYTES))
    return False


def discard_earlier_reports(targets: Iterable[str], inputs: Iterable[str]) -> None:
    """Done first, so that however this run ends, an earlier verdict is not taken for its own."""
    kept = {os.path.realpath("/dev/stdin" if given == "-" else given) for given in inputs}
    for target in targets:
        path = Path(os.path.realpath(target))
        if is_standard_output(target) or _is_step_summary(target) or str(path) in kept:
            continue
        if os.path.isfile(path) and os.access(path, os.W_OK) and _is_report(path):
            try:
                path.unlink()
            except OSError:  # its folder is read-only
                with suppress(OSError):
                    path.write_bytes(b"")


def write_reports(report: Report, targets: Mapping[str, str]) -> None:
    for format, target in targets.items():
        if format == "markdown" and _is_step_summary(target):
            write_output(target, _summary_addition(report, target))
        elif format == "json":
            from parity_cli.reports.json_report import json_parts

            write_output(target, json_parts(report))
        else:
            write_output(target, render(report, format))


def _summary_addition(report: Report, summary: str) -> bytes:
    from parity_cli.reports.markdown import COMMENT_BYTES, render_markdown

    used = os.path.getsize(summary) if os.path.exists(summary) else 0
    gap = "\n\n" if used else ""
    room = _STEP_SUMMARY_BYTES - used - len(gap) - 1
    return (gap + render_markdown(report, most_bytes=min(room, COMMENT_BYTES))).encode()


def write_output(target: str, content: bytes | Iterable[bytes]) -> None:
    parts = [content] if isinstance(content, bytes) else content
    try:
        if is_standard_output(target):
            with suppress(BrokenPipeError):
                sys.stdout.flush()
                sys.stdout.buffer.writelines(parts)
                sys.stdout.flush()
        elif _is_step_summary(target):  # earlier commands of the CI step have written to it
            with open(target, "ab") as summary:
                summary.writelines(parts)
        else:
            with atomic_writer(target) as stream:
                stream.writelines(parts)
    except OSError as error:
        raise UsageError(f"Cannot write {target!r}: {error.strerror}.") from error


def _is_step_summary(target: str) -> bool:
    summary = os.environ.get("GITHUB_STEP_SUMMARY", "")
    return bool(summary) and os.path.realpath(summary) == os.path.realpath(target)
