"""The one path by which whole tensors are compared, be they files or arrays in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from parity_cli.checks.job import Outcome
from parity_cli.checks.tensors.evidence import SetPair, TensorEvidence
from parity_cli.checks.tensors.limits import LimitOf, requests_for, standards_of
from parity_cli.checks.tensors.meaning import as_weights, read_base
from parity_cli.checks.tensors.pairing import Pairing, pair_sets
from parity_cli.checks.tensors.replicas import differing_replicas
from parity_cli.checks.tensors.result import conclude_tensors
from parity_cli.checks.tensors.rows import Judged
from parity_cli.checks.tensors.states import comparable
from parity_cli.checks.tensors.traces import absent_trace_points
from parity_cli.model.finding import Finding
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.readers.tensors import from_array
from parity_cli.terms.limits import Limits
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

_PLAIN_VALUES = (str, bytes, int, type(None))


def in_memory(leaves: Mapping[str, Any], label: str, *, step: int | None = None) -> TensorSet:
    """Arrays and plain values under flat names, in execution order, as if read from a file."""
    values = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, _PLAIN_VALUES)}
    tensors = {name: from_array(leaf, name) for name, leaf in leaves.items() if name not in values}
    return TensorSet(
        label=label, format="memory", tensors=tensors, values=values, ordered=True, step=step
    )


def compare_sets(
    sets: Sequence[SetPair],
    terms: Terms,
    options: Options,
    *,
    check: str = "tensors",
    alone: bool = True,
    limit_of: LimitOf | None = None,
    findings: Sequence[Finding] = (),
    not_checked: Sequence[NotChecked] = (),
    notes: Sequence[str] = (),
) -> Outcome:
    """Pair, measure in one pass, and judge. The outcome's evidence is a TensorEvidence.

    `limit_of` may give a pair its limit, to which --rtol and --atol add. The last three
    arguments join the result.
    """
    pairing = Pairing(findings=[*findings], not_checked=[*not_checked], notes=[*notes])
    workers = Workers(
        threads=options.threads, scheduler=options.scheduler, progress=options.progress
    )
    base = read_base(terms)
    sets = [as_weights(item, terms, base, pairing.not_checked) for item in sets]
    sets = [comparable(item, terms, options, pairing) for item in sets]
    for item in sets:
        pairing.findings += differing_replicas(item, terms, workers)
        if check != "checkpoints" and (
            item.baseline.state.settings or item.candidate.state.settings
        ):
            pairing.not_checked.append(NotChecked("settings", "compare-checkpoints judges them"))
        pairing.add(pair_sets(item, terms, disjoint_fails=item.saved_state))
        pairing.findings += absent_trace_points(item, terms)
    limits = Limits(terms, check)
    terms.rule_use.other_names.update(pairing.names if terms.policy.rules else ())
    if pairing.pairs and not pairing.findings:
        limits.require_rules_used(
            pairing.names,
            "tensor",
            lambda rule: bool(rule.check or (alone and rule.needs_full_tensors)),
        )
    pairing.names.clear()  # a large set, and needed no more
    evidence: type[TensorEvidence] = TensorEvidence
    bases: Sequence[StoredTensor | None] = []
    if base:
        from parity_cli.checks.tensors.change import ChangeEvidence, bases_of

        evidence = ChangeEvidence
        bases = bases_of(pairing, base, required=alone or check == "checkpoints")
    standards = standards_of(pairing.pairs, limits, limit_of, bases)
    judged = Judged(pairing.pairs, standards, terms)
    requests = list(requests_for(pairing.pairs, standards))
    judged.finish(measure_pairs(requests, workers, judged.take_run))
    del requests
    result, pairs = conclude_tensors(check, pairing, judged, terms)
    return Outcome(result, evidence(list(sets), pairs))
