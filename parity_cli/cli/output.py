"""Sending a result to the terminal and to the report files."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from parity_cli.cli.flags import REPORTS
from parity_cli.model.atomic import write_atomically
from parity_cli.model.errors import UsageError
from parity_cli.model.report import Report

STANDARD_OUTPUT = "-"


def require_writable(flag: str, target: str, *inputs: str) -> None:
    """Refuse, before the work starts, a path that cannot be written or that is an input."""
    if target == STANDARD_OUTPUT:
        return
    path = Path(os.path.realpath(target))
    folder = next(parent for parent in (*path.parents, path) if os.path.exists(parent))
    if os.path.isdir(path) or target.endswith(os.sep):
        problem = "it is a directory"
    elif os.path.exists(target) and not os.path.isfile(target):
        return  # a device or a pipe
    elif any(os.path.realpath(given) == str(path) for given in inputs):
        problem = "it is an input, and evidence is never changed"
    elif not folder.is_dir():
        problem = f"{folder} is not a directory"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        problem = "it is read-only"
    else:
        from tempfile import TemporaryFile

        try:
            with TemporaryFile(dir=folder):
                return
        except OSError as error:
            problem = f"{folder}: {error.strerror}"
    raise UsageError(f"{flag} cannot write {target!r}: {problem}. Choose another path.")


def write_output(target: str, content: bytes) -> None:
    if target == STANDARD_OUTPUT:
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(content)
            sys.stdout.flush()
        return
    try:
        if _is_step_summary(target):  # earlier commands of the CI step have written to it
            with open(target, "ab") as summary:
                summary.write(content)
        else:
            write_atomically(target, content)
    except OSError as error:
        raise UsageError(f"Cannot write {target!r}: {error.strerror}.") from error


def _is_step_summary(target: str) -> bool:
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(summary) and os.path.realpath(summary or "") == os.path.realpath(target)


def deliver(produce: Callable[[], Report], flags: dict[str, Any], *inputs: str) -> int:
    """Check the report paths, produce the report, write it out, and return its exit code."""
    from parity_cli.reports.formats import render

    targets = {flag.name: flags[flag.name] for flag in REPORTS if flags.get(flag.name) is not None}
    if len(set(targets.values())) < len(targets):
        raise UsageError("Two reports cannot go to the same place. Give each its own file.")
    read = [*inputs, *filter(None, map(flags.get, ("policy", "noise", "gates")))]
    for name, target in targets.items():
        require_writable(f"--{name}", target, *read, *(flags.get("control") or ()))
    report = produce()
    for name, target in targets.items():
        write_output(target, render(report, name))
    if STANDARD_OUTPUT not in targets.values():
        from parity_cli.reports.terminal import print_report

        with suppress(BrokenPipeError):
            print_report(report, verbose=bool(flags.get("verbose")))
    return report.exit_code
