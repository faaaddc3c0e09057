"""Everything that diagnosis may look at."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from parity_cli.model.finding import Finding
from parity_cli.model.report import CheckResult
from parity_cli.model.verdict import Verdict

if TYPE_CHECKING:
    from parity_cli.checks.tensors.evidence import ComparedPair
    from parity_cli.model.configs import Config
    from parity_cli.model.probes import ProbeKey, ProbeSet
    from parity_cli.model.recording import Recording, StepIdentity
    from parity_cli.model.run_curves import CurveEvidence

# Of two checks that see a difference in one stage of one step, the earlier here places it better.
TIMED_CHECKS = ("batches", "ops", "probes", "tensors", "checkpoints", "curves")
UNTIMED_CHECKS = ("configs", "performance")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The results of the checks, and what they read. A pair is (baseline, candidate)."""

    results: dict[str, CheckResult]
    curves: CurveEvidence | None = None
    probes: tuple[ProbeSet, ProbeSet] | None = None
    tensors: list[ComparedPair] = field(default_factory=list)  # of every check, in order of time
    configs: list[tuple[Config, Config]] = field(default_factory=list)
    resume: bool = False
    calibrated: bool = False  # so a difference that was reported is not rounding
    # Reads a step's metrics rows again, for the fields that no check compares.
    identities: Callable[[int], tuple[StepIdentity | None, StepIdentity | None]]

    @property
    def recordings(self) -> tuple[Recording, Recording] | None:
        baseline, candidate = (run.recording for run in self.probes) if self.probes else (None,) * 2
        return (baseline, candidate) if baseline and candidate else None

    def probes_line_up(self, key: ProbeKey) -> bool:
        """Whether both runs have that probe, with elements that could be compared."""
        if self.probes is None or not all(key in run.probes for run in self.probes):
            return False
        ours, theirs = (run.probes[key][0].content for run in self.probes)
        return isinstance(ours, dict) or isinstance(theirs, dict) or ours.lines_up_with(theirs)

    def first_steps(self) -> tuple[int, int] | None:
        """Where each run's evidence starts."""
        if self.curves is not None:
            baseline, candidate = (
                [int(curve.steps[0]) for curve in run.scalars.curves.values() if len(curve.steps)]
                for run in (self.curves.baseline, self.curves.candidate)
            )
            if baseline and candidate:
                return min(baseline), min(candidate)
        if self.probes and all(run.probes for run in self.probes):
            return min(self.probes[0].steps), min(self.probes[1].steps)
        return None


@dataclass(frozen=True)
class Difference:
    """A finding which shows that the runs part, and the check that made it."""

    check: str
    finding: Finding


def shows_difference(finding: Finding) -> bool:
    """Other batches only block a verdict, but they are where the runs part."""
    return finding.verdict is Verdict.FAIL or finding.code == "inputs_differ"


def differences(results: dict[str, CheckResult]) -> Iterator[Difference]:
    for check, result in results.items():
        if check != "performance":
            yield from (Difference(check, f) for f in result.findings if shows_difference(f))
