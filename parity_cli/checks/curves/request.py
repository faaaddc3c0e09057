"""What a comparison of curves is asked to do, and what its parts report."""

from collections.abc import Iterable

from msgspec import Struct

from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding
from parity_cli.model.place import Stage
from parity_cli.model.report import NotChecked
from parity_cli.model.run_curves import STAGE_OF_ROLE, RunCurves
from parity_cli.model.sides import SIDES


class Request(Struct, frozen=True, kw_only=True):
    metrics: tuple[str, ...] = ()  # BASE[=CAND]
    require_inputs: bool = False
    assume_same_inputs: bool = False
    trust_inputs: bool = False


class Pair(Struct, frozen=True, kw_only=True):
    """The same scalar in both runs."""

    name: str
    role: str | None
    baseline: Curve
    candidate: Curve
    required: bool  # the loss, or a chosen metric
    ran_twice: str | None = None  # the side with a whole earlier pass that the other lacks

    @property
    def stage(self) -> Stage | None:
        return STAGE_OF_ROLE.get(self.role or "")

    @property
    def names(self) -> tuple[str, ...]:
        """Whatever a rule or an ignore may call it."""
        return (self.name, self.baseline.key, self.candidate.key, self.role or self.name)

    @property
    def sides(self) -> dict[str, Curve]:
        return dict(zip(SIDES, (self.baseline, self.candidate), strict=True))


class Remarks(Struct):
    findings: list[Finding] = []
    notes: list[str] = []
    not_checked: list[NotChecked] = []

    def skip(self, name: str, reason: str) -> None:
        self.not_checked.append(NotChecked(name, reason))


def are_cases(runs: Iterable[RunCurves]) -> bool:
    """Only between two cases is every field owed at every step."""
    return all(run.rows is not None for run in runs)
