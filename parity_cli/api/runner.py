"""Choose the checks and run them in order. Their specs tell all that differs between them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from parity_cli.api.assembly import diagnosed
from parity_cli.checks.controls import attach_noise, run_against_noise
from parity_cli.checks.job import Job, Outcome
from parity_cli.checks.registry import CHECKS
from parity_cli.checks.spec import CheckSpec
from parity_cli.checks.steadiness import unless_changed
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import blocked
from parity_cli.model.report import CheckResult, NotChecked, Report, conclude, could_not_read
from parity_cli.model.sides import SIDES
from parity_cli.model.verdict import Verdict
from parity_cli.terms.coverage import DEMANDS, Coverage
from parity_cli.terms.options import flag_of
from parity_cli.terms.rule_use import RuleUse

# What the runs were given comes first: it decides what later drift means.
_REPORT_ORDER = sorted(CHECKS.values(), key=lambda spec: not spec.on_inputs)


def run_checks(job: Job, check: str | None = None) -> Report:
    for rule in job.terms.policy.rules:
        if rule.check and not CHECKS[rule.check].honours("rtol"):
            raise UsageError(f"{job.terms.rule_source(rule)}: {rule.check} take no rules.")
    job = _told(replace(job, terms=replace(job.terms, rule_use=RuleUse())), check)
    try:
        if job.options.envelope:
            from parity_cli.checks.curves.seeds import run_envelope

            outcomes, not_checked = run_envelope(job, check)
        else:
            job = attach_noise(job, check)
            outcomes, not_checked = _Run(job, check).all()
    except EvidenceError as error:
        outcomes, not_checked = {"noise": Outcome(could_not_read("noise", error))}, []
    failures = [failure for side in job.sides for failure in side.location.failures()]
    outcomes = unless_changed(outcomes, failures)
    if "probes" in outcomes and not all(
        o.result.verdict is Verdict.PASS for o in outcomes.values()
    ):
        from parity_cli.checks.probes.masks import unless_masks_differ

        outcomes = unless_masks_differ(outcomes)
    if job.terms.resume:
        from parity_cli.checks.checkpoints.unaligned import unless_steps_differ

        outcomes = unless_steps_differ(outcomes)
    if obstacle := _no_verdict(job, outcomes, failures):
        outcomes[obstacle.name] = Outcome(obstacle)
    return diagnosed(
        job,
        outcomes,
        baseline=str(job.baseline.location),
        candidate=str(job.candidate.location),
        topology=job.terms.topology,
        topology_source=job.terms.topology_source,
        not_checked=not_checked,
        notes=list(_notes(job, check)),
    )


def _told(job: Job, check: str | None) -> Job:
    """The job, with what one kind of evidence tells about the others."""
    wanted = {
        "topology": True,
        "restored_step": job.terms.resume,
        "inputs": check is None or CHECKS[check].follows_inputs,
    }
    for spec in CHECKS.values():
        if spec.tells and wanted[spec.tells]:
            with suppress(EvidenceError):  # that check reports it
                job = replace(job, terms=spec.evidence.tell(job))
    return job


class _Run:
    def __init__(self, job: Job, check: str | None) -> None:
        self.job, self.check = job, check
        self.outcomes: dict[str, Outcome] = {}
        self.left_out: dict[str, str] = {}  # check -> why

    def all(self) -> tuple[dict[str, Outcome], list[NotChecked]]:
        for spec in sorted(_REPORT_ORDER, key=lambda spec: bool(spec.needs) - spec.claims_files):
            self._consider(spec)
        for option in DEMANDS:
            if option in self.job.options.given:
                self._meet(option)
        names = [spec.name for spec in _REPORT_ORDER]
        return {name: self.outcomes[name] for name in names if name in self.outcomes}, [
            NotChecked(name, self.left_out[name])
            for name in names
            if name in self.left_out and name not in self.outcomes
        ]

    def _consider(self, spec: CheckSpec) -> None:
        name, only, skip = spec.name, self.job.options.only, self.job.options.skip
        if name == self.check:
            self._run(spec, alone=True)
        elif name in only:
            self._run(spec, required="--only asks for it", skipped=name in skip)
        elif self.check:
            if name in self.job.terms.policy.required:
                self.left_out[name] = f"another command, although {self._required(spec)}"
        elif name in skip or only:
            but = f", although {why}" if (why := self._required(spec)) else ""
            self.left_out[name] = f"left out by {'--skip' if name in skip else '--only'}{but}"
        else:
            self._run(spec, required=self._required(spec))

    def _required(self, spec: CheckSpec) -> str | None:
        """Why this check must have evidence."""
        if spec.name in self.job.terms.policy.required:
            return f"{self.job.terms.source} requires it"
        if spec.of_cases and self.job.of_cases:
            return "a case directory requires it"
        return spec.required(self.job)

    def _meet(self, option: str) -> None:
        """Where no check that ran has met a demand, one that can is run for it."""
        ran = ((CHECKS[name], outcome) for name, outcome in self.outcomes.items())
        if any(spec.honours(option) and option not in done.unmet for spec, done in ran):
            return
        able = [s for s in _REPORT_ORDER if s.honours(option) and s.name not in self.outcomes]
        skipped = able[0].name in self.job.options.skip
        self._run(able[0], alone=True, required=f"{flag_of(option)} asks for it", skipped=skipped)

    def _run(
        self,
        spec: CheckSpec,
        *,
        alone: bool = False,
        required: str | None = None,
        skipped: bool = False,
    ) -> None:
        job = replace(self.job, alone=alone, earlier=dict(self.outcomes))
        if skipped:
            message = f"--skip leaves out {spec.name}, but {required}"
            finding = blocked("missing", message, "leave out one of the two flags")
            self.outcomes[spec.name] = Outcome(conclude(spec.name, [finding], compared=0))
            return
        try:
            taken = job.taken >= {side.location for side in job.sides} and not required
            present = (alone, alone) if alone or taken else spec.evidence.presence(job)
            if all(present):
                outcome = run_against_noise(spec.evidence, job, spec.name)
            elif any(present) or required:
                outcome = _missing(job, spec.name, present, required)
            else:
                why = getattr(spec.evidence, "why_absent", lambda job: None)(job)
                self.left_out[spec.name] = why or "no evidence on either side"
                return
            result = Coverage(job.declared, job.terms.timeline).verified(
                outcome.result, outcome.found
            )
            outcome = replace(outcome, result=result)
        except EvidenceError as error:
            outcome = Outcome(could_not_read(spec.name, error))
        self.outcomes[spec.name] = outcome
        terms = self.job.terms.with_inputs_parting(outcome.inputs_part_at)
        self.job = replace(self.job, terms=terms)


def _missing(job: Job, name: str, present: tuple[bool, bool], required: str | None) -> Outcome:
    why = "the other side has" if any(present) else required
    findings = [
        blocked(
            "missing",
            f"the {role} {side.location} has no {name} evidence, but {why}",
            f"add it, or leave this check out with --skip {name}",
            file=str(side.location),
        )
        for role, side, found in zip(SIDES, job.sides, present, strict=True)
        if not found
    ]
    return Outcome(conclude(name, findings, compared=0))


def _no_verdict(
    job: Job, outcomes: dict[str, Outcome], failures: list[EvidenceError]
) -> CheckResult | None:
    """A BLOCKED result, where the checks do not add up to a verdict."""
    gated = [outcome.result for outcome in outcomes.values() if outcome.result.gated]
    if failures and all(result.verdict is Verdict.PASS for result in gated):
        # A file that could not be fetched to tell its kind may have been evidence.
        return could_not_read("evidence", failures[0])
    if job.alone or gated:
        return None
    message = f"nothing was compared between {job.baseline.location} and {job.candidate.location}"
    next_step = (
        "let --only and --skip keep a check that has evidence; performance needs a budget to count"
        if job.options.only or job.options.skip
        else "run `parity inspect` on each side to see what it holds, or name the files themselves"
    )
    return conclude("evidence", [blocked("nothing_compared", message, next_step)], compared=0)


def _notes(job: Job, check: str | None) -> Iterator[str]:
    if job.baseline.location == job.candidate.location:
        yield "both sides are the same path"
    specs = [CHECKS[name] for name in (check, *job.options.only) if name] if check else []
    for option in job.options.given if specs else ():
        if option not in (*DEMANDS, "only") and not any(spec.honours(option) for spec in specs):
            yield f"{flag_of(option)} has no bearing on {specs[0].command}"
