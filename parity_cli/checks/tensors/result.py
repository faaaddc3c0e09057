"""From the measurements of all pairs to the result of the check."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from parity_cli.checks.tensors.evidence import ComparedPair, Pair
from parity_cli.checks.tensors.judging import PASS, Judgement, as_bounded
from parity_cli.checks.tensors.limits import holds_counts, is_setting
from parity_cli.checks.tensors.order import in_order_of_time
from parity_cli.checks.tensors.pairing import Pairing, not_read
from parity_cli.checks.tensors.rows import Judged
from parity_cli.checks.tensors.storage import WEIGHTED, ranking, ranking_note
from parity_cli.checks.tensors.wording import finding_on, passing_tolerance
from parity_cli.checks.wording import NO_GATE
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked, first_failure
from parity_cli.model.place import Place
from parity_cli.model.report import MAX_LISTED_FINDINGS, CheckResult, NotChecked, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.numerics.request import Measured
from parity_cli.numerics.results import Result
from parity_cli.terms.limits import Standard
from parity_cli.terms.tensors import TensorLimit
from parity_cli.terms.terms import Terms


class _Tally:
    """What the result says of the pairs, gathered in one pass, in order of time."""

    def __init__(self) -> None:
        self.settled = self.numbers = self.elements = 0
        self.flagged: dict[Verdict | None, int] = defaultdict(int)
        self.listed: list[int] = []  # the numbers of the earliest pairs of each verdict
        self.unread: dict[str, list[tuple[EvidenceError, str]]] = defaultdict(list)  # by file
        self.limits: dict[int, TensorLimit] = {}  # by id, since hashing a limit is slow
        self.on_change: set[int] = set()  # the ids of limits that held with a base
        self.changed = 0  # pairs whose baseline differs from the base
        # Names: without a gate; whose change quantising hides; that agree across dtypes, or
        # with values that are not finite.
        self.ungated: list[str] = []
        self.hidden: list[str] = []
        self.cast: list[str] = []
        self.special: list[str] = []

    def add(self, item: ComparedPair, standard: Standard, judgement: Judgement) -> None:
        pair, row, limit = item.pair, item.row, standard.limit
        if judgement.code:
            self.flagged[judgement.verdict] += 1
            if self.flagged[judgement.verdict] <= MAX_LISTED_FINDINGS:
                self.listed.append(item.number)
        elif judgement.verdict is PASS:
            if pair.baseline.dtype != pair.candidate.dtype:
                self.cast.append(pair.name)
            if row.non_finite:
                self.special.append(pair.name)
        else:
            if isinstance(error := item.results[item.number], EvidenceError):
                self.unread[error.file].append((error, pair.name))
            if not limit.judges:
                self.ungated.append(pair.name)
            return
        self.settled += 1
        self.numbers += pair.is_number
        if row.differing is not None:
            self.elements += row.elements or 0
        if judgement.ruling is None:
            self.limits[id(limit)] = limit
        if standard.base:
            self.on_change.add(id(limit))
            change = item.measured and item.measured.change
            self.changed += bool(change and change.whole.baseline_norm)
        if judgement.share and not judgement.share.visible:
            self.hidden.append(pair.name)


def conclude_tensors(
    check: str, pairing: Pairing, judged: Judged, terms: Terms
) -> tuple[CheckResult, list[ComparedPair]]:
    standards, results = judged.standards, judged.results
    pairs, tally, compared = pairing.pairs, _Tally(), []
    order = in_order_of_time([pair.place for pair in pairs])
    for at in order:
        compared.append(item := ComparedPair(pairs[at], judged.rows[at], results, at))
        tally.add(item, standards[at], judged.judgements[at])
    extremes = judged.extremes() if tally.listed else []
    passes = _passing_tolerance((pairs[at], standards[at].limit, results[at]) for at in extremes)
    findings = [
        finding_on(pairs[at], standards[at].limit, *judged.in_full(at, results[at]), passes)
        for at in tally.listed
    ]
    findings += pairing.findings
    findings += [not_read(lost[0][0], [n for _, n in lost]) for lost in tally.unread.values()]
    not_checked = [NotChecked(some(tally.ungated), NO_GATE)] if tally.ungated else []
    notes = [*dict.fromkeys(pairing.notes), *_notes(tally), *[WEIGHTED] * bool(judged.weighted)]
    data: dict[str, object] = {"elements": tally.elements}
    if terms.base is not None:
        _account_for_change(tally, findings, notes)
    if terms.tensors.preset == "storage" and (ranked := ranking(compared)):
        notes.insert(0, ranking_note(ranked))
        data["ranking"] = ranked
    result = conclude(
        check,
        findings,
        compared=tally.settled + pairing.values,
        unlisted=sum(tally.flagged.values()) - len(tally.listed),
        unit=_unit(tally.settled - tally.numbers, pairing.values + tally.numbers),
        limits=_limits(tally),
        notes=notes,
        not_checked=[*dict.fromkeys(pairing.not_checked), *not_checked],
        last_agreed=_last_agreed(compared, findings),
        tensors=[item.row for item in compared if not item.pair.is_number],
        data=data | pairing.data,
    )
    return result, compared


def _account_for_change(tally: _Tally, findings: list[Finding], notes: list[str]) -> None:
    """Rounding that would pass the unchanged base says nothing of the change."""
    if tally.hidden and len(tally.hidden) == tally.changed and not findings:
        message = "quantising hides the change from the base, so the unchanged base would pass"
        advice = "check the merge before it is quantised, then the quantised model against that"
        findings.append(blocked("too_noisy", message, advice))
    elif tally.hidden:
        notes.append(f"quantising hides the change from the base in {some(tally.hidden, 3)}")


def _passing_tolerance(items: Iterable[tuple[Pair, TensorLimit, Result]]) -> str:
    """Empty where a pair differs that no tolerance could pass."""
    differing = []
    for pair, limit, measured in items:
        if isinstance(measured, Measured) and measured.whole.differing:
            whole = as_bounded(limit, measured).whole
            if whole.unmatched or holds_counts(pair) or is_setting(pair):
                return ""
            differing.append(whole)
    return passing_tolerance(differing)


def _unit(tensors: int, values: int) -> str:
    return "tensors and values" if tensors and values else "values" if values else "tensors"


def _limits(tally: _Tally) -> list[str]:
    texts = (
        f"{limit}, on the change from the base"
        if limit.is_relative and key in tally.on_change
        else str(limit)
        for key, limit in tally.limits.items()
    )
    return list(dict.fromkeys(texts))


def _notes(tally: _Tally) -> list[str]:
    cast, special = tally.cast, tally.special
    notes = [f"{count(len(cast), 'tensor')} agree across dtypes"] if len(cast) > 1 else []
    notes += [f"{cast[0]} agrees across dtypes"] if len(cast) == 1 else []
    return notes + ([f"not every value is finite in {some(special)}"] if special else [])


def _last_agreed(compared: list[ComparedPair], findings: list[Finding]) -> Place | None:
    if (first := first_failure(findings)) is None:
        return None
    earlier = compared[: bisect_left(compared, first, key=lambda item: item.pair.place.moment)]
    return next((item.pair.place for item in reversed(earlier) if item.row.verdict is PASS), None)
