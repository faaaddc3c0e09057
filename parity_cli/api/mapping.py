"""`parity map`: the rules that pair two checkpoints, for review and for CI."""

import os
from dataclasses import dataclass
from typing import Any

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.report import Report
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.reports.destinations import write_output


@dataclass(frozen=True)
class FoundMap:
    text: str  # the map file
    report: Report  # of the comparison under it


def map(
    baseline: Argument,
    candidate: Argument,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> FoundMap:
    """Find the map between two checkpoints, compare them by it, and write it to `output`.

    Takes the options of `compare_checkpoints`. Raises EvidenceError where nothing pairs.
    """
    from parity_cli.api.commands import COMMANDS
    from parity_cli.terms.maps.files import AUTO

    sides = [str(locate(side, "checkpoint")) for side in (baseline, candidate)]
    if output is not None and os.path.realpath(output) in [os.path.realpath(s) for s in sides]:
        raise UsageError(f"{os.fspath(output)} is one of the checkpoints. Choose another path.")
    report = COMMANDS["checkpoints"](baseline, candidate, **{"map": AUTO, **options})
    text = next((check.data["map"] for check in report.checks if "map" in check.data), None)
    if not isinstance(text, str):
        why = next((found for check in report.checks for found in check.findings), None)
        raise EvidenceError(
            " and ".join(sides),
            "no tensors pair" + (f" ({why.message})" if why else ""),
            (why and why.details.get("next")) or "check that both hold the same model",
            code="missing",
        )
    if output is not None:
        write_output(os.fspath(output), text.encode())
    return FoundMap(text, report)
