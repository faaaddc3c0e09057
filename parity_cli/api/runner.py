"""Choose the checks, run them in order, and assemble the report."""

from dataclasses import replace
from importlib import import_module
from typing import cast

import msgspec

from parity_cli.api.terms import load_terms, policy_source
from parity_cli.checks.configs import load as configs
from parity_cli.checks.controls import attach_noise, run_against_noise
from parity_cli.checks.job import EvidenceKind, Job, Outcome, Side
from parity_cli.checks.tensors.matching import nested_paths
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import blocked
from parity_cli.model.report import CheckResult, NotChecked, Report, conclude, could_not_read
from parity_cli.model.strict_json import to_strict
from parity_cli.model.verdict import Verdict, combine
from parity_cli.model.wording import some
from parity_cli.readers.case import is_case
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.options import CHECK_NAMES, Options
from parity_cli.terms.terms import Terms

# Evidence on the inputs comes first: it decides what later drift means.
RUN_ORDER = sorted(CHECK_NAMES, key=lambda name: name not in ("configs", "batches"))
_FOLLOW_FROM_INPUTS = ("probes", "checkpoints", "tensors", "ops")


def evidence_kind(name: str) -> EvidenceKind:
    return cast(EvidenceKind, import_module(f"parity_cli.checks.{name}.load"))


def compare_sides(
    baseline: Argument, candidate: Argument, options: Options, *, check: str | None
) -> Report:
    """Run one named check, or every check that has evidence."""
    if baseline == candidate == "-":
        raise UsageError("Only one side can be read from standard input.")
    terms = load_terms(options)
    command = "compare" if check is None else f"compare-{check}"
    try:
        sides = Side(locate(baseline, "baseline")), Side(locate(candidate, "candidate"))
    except EvidenceError as error:
        return Report(verdict=Verdict.BLOCKED, checks=[could_not_read(check or "evidence", error)])
    report = run_checks(*sides, options, terms, check=check)
    named = [
        "-" if argument == "-" else side.location
        for argument, side in zip((baseline, candidate), sides, strict=True)
    ]
    return msgspec.structs.replace(report, command=options.command_line(command, *named))


def run_checks(
    baseline: Side,
    candidate: Side,
    options: Options,
    terms: Terms,
    *,
    check: str | None = None,
    as_cases: bool = False,
) -> Report:
    """`as_cases` requires the evidence of cases, even of sides that lost their configs."""
    from parity_cli.api.diagnosis import diagnose

    topology, topology_source = configs.topology_of(baseline, candidate, options)
    if terms.resume:
        from parity_cli.checks.checkpoints.events import restored_step

        terms = replace(terms, restored_step=restored_step(candidate))
    job = Job(
        baseline=baseline,
        candidate=candidate,
        options=options,
        terms=replace(terms, topology=topology),
        alone=check is not None,
    )
    try:
        if options.envelope:
            from parity_cli.checks.curves.seeds import run_envelope

            outcomes, not_checked = run_envelope(job, check)
        else:
            job = attach_noise(job, check)
            outcomes, not_checked = _run_selected(job, check, _required(job, as_cases))
    except EvidenceError as error:
        outcomes, not_checked = {"noise": Outcome(could_not_read("noise", error))}, []
    checks = _results(job, outcomes)
    gated = [result.verdict for result in checks if result.gated]
    diagnosis = diagnose(job, outcomes)
    notes = ["both sides are the same path"] if baseline.location == candidate.location else []
    return Report(
        verdict=combine(gated or [result.verdict for result in checks]),
        baseline=str(baseline.location),
        candidate=str(candidate.location),
        topology=topology,
        topology_source=topology_source,
        policy_source=policy_source(terms, options),
        policy=to_strict(terms.policy),
        checks=checks,
        not_checked=not_checked,
        notes=[*notes, *diagnosis.notes],
        first_divergence=diagnosis.first_divergence,
        causes=diagnosis.causes,
    )


def _results(job: Job, outcomes: dict[str, Outcome]) -> list[CheckResult]:
    """The checks' results, and a BLOCKED one where they do not add up to a verdict."""
    checks = [outcome.result for outcome in outcomes.values()]
    failures = [*job.baseline.location.failures(), *job.candidate.location.failures()]
    if failures and all(result.verdict is Verdict.PASS for result in checks if result.gated):
        # A file that could not be fetched to tell its kind may have been evidence.
        checks.append(could_not_read("evidence", failures[0]))
    if not job.alone and not any(result.gated for result in checks):
        checks.append(_no_evidence(job))
    return checks


def _run_selected(
    job: Job, check: str | None, required: dict[str, str]
) -> tuple[dict[str, Outcome], list[NotChecked]]:
    outcomes: dict[str, Outcome] = {}
    not_checked: list[NotChecked] = []
    for name in RUN_ORDER if check is None else [check]:
        only, skip = job.options.only, job.options.skip
        if check is None and (name in skip or (only and name not in only)):
            flag = "--skip" if name in skip else "--only"
            but = f", although {required[name]}" if name in required else ""
            not_checked.append(NotChecked(name, f"left out by {flag}{but}"))
            continue
        try:
            outcome = _run_one(job, name, required.get(name), curves_ran="curves" in outcomes)
        except EvidenceError as error:
            outcome = Outcome(could_not_read(name, error))
        if outcome is None:
            not_checked.append(NotChecked(name, _why_absent(job, name)))
            continue
        outcomes[name] = outcome
        job = _with_inputs_parting(job, outcome.inputs_part_at)
    return outcomes, not_checked


def _run_one(job: Job, name: str, required: str | None, *, curves_ran: bool) -> Outcome | None:
    kind = evidence_kind(name)
    if not job.alone:
        present = kind.presence(job)
        if not any(present) and required is None:
            return None
        if not all(present):
            return Outcome(_missing(job, name, present, required))
    if name in _FOLLOW_FROM_INPUTS and not curves_ran:
        from parity_cli.checks.curves.load import inputs_part_at

        job = _with_inputs_parting(job, inputs_part_at(job))
    return run_against_noise(kind, job, name)


def _with_inputs_parting(job: Job, step: int | None) -> Job:
    known = job.terms.inputs_part_at
    if step is None or (known is not None and known <= step):
        return job
    return replace(job, terms=replace(job.terms, inputs_part_at=step))


def _required(job: Job, as_cases: bool) -> dict[str, str]:
    """Check name -> why it must have evidence."""
    required: dict[str, str] = dict.fromkeys(job.options.only, "--only asks for it")
    if as_cases or is_case(job.baseline.location) or is_case(job.candidate.location):
        required |= dict.fromkeys(("configs", "curves", "probes"), "a case directory requires it")
        if job.options.resume:
            required["checkpoints"] = "--resume requires it"
    if job.options.require_inputs:
        required["curves"] = "--require-inputs requires it"
    if job.options.values:
        required["checkpoints"] = "--values asks for it"
    if job.options.gates:
        required["tensors"] = "--gates asks for it"
    return required | dict.fromkeys(job.terms.policy.required, f"{job.terms.source} requires it")


def _missing(job: Job, name: str, present: tuple[bool, bool], required: str | None) -> CheckResult:
    sides = {"baseline": job.baseline.location, "candidate": job.candidate.location}
    why = "the other side has" if any(present) else required
    findings = [
        blocked(
            "missing",
            f"the {role} {location} has no {name} evidence, but {why}",
            f"add it, or leave this check out with --skip {name}",
            file=str(location),
        )
        for (role, location), found in zip(sides.items(), present, strict=True)
        if not found
    ]
    return conclude(name, findings, compared=0)


def _why_absent(job: Job, name: str) -> str:
    if name == "checkpoints" and (job.candidate.location / "checkpoint").is_dir():
        return "layout records are checked only with --resume"
    if name == "checkpoints" and (nested := nested_paths(job)):
        return f"--values compares the nested ones: {some(nested)}"
    return "no evidence on either side"


def _no_evidence(job: Job) -> CheckResult:
    message = f"nothing was compared between {job.baseline.location} and {job.candidate.location}"
    next_step = (
        "let --only and --skip keep a check that has evidence; performance needs a budget to count"
        if job.options.only or job.options.skip
        else "run `parity inspect` on each side to see what it holds, or name the files themselves"
    )
    return conclude("evidence", [blocked("nothing_compared", message, next_step)], compared=0)
