"""The curves check, for case evidence and for other tools' logs alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from parity_cli.checks.curves import missing_steps, seam
from parity_cli.checks.curves.alignment import align, with_steps
from parity_cli.checks.curves.inputs import InputDoubt, check_inputs
from parity_cli.checks.curves.judging import Judged, judge
from parity_cli.checks.curves.passing import with_passing_bounds
from parity_cli.checks.curves.plot import plots
from parity_cli.checks.curves.progress import ends_early, skipped_in_one_log
from parity_cli.checks.curves.repeats import judge_repeats
from parity_cli.checks.curves.request import Pair, Remarks, Request, are_cases
from parity_cli.checks.curves.selection import select_pairs
from parity_cli.checks.curves.summary import (
    compared_steps,
    examples,
    last_agreed,
    limit_lines,
    reading_notes,
    scope_notes,
)
from parity_cli.checks.curves.values import missing_values, non_finite, skipped_by_one
from parity_cli.model.finding import blocked, unreadable
from parity_cli.model.report import CheckResult, conclude
from parity_cli.model.run_curves import SKIPPED, AlignedCurve, CurveEvidence, RunCurves, Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.terms.logging_intervals import Shortfall, log_shortfalls, row_shortfalls
from parity_cli.terms.steps import among, shifted
from parity_cli.terms.terms import Terms


def compare_curves(
    baseline: RunCurves, candidate: RunCurves, terms: Terms, request: Request
) -> tuple[CheckResult, CurveEvidence]:
    """FAIL on a gap beyond its limit, a non-finite value or a run of another length.

    Otherwise BLOCKED where evidence is damaged, missing or from other inputs. Otherwise PASS.
    """
    comparison = _Comparison((baseline, shifted(candidate, terms.timeline.offset)), terms, request)
    with np.errstate(all="ignore"):  # non-finite values are findings, not warnings
        return comparison.run()


@dataclass
class _Comparison:
    runs: tuple[RunCurves, RunCurves]
    terms: Terms
    request: Request
    remarks: Remarks = field(default_factory=Remarks)
    aligned: dict[str, AlignedCurve] = field(default_factory=dict)
    judged: dict[str, Judged] = field(default_factory=dict)

    @property
    def strict(self) -> bool:
        return are_cases(self.runs)

    def run(self) -> tuple[CheckResult, CurveEvidence]:
        remarks = self.remarks
        for run in self.runs:
            remarks.findings += map(unreadable, run.scalars.problems)
        doubt = self._check_rows()
        pairs = select_pairs(self.runs, self.request.metrics, self.terms, remarks)
        for pair in pairs:
            self._compare(pair, doubt)
        remarks.findings += seam.examine(pairs, self.terms.timeline)
        if not self.terms.ignores(SKIPPED):
            remarks.findings += skipped_in_one_log(self.runs, self.terms.timeline.span)
        return self._conclude(pairs, doubt), CurveEvidence(*self.runs, self.aligned, doubt.parts_at)

    def _conclude(self, pairs: list[Pair], doubt: InputDoubt) -> CheckResult:
        remarks, judged = self.remarks, list(self.judged.values())
        notes = [*examples(self.runs), *remarks.notes, *scope_notes(self.terms)]
        findings = list({(f.code, f.message): f for f in remarks.findings}.values())
        findings = with_passing_bounds(findings, judged, strict=self.strict)
        stepped = [curve.has_steps for one in judged for curve in one.pair.sides.values()]
        return conclude(
            "curves",
            findings,
            compared=compared_steps(judged),
            unit="steps" if any(stepped) or not stepped else "rows",
            limits=limit_lines(judged),
            notes=list(dict.fromkeys([*notes, *reading_notes(self.runs, pairs)])),
            not_checked=remarks.not_checked,
            last_agreed=last_agreed(judged, findings),
            curves=plots(self.aligned, self.judged, findings),
            data={
                "inputs_verified": doubt.verified,
                "keys": {p.name: {s: c.key for s, c in p.sides.items()} for p in pairs},
            },
        )

    def _span(self, candidate_steps: Steps) -> StepRange:
        """The steps that count. What precedes a resume does not."""
        rows = self.runs[1].rows
        steps = candidate_steps if rows is None else rows.steps
        return self.terms.timeline.counted(int(steps[0]) if len(steps) else None)

    def _check_rows(self) -> InputDoubt:
        """The rules on whole rows: that case evidence has each step, and the same batch in it."""
        span = self._span(np.empty(0, np.int64))
        baseline, candidate = (run.rows for run in self.runs)
        if baseline is not None and candidate is not None:
            whole = baseline.steps, candidate.steps
            baseline, candidate = span.clip_rows(baseline), span.clip_rows(candidate)
            if not (self.terms.resume and seam.follows(*whole)):
                self._report(row_shortfalls(baseline.steps, candidate.steps))
            self.remarks.findings += skipped_by_one(baseline, candidate)
        doubt = check_inputs(self.runs, self.request, span, self.remarks)
        known = [step for step in (doubt.parts_at, self.terms.inputs_part_at) if step is not None]
        return replace(doubt, parts_at=min(known, default=None))

    def _report(self, shortfalls: Iterable[Shortfall]) -> None:
        damaged = [side for side, run in zip(SIDES, self.runs, strict=True) if run.scalars.problems]
        for shortfall in shortfalls:
            if shortfall.side in damaged:  # the damage blocks, and may have taken these steps
                self.remarks.notes.append(str(shortfall))
            else:
                self.remarks.findings.append(
                    missing_steps.shortfall_finding(
                        shortfall, resume=self.terms.resume, strict=self.strict
                    )
                )

    def _compare(self, given: Pair, doubt: InputDoubt) -> None:
        remarks = self.remarks
        pair = with_steps(given, remarks, resume=self.terms.resume)
        span = self._span((pair or given).candidate.steps)
        remarks.findings += non_finite(pair or given, span)
        if pair is None:
            return
        absent = list(missing_values(pair, self.runs, span))
        remarks.findings += absent
        if not self._overlaps(pair, span):
            return
        curve = align(pair, span, remarks)
        if not self.strict and not (absent and any(run.rows for run in self.runs)):
            self._check_coverage(pair, span)
        if not len(curve.steps):
            return
        self.aligned[pair.name] = curve
        if judged := judge(curve, pair, self.terms, doubt, remarks, strict=self.strict):
            self.judged[pair.name] = judged
        elif pair.required and not any(found.name == pair.name for found in remarks.findings):
            message = f"no step of {pair.name} was held against a limit"
            next_step = "shorten curves.warmup_steps, or bound it with --rtol or a rule"
            remarks.findings.append(blocked("nothing_compared", message, next_step, name=pair.name))
        if more := judge_repeats(pair, span, self.terms, doubt, remarks, strict=self.strict):
            self.judged[f"{pair.name}, repeated"] = more

    def _overlaps(self, pair: Pair, span: StepRange) -> bool:
        baseline, candidate = (span.clip(curve).steps for curve in pair.sides.values())
        if among(baseline, candidate).any():
            return True
        if not pair.required:
            if len(pair.baseline.steps) and len(pair.candidate.steps):
                self.remarks.skip(pair.name, "no shared step")
        elif seam.has_seam(pair, self.terms.timeline):
            pass  # examined with the other curves
        elif all(len(curve.steps) for curve in pair.sides.values()) or not self.remarks.findings:
            self.remarks.findings.append(
                missing_steps.no_shared_step(pair, span, self.terms.timeline.offset)
            )
        return False

    def _check_coverage(self, pair: Pair, span: StepRange) -> None:
        ours, theirs = map(missing_steps.reached_steps, pair.sides.values())
        shortfalls = list(log_shortfalls(ours, theirs, span))
        if not pair.required:
            said = {found.message for found in self.remarks.findings}
            self.remarks.notes += [f"{pair.name}: {s}" for s in shortfalls if str(s) not in said]
        elif shortfalls:
            self._report(shortfalls)
            if not self.terms.resume:
                self.remarks.notes += missing_steps.shift_notes(pair, self.terms.timeline.offset)
        else:
            self.remarks.findings += ends_early(pair, span, resume=self.terms.resume)
            self.remarks.findings += missing_steps.too_few_shared(pair, span)
            self.remarks.notes += missing_steps.interval_notes(pair, span)
