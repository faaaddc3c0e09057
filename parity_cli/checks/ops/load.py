"""Op traces: find them, pair their ranks, and compare them."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.ops import OpTrace
from parity_cli.model.report import NotChecked
from parity_cli.model.wording import count, some
from parity_cli.readers.ops import find_traces, open_traces
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

Pairs = dict[int, tuple[OpTrace, OpTrace]]


def presence(job: Job) -> tuple[bool, bool]:
    return bool(job.baseline.load(find_traces)), bool(job.candidate.load(find_traces))


def run(job: Job) -> Outcome:
    from parity_cli.checks.ops.compare import compare_traces

    pairs, findings = _pair_ranks(job)
    if job.options.steps or job.terms.timeline.offset or job.terms.naming.renames:
        from parity_cli.checks.ops.views import viewed

        pairs = {rank: viewed(*pair, job.terms) for rank, pair in pairs.items()}
    result, evidence = compare_traces(pairs, _terms(job), findings)
    world_size = max(
        (trace.header.world_size for pair in pairs.values() for trace in pair), default=0
    )
    if not findings and (others := sorted(set(range(world_size)) - pairs.keys())):
        left_out = NotChecked(f"rank {some(others)}", "not asked for")
        result = structs.replace(result, not_checked=[*result.not_checked, left_out])
    return Outcome(result, evidence)


def describe(side: Side, options: Options) -> dict[str, Any]:
    if not side.load(find_traces):
        return {}
    from parity_cli.checks.ops.tree import describe_trace

    traces, unopened = side.load(open_traces)
    problems = list(unopened)
    described = [describe_trace(traces[rank], problems) for rank in sorted(traces)]
    return {"ops": described, "problems": problems}


def _terms(job: Job) -> Terms:
    """The terms, with the flags that have a key in `[ops]` folded in."""
    policy = job.terms.policy
    ops = structs.replace(
        policy.ops,
        allow_structure=policy.ops.allow_structure or job.options.allow_structure,
        allow_cast=policy.ops.allow_cast or job.terms.allow_cast,
    )
    return replace(job.terms, policy=structs.replace(policy, ops=ops))


def _pair_ranks(job: Job) -> tuple[Pairs, list[Finding]]:
    baseline, baseline_problems = job.baseline.load(open_traces)
    candidate, candidate_problems = job.candidate.load(open_traces)
    findings = [unreadable(error) for error in (*baseline_problems, *candidate_problems)]
    if not baseline or not candidate:
        return {}, findings
    sides = ("baseline", job.baseline, baseline), ("candidate", job.candidate, candidate)
    named = [next(iter(traces)) for _, side, traces in sides if not side.location.is_dir()]
    if len(named) == 2:  # two files are compared whatever their ranks
        return {named[1]: (baseline[named[0]], candidate[named[1]])}, findings
    ours, theirs = (max(t.header.world_size for t in traces.values()) for _, _, traces in sides)
    if ours != theirs:
        message = f"the baseline ran on {count(ours, 'rank')}, and the candidate on {theirs}"
        next_step = "compare probes across layouts, or name one trace file of each side"
        return {}, [*findings, blocked("incomparable", message, next_step)]
    wanted = set(named or job.terms.policy.ops.ranks or (*range(ours), *baseline, *candidate))
    for role, side, traces in sides:
        if lacking := sorted(wanted - traces.keys()):
            message = f"the {role} {side.location} has no usable op trace of rank {some(lacking)}"
            next_step = "record on every rank, or choose some with `ranks = [0]` under [ops]"
            findings.append(blocked("missing_rank", message, next_step, rank=lacking[0]))
    shared = wanted & baseline.keys() & candidate.keys()
    return {rank: (baseline[rank], candidate[rank]) for rank in shared}, findings
