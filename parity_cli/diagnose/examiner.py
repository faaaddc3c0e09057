"""The questions that diagnosis puts to each kind of evidence."""

from collections.abc import Iterable
from dataclasses import dataclass

from parity_cli.checks.job import Outcome
from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place
from parity_cli.model.report import Cause, Divergence


@dataclass(frozen=True)
class Difference:
    """A finding which shows that the runs part, and the check that made it."""

    finding: Finding
    check: Outcome
    examiner: "Examiner"


class Examiner:
    """A kind of evidence overrides the answers that it knows better."""

    parts_runs = True  # False: its findings say nothing of what the runs compute
    is_timed = True  # False: it is the first divergence only if nothing else differs
    has_whole_tensors = False
    has_only_summaries = False  # so other evidence of the same stage may say more

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    def opens_its_stage(self, found: Finding) -> bool:
        """Whether it comes before all that other checks see in the same stage."""
        return False

    def causes(self, found: Finding) -> Iterable[Cause]:
        """Of one of its own findings."""
        return ()

    def lasting_causes(self, first: Difference) -> Iterable[Cause]:
        """What it still shows of an earlier fault that nothing has explained."""
        return ()

    def is_faint(self, found: Finding) -> bool:
        """Whether the difference is small enough to be rounding, with the fault coming later."""
        return False

    def is_witness(self, found: Finding, first: Difference, *, faint: bool, leads: bool) -> bool:
        """Whether it is more than a consequence of `first`. `leads`: it is its check's earliest."""
        same_stage = found.moment[:2] == first.finding.moment[:2]
        return leads and (faint or (first.examiner.has_only_summaries and same_stage))

    def agreements(self, first: Place) -> Iterable[Place]:
        """Places that were compared and agreed, among them the latest before `first`."""
        return ()

    def reading(self, first: Place) -> str | None:
        """Where to look, if that is not the place that differs."""
        return None

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        """None where the evidence already names the place, or a cause leaves nothing to narrow."""
        return None


class Untimed(Examiner):
    is_timed = False


class Unrelated(Untimed):
    parts_runs = False
