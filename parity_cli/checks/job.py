"""One comparison in progress, and what each kind of evidence must offer to take part."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from parity_cli.model.examined import Examined
from parity_cli.model.report import CheckResult
from parity_cli.model.source import Location
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

if TYPE_CHECKING:
    from parity_cli.noise.record import Calibration

Loaded = TypeVar("Loaded")


@dataclass
class Side:
    """A run's directory or file. It keeps what was read, so a baseline is read once."""

    location: Location
    _loaded: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def load(self, read: Callable[..., Loaded], *arguments: Hashable) -> Loaded:
        """`read(location, *arguments)`, called at most once."""
        key = (read, *arguments)
        if key not in self._loaded:
            self._loaded[key] = read(self.location, *arguments)
        return cast(Loaded, self._loaded[key])


@dataclass(frozen=True, kw_only=True)
class Job:
    baseline: Side
    candidate: Side
    options: Options
    terms: Terms
    alone: bool  # one check was asked for by its own command, so it takes whatever it can read
    noise: "Calibration | None" = None


@dataclass(frozen=True)
class Outcome:
    result: CheckResult
    evidence: Examined | None = None  # what diagnosis may examine further
    inputs_part_at: int | None = None


class EvidenceKind(Protocol):
    """A module of `evidence/` that is named after its check."""

    def presence(self, job: Job) -> tuple[bool, bool]:
        """Whether the baseline and the candidate hold such evidence, readable or not."""

    def run(self, job: Job) -> Outcome:
        """Read, measure and judge. An EvidenceError makes the check BLOCKED."""

    def describe(self, side: Side, options: Options) -> dict[str, Any]:
        """This kind's keys of `parity inspect`; empty where the side has none."""
