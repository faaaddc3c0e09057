"""Whether all that each side declares, and all that the user demands, was compared."""

import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.declared import Declared
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.report import CheckResult, conclude, joined
from parity_cli.model.sides import SIDES
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.timeline import Timeline

if TYPE_CHECKING:
    from parity_cli.model.run_curves import Steps

# Options that ask for something, on any command. Without it there is no PASS.
DEMANDS = ("gates", "require_inputs", "metric", "run")


class Extent(Struct, frozen=True, kw_only=True):
    """What a check found on one side, in that side's own numbering."""

    steps: "Steps | None" = None  # sorted; only of evidence that has a row for every step
    ranks: Collection[int] = ()


class Coverage(Struct, frozen=True):
    declared: tuple[Declared, Declared]
    timeline: Timeline

    def verified(self, result: CheckResult, found: tuple[Extent, Extent] | None) -> CheckResult:
        """The result, which stays a PASS only if nothing that was declared is missing."""
        if result.verdict is not Verdict.PASS or not result.gated:
            return result
        findings = [unreadable(error) for side in self.declared for error in side.damage]
        if found and not findings:
            findings = self.lost(found)
        return with_findings(result, findings)

    def lost(self, found: tuple[Extent, Extent]) -> list[Finding]:
        sides = zip(SIDES, self.declared, found, strict=True)
        steps = [finding for side in sides for finding in lost_steps(*side, self.timeline)]
        return [*steps, *self._lost_ranks(found)]

    def _lost_ranks(self, found: tuple[Extent, Extent]) -> Iterator[Finding]:
        """Some writers leave only rank 0's file, so the other side tells which ranks write."""
        sides = list(
            zip(SIDES, self.declared, (set(extent.ranks) for extent in found), strict=True)
        )
        for (role, declared, own), (_, theirs, other) in zip(sides, sides[::-1], strict=True):
            size = max(declared.ranks, max(own, default=-1) + 1)
            every_rank_writes = len(other) == theirs.ranks > 1
            owed = range(size) if every_rank_writes else (rank for rank in other if rank < size)
            # Several writers are evenly spaced, as the first ranks of pipeline stages are.
            spaced = range(0, size, math.gcd(*own)) if len(own) > 1 and size <= 2**20 else ()
            if own and (lost := sorted({*owed, *spaced} - own)):
                message = f"the {role} ran on {count(size, 'rank')}, and lacks rank {some(lost)}"
                yield blocked("missing_rank", message, "restore that rank's file", rank=lost[0])


def with_findings(result: CheckResult, findings: list[Finding]) -> CheckResult:
    if not findings:
        return result
    whole = joined([result, conclude(result.name, findings, compared=0)])
    return replace(whole, unit=result.unit)


def lost_steps(
    role: str, declared: Declared, extent: Extent, timeline: Timeline
) -> Iterator[Finding]:
    if extent.steps is None or not len(extent.steps):
        return
    offset = timeline.offset_of(role)
    first, last = declared.owed_steps(int(extent.steps[0]))
    if last is None:
        return
    owed = timeline.span.starting_at(first + offset).ending_at(last + offset)
    if (step := owed.first_absent(extent.steps + offset)) is not None:
        message = f"the {role} has no step {step - offset}, but {declared.source} counts {last:,}"
        advice = "restore the whole file, or choose a range with --steps"
        yield blocked("missing_steps", message, advice, step=step)
