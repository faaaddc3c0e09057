"""One line of two aligned traces."""

from dataclasses import dataclass
from typing import Literal

from parity_cli.model.ops import Entry

OneSide = Literal["baseline_only", "candidate_only"]
Status = Literal["same", "close", "differs"] | OneSide


@dataclass(slots=True)
class Row:
    """Two paired calls, or a call of one side."""

    order: int
    entry: Entry  # the candidate's, where it has one
    baseline: Entry | None
    status: Status
