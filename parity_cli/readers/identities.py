"""The fields of a metrics row that identify a step's inputs and random state."""

from collections.abc import Iterator

from parity_cli.model.recording import StepIdentity
from parity_cli.model.source import Location
from parity_cli.readers.json_text import read_rows
from parity_cli.readers.runs import case_metrics


def read_identities(location: Location) -> Iterator[StepIdentity]:
    """The readable rows. Reading the curves reports those that are damaged."""
    if (file := case_metrics(location)) is not None:
        for _, block in read_rows(file, StepIdentity, []):
            yield from block


def read_identity(location: Location, step: int) -> StepIdentity | None:
    """The last row of that step."""
    return {row.step: row for row in read_identities(location) if row.step == step}.get(step)
