"""Which steps of two runs pair, given a range, an offset and a resume, and which are missing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from parity_cli.model.steps import StepRange


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Steps are numbered as the baseline numbers them, once `offset` has moved the candidate's."""

    span: StepRange = field(default_factory=StepRange)  # --steps
    offset: int = 0  # --step-offset
    resume: bool = False
    restored: int | None = None  # the step of the checkpoint that the candidate says it loaded

    def offset_of(self, role: str) -> int:
        return self.offset if role == "candidate" else 0

    def counted(self, first_of_candidate: int | None) -> StepRange:
        """The steps that both runs owe. A resumed run owes every one after its checkpoint."""
        if not self.resume or first_of_candidate is None:
            return self.span
        loaded = first_of_candidate if self.restored is None else self.restored + 1
        return self.span.starting_at(min(first_of_candidate, loaded))

    def lacking(
        self, baseline: Collection[int], candidate: Collection[int]
    ) -> dict[str, list[int]]:
        """For each side, the counted steps that only the other has."""
        counted = self.counted(min(candidate, default=None))
        ours, theirs = (
            {step for step in side if step in counted} for side in (baseline, candidate)
        )
        return {"candidate": sorted(ours - theirs), "baseline": sorted(theirs - ours)}

    def notes(self) -> Iterator[str]:
        if self.span != StepRange():
            yield f"only steps {self.span} were compared (--steps)"
        if self.offset:
            yield f"the candidate's steps were moved by {self.offset:+} (--step-offset)"
