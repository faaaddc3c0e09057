"""The verdict on two runs' op traces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from parity_cli.checks.ops import findings as wording
from parity_cli.checks.ops.align import align
from parity_cli.checks.ops.outline import Outline, selection
from parity_cli.checks.ops.scan import Event, Scan
from parity_cli.checks.ops.values import ValueJudge
from parity_cli.checks.wording import MEASURE_NOISE, TOO_WIDE, gap_size, passing_bounds
from parity_cli.model.errors import EvidenceError
from parity_cli.model.exhibits import OperatorContext
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.ops import OpEvidence, OpTrace
from parity_cli.model.place import Place
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.terms import Terms

_SAME_RECORDING = "record both runs in the same way"
_MOST_CONTEXTS = 24


def compare_traces(
    pairs: Mapping[int, tuple[OpTrace, OpTrace]], terms: Terms, earlier: Sequence[Finding] = ()
) -> tuple[CheckResult, OpEvidence]:
    """Compare each rank's baseline and candidate. `earlier` holds what pairing them found."""
    comparison = _Comparison(terms, ValueJudge(terms), list(earlier))
    for rank, (baseline, candidate) in sorted(pairs.items()):
        comparison.add_rank(rank, baseline, candidate)
    return comparison.result(), comparison.evidence


@dataclass
class _Comparison:
    terms: Terms
    judge: ValueJudge
    obstacles: list[Finding]
    scans: list[Scan] = field(default_factory=list)
    not_checked: dict[NotChecked, None] = field(default_factory=dict)
    evidence: OpEvidence = field(default_factory=lambda: OpEvidence([]))

    def add_rank(self, rank: int, *traces: OpTrace) -> None:
        if mismatch := _recorded_differently(*traces):
            self.obstacles.append(blocked("incomparable", mismatch, _SAME_RECORDING, rank=rank))
            return
        policy = self.terms.policy.ops
        selects = selection(self.terms)
        baseline, candidate = (Outline(trace, selects) for trace in traces)
        scan = Scan(rank, self.judge, policy.allow_structure, policy.context)
        self.scans.append(scan)
        self.obstacles += map(unreadable, (*baseline.problems, *candidate.problems))
        self.obstacles += self._lone_steps(rank, baseline, candidate)
        try:
            _scan_shared_steps(scan, baseline, candidate)
        except EvidenceError as error:
            self.obstacles.append(unreadable(error))
        self.obstacles += _weak_evidence(scan, baseline, candidate)
        self.not_checked |= dict.fromkeys(_left_out(scan, baseline, candidate))

    def _lone_steps(self, rank: int, baseline: Outline, candidate: Outline) -> Iterator[Finding]:
        lacking = self.terms.timeline.lacking(baseline.steps, candidate.steps)
        for role, other, theirs in (
            ("baseline", "candidate", candidate),
            ("candidate", "baseline", baseline),
        ):
            if lone := [step for step in lacking[other] if not theirs.is_cut_in(step)]:
                message = f"only the {role} has operators for step {some(lone)} of rank {rank}"
                next_step = "record the same steps in both runs"
                yield blocked("missing_steps", message, next_step, step=lone[0], rank=rank)

    def result(self) -> CheckResult:
        differences: list[Finding] = []
        notes: list[str] = []
        contexts: list[tuple[tuple[bool, int, int], OperatorContext]] = []
        for scan in self.scans:
            for event, seen in scan.sightings.items():
                counts = wording.is_difference(event, seen, allow_structure=scan.allow_structure)
                if counts:
                    differences.append(self._qualified(wording.finding(event, seen, scan)))
                    if (pair := seen.mismatch) and event not in (Event.STRUCTURE, Event.NON_FINITE):
                        self.evidence.mismatches.append(
                            (differences[-1], pair.baseline, pair.candidate)
                        )
                else:
                    notes.append(wording.note(event, seen, scan))
                when = not counts, seen.row.entry.step, seen.row.order
                contexts.append((when, wording.context(event, seen, scan.rank)))
        contexts.sort(key=lambda item: item[0])
        differences = wording.in_order_of_execution(differences)
        self._require_rules_used()
        return conclude(
            "ops",
            [*differences, *self.obstacles],
            compared=sum(scan.compared for scan in self.scans),
            unit="operators",
            limits=list(self.judge.limits),
            notes=notes,
            not_checked=list(self.not_checked),
            last_agreed=self._last_agreed(differences[0]) if differences else None,
            operators=[context for _, context in contexts[:_MOST_CONTEXTS]],
        )

    def _last_agreed(self, first: Finding) -> Place | None:
        scan = next(scan for scan in self.scans if scan.rank == first.rank)
        row = scan.last_agreed
        if row is None or row.order > (first.order or 0):
            return None
        return wording.place_of(row, scan.rank)

    def _qualified(self, found: Finding) -> Finding:
        if len(self.scans) > 1:
            found = replace(found, message=f"{found.message}, on rank {found.rank}")
        if self.terms.after_inputs_part(found.step):
            step = self.terms.inputs_part_at
            found.details["next"] = f"give both runs the same inputs; they part at step {step}"
            return replace(found, verdict=Verdict.BLOCKED, code="drift_after_inputs")
        judge = self.judge
        if "limit" in found.details and judge.bounds_would_pass and self.terms.noise is None:
            advice = found.details.pop("next", MEASURE_NOISE)
            size = judge.passing_rtol
            found.details["size"] = f"the largest gap of the trace is {gap_size(size)}"
            if passing := passing_bounds(rtol=size, atol=judge.passing_atol, size=size):
                found.details["passes"] = f"the paired values, with {passing}"
            elif size:
                found.details["passes"] = TOO_WIDE
            found.details["next"] = advice
        return found

    def _require_rules_used(self) -> None:
        if self.terms.quick is None and not self.obstacles:
            self.judge.require_rules_used()


def _recorded_differently(baseline: OpTrace, candidate: OpTrace) -> str | None:
    for setting in ("digest", "modules"):
        ours, theirs = getattr(baseline.header, setting), getattr(candidate.header, setting)
        if ours != theirs:
            return (
                f"{baseline.label} was recorded with {setting}={ours!r}, "
                f"and {candidate.label} with {theirs!r}"
            )
    return None


def _scan_shared_steps(scan: Scan, baseline: Outline, candidate: Outline) -> None:
    steps = baseline.steps.keys() & candidate.steps.keys()
    ours, theirs = baseline.entries(steps), candidate.entries(steps)
    for step in sorted(steps):
        first, second = baseline.steps[step], candidate.steps[step]
        baseline_cut, candidate_cut = baseline.is_cut_in(step), candidate.is_cut_in(step)
        # Calls past the point where the other side was cut off prove nothing.
        baseline_left, candidate_left = len(first.keys), len(second.keys)
        for b, c in align(first.keys, second.keys, first.likeness(second)):
            if b is not None and c is not None:
                scan.paired(next(ours), next(theirs))
            elif b is not None:
                entry = next(ours)
                if candidate_left or not candidate_cut:
                    scan.unpaired(entry, "baseline_only")
            else:
                entry = next(theirs)
                if baseline_left or not baseline_cut:
                    scan.unpaired(entry, "candidate_only")
            baseline_left -= b is not None
            candidate_left -= c is not None
        scan.end_step(first.shared_state(second), cut=baseline_cut or candidate_cut)


def _weak_evidence(scan: Scan, baseline: Outline, candidate: Outline) -> Iterator[Finding]:
    bare = [side.trace.label for side in (baseline, candidate) if side.steps and not side.measured]
    for label in bare:
        yield blocked(
            "no_digests",
            f"{label} has no digests, so its values cannot be compared",
            "record it with record_ops, or run DebugMode under parity_cli.capture.log_digests",
            file=label,
            rank=scan.rank,
        )
    if (entry := scan.first_unproven) and not bare:
        yield blocked(
            "unproven",
            f"{count(scan.unproven, 'operator')} of rank {scan.rank} cannot be shown to agree, "
            f"from {entry.full_name} on: their outputs were not read, or have only a hash that "
            "may be blind to sign and order",
            "run DebugMode under parity_cli.capture.log_digests, or leave them out with --ignore; "
            "`trust_hashes = true` under [ops] accepts equal hashes",
            step=entry.step,
            stage=entry.phase,
            name=entry.full_name,
            rank=scan.rank,
        )


def _left_out(scan: Scan, baseline: Outline, candidate: Outline) -> Iterator[NotChecked]:
    for hidden in (*baseline.hidden, *candidate.hidden):
        yield NotChecked(f"operators inside {hidden}", "only their inputs and outputs are seen")
    if modules := baseline.trace.header.modules:
        yield NotChecked(f"operators outside {some(modules)}", "not recorded")
    or_noise = ", or only noise" if scan.judge.uses_noise else ""
    unpaired = scan.statuses["baseline_only"] + scan.statuses["candidate_only"]
    for number, noun, reason in (
        (max(baseline.left_out, candidate.left_out), "operator", "ignored"),
        (scan.undefined, "operator", "the output is uninitialised memory" + or_noise),
        (unpaired * scan.allow_structure, "operator", "on one side only"),
        (
            scan.leftovers.unverified,
            "result",
            "no paired operator reads it, and the other side lacks it",
        ),
    ):
        if number:
            yield NotChecked(f"{count(number, noun)} of rank {scan.rank}", reason)
