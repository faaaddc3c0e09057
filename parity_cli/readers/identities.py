"""The fields of a metrics row that identify a step's inputs and random state."""

from parity_cli.model.errors import EvidenceError
from parity_cli.model.recording import StepIdentity
from parity_cli.model.source import Location
from parity_cli.readers.json_text import read_rows
from parity_cli.readers.runs import case_metrics


def read_identity(location: Location, step: int) -> StepIdentity | None:
    """The last readable row of that step. The curves check reports those that are damaged."""
    file = case_metrics(location)
    if file is None:
        return None
    problems: list[EvidenceError] = []
    rows = (row for _, block in read_rows(file, StepIdentity, problems) for row in block)
    return {row.step: row for row in rows if row.step == step}.get(step)
