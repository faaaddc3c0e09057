"""Judging tensors by gates: those of `--gates FILE`, or those that a test declares."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import cast

from parity_cli.checks.job import Job, Outcome
from parity_cli.checks.tensors.evidence import Pair, TensorEvidence
from parity_cli.checks.tensors.limits import LimitOf
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.finding import blocked
from parity_cli.model.report import conclude, joined
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import some
from parity_cli.readers.stores.locate import locate
from parity_cli.terms.gate_file import read_gate_file
from parity_cli.terms.gates import Gate, Named, entry_for
from parity_cli.terms.limits import Limits
from parity_cli.terms.tensors import TensorLimit
from parity_cli.terms.terms import Terms

UNGATED = TensorLimit(source="no gate")


def run_gated(
    job: Job, check: str, run: Callable[[LimitOf | None], Outcome], *, last: bool = True
) -> Outcome:
    """Run a check by the gates of --gates, each of which the `last` check must find met."""
    if job.options.gates is None:
        return run(None)
    location = locate(job.options.gates, "gate file")
    frozen = read_gate_file(location).by_name
    gates = {name: gate for name, gate in frozen.items() if not job.terms.ignores(name)}
    measured = {name: gate for name, gate in gates.items() if gate.is_measured}
    # Taps are often taken only to be looked at. Saved state has no such excuse.
    outcome = run(limits_by_gates(measured, str(location), job.terms, only=check == "tensors"))
    if not last:
        return outcome
    earlier = [done for done in job.earlier.values() if isinstance(done.evidence, TensorEvidence)]
    met = set().union(*map(_names_in, earlier))
    require_names(measured.keys() - met, outcome, f"{location} has a gate on")
    unjudged = [
        blocked(
            "gate_not_measured",
            f"the gate on {name} is on {gate.metric}, which only the test that froze it computes",
            f"run that test, or leave the gate out with --ignore {name!r}",
            name=name,
        )
        for name, gate in gates.items()
        if name not in measured
    ]
    rows = outcome.result.tensors
    passed_on_text_alone = not outcome.result.findings and not any(row.verdict for row in rows)
    if not unjudged and not passed_on_text_alone:
        return outcome
    rest = conclude(outcome.result.name, unjudged, compared=0)
    return replace(outcome, result=joined([outcome.result, rest]))


def entry_of(table: Mapping[str, Named], pair: Pair) -> Named | None:
    """A pair's gate or tolerance, under any of its spellings."""
    entries = (entry_for(table, n) for n in (pair.name, pair.baseline_name, pair.candidate_name))
    return next((entry for entry in entries if entry is not None), None)


def limits_by_gates(
    gates: Mapping[str, Gate], source: str, terms: Terms, *, only: bool = True
) -> LimitOf:
    """With `only`, a tensor that nothing else gives a limit is measured, and not judged."""
    limits = Limits(terms, "tensors")
    all_have_limits = not only or limits.bounds_every_tensor()

    def limit_of(pair: Pair) -> TensorLimit | None:
        if (gate := entry_of(gates, pair)) is not None:
            return _measurable(gate.limit(source), pair.name)
        ruled = limits.rule_for((pair.name, pair.baseline_name))
        return None if ruled or all_have_limits else UNGATED

    return limit_of


def _measurable(limit: TensorLimit, name: str) -> TensorLimit:
    if limit.bounds[0].metric == "masked_pcc" and limit.mask is None:
        raise UsageError(f"{limit.source}: the gate on {name} needs a `mask`, for masked_pcc.")
    return limit


def _names_in(outcome: Outcome) -> set[str]:
    evidence = cast(TensorEvidence, outcome.evidence)
    contents = [content for pair in evidence.sets for content in (pair.baseline, pair.candidate)]
    return {compared.pair.name for compared in evidence.pairs}.union(*(c.names for c in contents))


def require_names(names: Collection[str], outcome: Outcome, subject: str) -> None:
    """A limit on a name that exists nowhere is a mistake, which could hide a fault."""
    known = _names_in(outcome)
    may_be_hidden = any(
        found.verdict is Verdict.BLOCKED and found.file for found in outcome.result.findings
    )
    unknown = sorted(name for name in names if name not in known)
    if unknown and known and not may_be_hidden:
        raise UsageError(
            f"{subject} {some([repr(name) for name in unknown])}, which neither side holds. "
            f"{suggest(unknown[0], known)}"
        )
