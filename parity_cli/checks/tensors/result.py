"""From the measurements of all pairs to the result of the check."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from parity_cli.checks.tensors.evidence import ComparedPair, Pair
from parity_cli.checks.tensors.judging import PASS, Judgement, as_bounded, judge, tensor_row
from parity_cli.checks.tensors.limits import holds_counts, is_setting
from parity_cli.checks.tensors.pairing import Pairing, not_read
from parity_cli.checks.tensors.storage import WEIGHTED, ranking, ranking_note, weighted_files
from parity_cli.checks.tensors.wording import finding_on, passing_tolerance
from parity_cli.checks.wording import NO_GATE
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked, first_failure
from parity_cli.model.place import Place
from parity_cli.model.report import MAX_LISTED_FINDINGS, CheckResult, NotChecked, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.numerics.request import Measured
from parity_cli.terms.limits import Standard
from parity_cli.terms.terms import Terms

# What the engine gave for a pair. None: its shapes differ, so it was not measured.
EngineResult = Measured | EvidenceError | None


class _Judged(Struct, gc=False):
    pair: Pair
    standard: Standard
    measured: Measured | None
    judgement: Judgement


def conclude_tensors(
    check: str,
    pairing: Pairing,
    standards: Sequence[Standard],
    results: Sequence[EngineResult],
    terms: Terms,
) -> tuple[CheckResult, list[ComparedPair]]:
    """`standards` and `results` have one item for each of the pairing's pairs."""
    judged: list[_Judged] = []
    unread: dict[str, list[tuple[EvidenceError, str]]] = defaultdict(list)
    pairs = pairing.pairs
    limits = (standard.limit for standard in standards)
    weighted = weighted_files(zip(pairs, limits, results, strict=True))
    for at in sorted(range(len(pairs)), key=lambda at: pairs[at].place.moment):
        pair, standard, outcome = pairs[at], standards[at], results[at]
        if isinstance(outcome, EvidenceError):
            unread[outcome.file].append((outcome, pair.name))
            judged.append(_Judged(pair, standard, None, Judgement(verdict=Verdict.BLOCKED)))
        else:
            judgement = judge(pair, standard, outcome, terms, id(pair.sets) in weighted)
            judged.append(_Judged(pair, standard, outcome, judgement))
    findings, unlisted = _findings(judged)
    findings += pairing.findings
    findings += [not_read(lost[0][0], [name for _, name in lost]) for lost in unread.values()]
    settled = [j for j in judged if j.judgement.code or j.judgement.verdict is PASS]
    unjudged = (j for j in judged if j.judgement.verdict is not PASS and not j.judgement.code)
    ungated = [j.pair.name for j in unjudged if not j.standard.limit.judges]
    not_checked = [NotChecked(some(ungated), NO_GATE)] if ungated else []
    values = pairing.values + sum(j.pair.is_number for j in settled)
    notes = [*dict.fromkeys(pairing.notes), *_notes(settled), *[WEIGHTED] * bool(weighted)]
    data: dict[str, object] = {
        "elements": sum(j.measured.whole.elements for j in settled if j.measured)
    }
    if terms.base is not None:
        _account_for_change(settled, findings, notes)
    total, limits_used = len(settled) + pairing.values, _limits(settled)
    last_agreed = _last_agreed(judged, findings)
    settled.clear()
    compared = _taken_as_rows(judged)
    if terms.tensors.preset == "storage" and (ranked := ranking(compared)):
        notes.insert(0, ranking_note(ranked))
        data["ranking"] = ranked
    result = conclude(
        check,
        findings,
        compared=total,
        unlisted=unlisted,
        unit=_unit(total - values, values),
        limits=limits_used,
        notes=notes,
        not_checked=[*dict.fromkeys(pairing.not_checked), *not_checked],
        last_agreed=last_agreed,
        tensors=[item.row for item in compared if not item.pair.is_number],
        data=data | pairing.data,
    )
    return result, compared


def _taken_as_rows(judged: list[_Judged]) -> list[ComparedPair]:
    """Empties the list as it goes, so that both are never whole in memory."""
    compared = []
    while judged:
        item = judged.pop()
        row = tensor_row(item.pair, item.standard.limit, item.measured, item.judgement)
        compared.append(ComparedPair(item.pair, row, item.measured))
    return compared[::-1]


def _account_for_change(settled: list[_Judged], findings: list[Finding], notes: list[str]) -> None:
    """Rounding that would pass the unchanged base says nothing of the change."""
    shares = [(j.pair.name, j.judgement.share) for j in settled if j.judgement.share]
    hidden = [name for name, share in shares if not share.visible]
    changes = (j.measured.change for j in settled if j.measured)
    changed = [change for change in changes if change and change.whole.baseline_norm]
    if hidden and len(hidden) == len(changed) and not findings:
        message = "quantising hides the change from the base, so the unchanged base would pass"
        advice = "check the merge before it is quantised, then the quantised model against that"
        findings.append(blocked("too_noisy", message, advice))
    elif hidden:
        notes.append(f"quantising hides the change from the base in {some(hidden, 3)}")


def _findings(judged: list[_Judged]) -> tuple[list[Finding], int]:
    """The earliest findings of each verdict, and how many more there are."""
    flagged = [item for item in judged if item.judgement.code]
    if not flagged:
        return [], 0
    differing = [
        (j.pair, as_bounded(j.standard.limit, j.measured).whole)
        for j in judged
        if j.measured and j.measured.whole.differing
    ]
    curable = not any(
        holds_counts(pair) or is_setting(pair) or whole.unmatched for pair, whole in differing
    )
    findings: list[Finding] = []
    seen: Counter[Verdict | None] = Counter()
    passes = passing_tolerance([whole for _, whole in differing]) if curable else ""
    for item in flagged:
        seen[item.judgement.verdict] += 1
        if seen[item.judgement.verdict] <= MAX_LISTED_FINDINGS:
            limit = item.standard.limit
            findings.append(finding_on(item.pair, limit, item.measured, item.judgement, passes))
    return findings, seen.total() - len(findings)


def _unit(tensors: int, values: int) -> str:
    return "tensors and values" if tensors and values else "values" if values else "tensors"


def _limits(settled: list[_Judged]) -> list[str]:
    used = {id(j.standard.limit): j.standard.limit for j in settled if j.judgement.ruling is None}
    on_change = {id(j.standard.limit) for j in settled if j.standard.base}
    texts = (
        f"{limit}, on the change from the base" if limit.is_relative and key in on_change else limit
        for key, limit in used.items()
    )
    return list(dict.fromkeys(map(str, texts)))


def _notes(settled: list[_Judged]) -> list[str]:
    agreed = [j for j in settled if j.judgement.verdict is PASS]
    cast = [j.pair.name for j in agreed if j.pair.baseline.dtype != j.pair.candidate.dtype]
    special = [j.pair.name for j in agreed if j.measured and j.measured.whole.non_finite]
    notes = [f"{count(len(cast), 'tensor')} agree across dtypes"] if len(cast) > 1 else []
    notes += [f"{cast[0]} agrees across dtypes"] if len(cast) == 1 else []
    return notes + ([f"not every value is finite in {some(special)}"] if special else [])


def _last_agreed(judged: list[_Judged], findings: list[Finding]) -> Place | None:
    if (first := first_failure(findings)) is None:
        return None
    agreed = (j.pair.place for j in reversed(judged) if j.judgement.verdict is Verdict.PASS)
    return next((place for place in agreed if place.moment < first), None)
