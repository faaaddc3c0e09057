"""The records that pass from pairing to judging, and on to diagnosis."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from parity_cli.model.examined import Examined
from parity_cli.model.exhibits import TensorRow
from parity_cli.model.place import Place
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.numerics.request import Measured
from parity_cli.numerics.results import Figure, Results

if TYPE_CHECKING:
    from parity_cli.terms.maps.links import Link


class SetPair(Struct, frozen=True):
    """Two tensor files or checkpoints that stand against each other."""

    baseline: TensorSet
    candidate: TensorSet
    # The baseline's path in its side; empty for the weights, or a side that is a file.
    file: str = ""
    saved_state: bool = False  # weights and optimizer state, as opposed to a trace

    @property
    def step(self) -> int | None:
        return self.candidate.step if self.baseline.step is None else self.baseline.step


class Pair(Struct, frozen=True, kw_only=True, gc=False):
    """Two tensors under one name, after renames and transforms. Their shapes may differ."""

    name: str
    place: Place
    baseline: StoredTensor
    candidate: StoredTensor
    baseline_name: str  # as the files spell them
    candidate_name: str
    sets: SetPair
    is_number: bool = False  # a Python float of both files, held as a tensor so as to be judged
    link: "Link | None" = None  # how a map paired them


class ComparedPair(Struct, frozen=True, gc=False):
    pair: Pair
    row: TensorRow
    results: Results  # of all pairs
    number: int  # among those

    @property
    def is_measured(self) -> bool:
        """False where the shapes differ or the bytes could not be read."""
        return self.row.differing is not None

    @property
    def measured(self) -> Measured | None:
        """It may be built on each call, so a search among all pairs asks for a `figure`."""
        result = self.results[self.number]
        return result if self.is_measured and isinstance(result, Measured) else None

    def figure(self, name: Figure) -> float:
        return self.results.column(name)[self.number]


@dataclass(frozen=True)
class TensorEvidence(Examined):
    """`Outcome.evidence` of the checks on whole tensors. `pairs` is in order of time."""

    sets: list[SetPair] = field(default_factory=list)
    pairs: list[ComparedPair] = field(default_factory=list)

    def baseline_files(self) -> dict[str, TensorSet]:
        return {pair.file: pair.baseline for pair in self.sets}
