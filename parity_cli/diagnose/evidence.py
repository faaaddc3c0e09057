"""Everything that diagnosis may look at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from parity_cli.checks.job import Job, Outcome
from parity_cli.checks.tensors.evidence import ComparedPair, TensorEvidence
from parity_cli.model.examined import Examined
from parity_cli.model.finding import Finding
from parity_cli.model.place import Stage
from parity_cli.model.probes import ProbeEvidence, ProbeKey, ProbeSet
from parity_cli.model.recording import Recording, StepIdentity
from parity_cli.model.report import CheckResult
from parity_cli.model.run_curves import CurveEvidence
from parity_cli.readers.identities import read_identity

SAVED = (None, Stage.CHECKPOINT)  # the stages of tensors that have no place within a step

Record = TypeVar("Record", bound=Examined)


@dataclass(frozen=True)
class Evidence:
    """The results of the checks, and what they read. A pair is (baseline, candidate)."""

    job: Job
    checks: Sequence[Outcome]

    def find(self, kind: type[Record]) -> Record | None:
        return next((c.evidence for c in self.checks if isinstance(c.evidence, kind)), None)

    def result_on(self, kind: type[Examined]) -> CheckResult | None:
        return next((c.result for c in self.checks if isinstance(c.evidence, kind)), None)

    @property
    def findings(self) -> Iterator[Finding]:
        return (found for check in self.checks for found in check.result.findings)

    @cached_property
    def tensors(self) -> list[ComparedPair]:
        """Of every check, in order of time."""
        sets = [c.evidence for c in self.checks if isinstance(c.evidence, TensorEvidence)]
        if not (pairs := [item for found in sets for item in found.pairs]):
            return []
        from parity_cli.diagnose.fetch_limit import with_fetch_limit

        if len(sets) > 1:
            pairs.sort(key=lambda item: item.pair.place.moment)
        return with_fetch_limit(pairs)

    @cached_property
    def curves(self) -> CurveEvidence | None:
        return self.find(CurveEvidence)

    @cached_property
    def probes(self) -> tuple[ProbeSet, ProbeSet] | None:
        found = self.find(ProbeEvidence)
        return (found.baseline, found.candidate) if found else None

    @property
    def recordings(self) -> tuple[Recording, Recording] | None:
        baseline, candidate = (run.recording for run in self.probes) if self.probes else (None,) * 2
        return (baseline, candidate) if baseline and candidate else None

    def identities(self, step: int) -> tuple[StepIdentity | None, StepIdentity | None]:
        """Reads a step's metrics rows again, for the fields that no check compares."""
        theirs = self.job.candidate.load(read_identity, step - self.job.options.step_offset)
        return self.job.baseline.load(read_identity, step), theirs

    def probed(self, step: int | None, stage: str) -> bool:
        keys = self.probes[0].keys_at(step) if self.probes and step is not None else ()
        return any(self.probes_line_up(key) for key in keys if key[1] == stage)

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
