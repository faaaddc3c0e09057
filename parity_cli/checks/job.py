"""One comparison in progress."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

from parity_cli.model.declared import Declared
from parity_cli.model.examined import Examined
from parity_cli.model.report import CheckResult
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case
from parity_cli.readers.declared import read_declared
from parity_cli.terms.coverage import Extent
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
    as_cases: bool = False  # the sides owe the evidence of cases, even if they lost their configs
    earlier: Mapping[str, "Outcome"] = field(default_factory=dict)  # of the checks that have run

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.baseline, self.candidate

    @property
    def of_cases(self) -> bool:
        return self.as_cases or any(side.load(is_case) for side in self.sides)

    @property
    def declared(self) -> tuple[Declared, Declared]:
        return self.baseline.load(read_declared), self.candidate.load(read_declared)

    @property
    def taken(self) -> set[Location]:
        """The files that earlier checks have claimed."""
        return {file for outcome in self.earlier.values() for file in outcome.took}

    def asked_by_policy(self, table: str, key: str) -> str | None:
        """For `CheckSpec.required`: a key of the policy that names evidence asks for it."""
        asks = getattr(getattr(self.terms.policy, table), key)
        return f"{table}.{key} of {self.terms.source} asks for it" if asks else None


@dataclass(frozen=True)
class Outcome:
    result: CheckResult
    evidence: Examined | None = None  # what diagnosis may examine further
    inputs_part_at: int | None = None
    found: tuple[Extent, Extent] | None = None  # to be held against what each side declares
    took: tuple[Location, ...] = ()  # files that later checks should leave alone
    unmet: tuple[str, ...] = ()  # demands that the check honours, and could not meet this time
