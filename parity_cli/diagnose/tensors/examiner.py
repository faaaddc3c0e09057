"""What diagnosis asks of whole tensors, and which of them it reads again."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.checks.tensors.judging import FAIL, PASS
from parity_cli.diagnose.advice import ABOUT_VALUES, after_tensors
from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.guard import optional
from parity_cli.diagnose.tensors import frozen, policy_rules
from parity_cli.diagnose.tensors.conversion import misconverted
from parity_cli.diagnose.tensors.peers import whole_of
from parity_cli.diagnose.tensors.swapped import true_owner
from parity_cli.diagnose.tensors.untied import untied
from parity_cli.diagnose.values.examine import as_cause, background_of, examine, onsets
from parity_cli.diagnose.values.fit import FAINT
from parity_cli.diagnose.values.run_sizes import sizes_of
from parity_cli.diagnose.values.suspect import Explanation, Kind, Suspect
from parity_cli.diagnose.values.wording import swapped_with
from parity_cli.model.finding import Finding
from parity_cli.model.names import ACT, ACT_GRAD, GRAD, pattern_of
from parity_cli.model.place import Place, Stage
from parity_cli.model.report import Cause, Divergence
from parity_cli.numerics.samples import QUICK

MOST_EXAMINED, MOST_IN_VAIN = 16, 8
MOST_GLANCED_AT = 4_000  # for what another tensor has already shown
_MOST_OF_A_FAMILY = 2
_ENOUGH_PEERS = 200
_MOST_MOVED = 256
_NEGLIGIBLE, _NEGLIGIBLE_IN_BF16 = 1e-4, 1e-2  # of the size of similar tensors
# Any earlier fault can leave trained weights like this, and a cast in saving explains nothing.
_ALSO_FROM_TRAINING = ("scaled", "offset", "cast")
_KINDS: dict[str, Kind] = {ACT: "activation", ACT_GRAD: "activation gradient", GRAD: "gradient"}


class TensorExaminer(Examiner):
    has_whole_tensors = True

    def causes(self, found: Finding) -> Iterable[Cause]:
        """In a trace, later tensors follow from the first. In saved state each stands alone."""
        at_step = [item for item in self.evidence.tensors if item.pair.place.step == found.step]
        if found.stage in SAVED:
            untimed = [item for item in at_step if item.pair.place.stage in SAVED]
            yield from _Inquiry(untimed, self.evidence).each()
        else:
            traced = [item for item in at_step if item.pair.place.stage not in SAVED]
            yield from _Inquiry(traced, self.evidence).at_onset(found)

    def lasting_causes(self, first: Difference) -> Iterable[Cause]:
        """What the last saved weights still show of a fault that came earlier."""
        if first.examiner is self and first.finding.stage in SAVED:
            return
        saved = [item for item in self.evidence.tensors if item.pair.place.stage in SAVED]
        last = [item for item in saved if item.pair.place.step == saved[-1].pair.place.step]
        for cause in _Inquiry(last, self.evidence).each():
            if cause.code not in _ALSO_FROM_TRAINING:
                yield cause

    def is_faint(self, found: Finding) -> bool:
        place = found.name, found.moment
        rows = (item.row for item in self.evidence.tensors if item.row.verdict is FAIL)
        error = next((row.rel_l2 for row in rows if (row.name, row.moment) == place), None)
        return error is not None and error < FAINT

    def agreements(self, first: Place) -> Iterable[Place]:
        tensors = self.evidence.tensors
        return (item.pair.place for item in tensors if item.row.verdict is PASS)

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        if code not in ABOUT_VALUES:
            return None
        return after_tensors(first, self.evidence, explained=explained)


def _error(item: ComparedPair) -> float:
    error = item.row.rel_l2
    return math.inf if error is None or math.isnan(error) else error


def _size(item: ComparedPair) -> float:
    return item.figure("typical") if item.is_measured else math.inf


def _suspicion(item: ComparedPair) -> float:
    """A few wrong elements hardly move the error of the whole."""
    largest = (item.row.max_abs or 0.0) / (_size(item) or math.inf)
    return min(max(_error(item), largest / 10), 1.0)


def _thinned(items: Sequence[ComparedPair]) -> Sequence[ComparedPair]:
    """Enough to tell what is usual among them."""
    return items[:: len(items) // _ENOUGH_PEERS + 1]


def _kind(item: ComparedPair) -> Kind:
    return _KINDS.get(item.pair.name.partition("/")[0] + "/", "tensor")


def _is_bookkeeping(item: ComparedPair) -> bool:
    """An optimizer's settings and counters have causes of their own."""
    return item.pair.is_number or (item.row.elements == 1 and item.pair.name.endswith(".step"))


def _rounding_dust(items: Sequence[ComparedPair], share: float) -> set[int]:
    """A tensor whose true value is zero, such as a key bias's gradient, can look like anything."""
    if not any(_error(item) > FAINT for item in items):
        return set()
    similar = defaultdict(list)
    for item in items:
        similar[_kind(item), item.pair.name.rpartition(".")[2]].append(item)
    dust = set()
    for group in (group for group in similar.values() if len(group) > 2):
        smallest = share * median(map(_size, _thinned(group)))
        wild = (item for item in group if _error(item) > FAINT)
        dust |= {id(item) for item in wild if _size(item) < smallest < math.inf}
    return dust


class _Inquiry:
    """The examination of the tensors of one step."""

    def __init__(self, items: Sequence[ComparedPair], evidence: Evidence) -> None:
        dust = _rounding_dust(items, _NEGLIGIBLE)
        self._items = [item for item in items if id(item) not in dust and not _is_bookkeeping(item)]
        self._evidence = evidence
        self._sizes = sizes_of(evidence)
        self._open = {id(item): item for item in self._items if item.row.verdict is FAIL}
        self._divided: dict[int, tuple[list[ComparedPair], list[ComparedPair]]] = {}
        self._glances = MOST_GLANCED_AT

    def at_onset(self, first: Finding) -> Iterator[Cause]:
        differing = [item for item in self._open.values() if item.pair.place.moment >= first.moment]
        if first.code in ("missing_tensor", "extra_tensor"):
            return
        for item in onsets((item, _error(item)) for item in differing):
            at = next(at for at, other in enumerate(self._items) if other is item)
            before = [_error(other) for other in self._items[max(at - 8, 0) : at]]
            cause = self._cause_of(item, background_of(before))
            if cause and not (cause.code == "localized" and self._may_be_dust(item, first)):
                yield cause
                return

    def _may_be_dust(self, item: ComparedPair, first: Finding) -> bool:
        """Coarse rounding leaves larger dust, and in patches. It is never the first to differ."""
        later = item.pair.place.moment > first.moment
        return later and id(item) in _rounding_dust(self._items, _NEGLIGIBLE_IN_BF16)

    def each(self) -> Iterator[Cause]:
        """The first that differs, then the worst; of one tensor in many layers, only a few."""
        for item, found in frozen.unmoved(self._items, self._evidence):
            self._open.pop(id(item), None)
            yield as_cause(found, item.pair.place)
        failed = list(self._open.values())
        peers = _thinned([item for item in self._items if item.is_measured])
        families: Counter[str] = Counter()
        examined = 0
        for item in [*failed[:1], *sorted(failed[1:], key=_suspicion, reverse=True)]:
            if id(item) not in self._open:
                continue
            if families[family := pattern_of(item.pair.name)] >= _MOST_OF_A_FAMILY:
                continue
            if (examined := examined + 1) > MOST_EXAMINED or families.total() >= MOST_IN_VAIN:
                break
            others = [_error(other) for other in peers if other is not item]
            if cause := self._cause_of(item, background_of(others)):
                yield cause
            else:
                families[family] += 1

    def _suspect(self, item: ComparedPair, background: float) -> Suspect:
        return Suspect(
            baseline=item.pair.baseline,
            candidate=item.pair.candidate,
            whole=whole_of(item) if item.is_measured else None,
            background=background,
            sizes=self._sizes,
            kind="activation" if item.pair.place.stage is Stage.FORWARD else _kind(item),
            link=item.pair.link,
            is_saved=item.pair.place.stage is Stage.CHECKPOINT,
        )

    def _by_file(self, item: ComparedPair) -> tuple[list[ComparedPair], list[ComparedPair]]:
        """The items of its own files, and the tensors of all other files, of any step."""
        sets = item.pair.sets
        if id(sets) not in self._divided:
            self._divided[id(sets)] = (
                [other for other in self._items if other.pair.sets is sets],
                [other for other in self._evidence.tensors if other.pair.sets is not sets],
            )
        return self._divided[id(sets)]

    def _cause_of(self, item: ComparedPair, background: float) -> Cause | None:
        suspect = self._suspect(item, background)
        peers, elsewhere = self._by_file(item)
        if not suspect.is_real:
            return None
        whole = suspect.whole
        related = whole is not None and whole.differing > 0 and not whole.unmatched
        with optional():
            found = frozen.unchanged(item, elsewhere) if related else None
            found = found or misconverted(suspect) or examine(suspect)
            if found is None and related:
                if suspect.may_be_rearranged and (swap := self._swap(item, peers)):
                    return swap
                found = untied(item, peers)
            return self._spread(found, item, peers) if found else None
        return None

    def _spread(self, found: Explanation, item: ComparedPair, peers: list[ComparedPair]) -> Cause:
        """Find the other tensors for which the explanation holds."""
        kind = _kind(item)
        similar = [other for other in peers if _kind(other) == kind]
        fitting = [item, *(o for o in similar if o is not item and self._also_fits(found, o))]
        twins = [other for other in peers if other.pair.name == found.tied_to]
        for member in (*fitting, *twins):
            self._open.pop(id(member), None)
        names = [member.pair.name for member in fitting]
        others = {other.pair.name for other in self._evidence.tensors} - set(names)
        # Transforms come before a map, and so cannot undo what is seen through one.
        has_rule = not item.pair.link if found.transforms else found.cast_error is not None
        rule = (
            policy_rules.rule_for(found, policy_rules.globs_for(names, others))
            if has_rule
            else None
        )
        kind = kind if len(fitting) == len(similar) > 1 else "tensor"
        return as_cause(
            found, item.pair.place, fitting=len(fitting), among=len(similar), kind=kind, rule=rule
        )

    def _also_fits(self, found: Explanation, other: ComparedPair) -> bool:
        if found.also_fits is None or id(other) not in self._open or self._glances <= 0:
            return False
        self._glances -= 1
        suspect = replace(self._suspect(other, 0.0), effort=QUICK)
        with optional():
            return suspect.is_real and found.also_fits(suspect)
        return False

    def _swap(self, item: ComparedPair, peers: list[ComparedPair]) -> Cause | None:
        """Renames can undo it only if no tensor was lost: the moves must form cycles."""
        if (first := true_owner(item, peers)) is None:
            return None
        moves = {item.pair.name: (item, first[0])}
        others = [o for o in peers if id(o) in self._open and o is not item and o.is_measured]
        for other in others[:_MOST_MOVED] if first[1].close else ():
            if not self._suspect(other, 0.0).may_be_rearranged:
                continue
            if (owner := true_owner(other, peers)) and owner[1].close:
                moves[other.pair.name] = other, owner[0]
        for holder, _ in moves.values():
            self._open.pop(id(holder), None)
        renames = {h.pair.candidate_name: o.pair.candidate_name for h, o in moves.values()}
        undone = not item.pair.link and first[1].close and set(renames) == set(renames.values())
        back = moves.get(first[0].pair.name)
        exchanged = bool(item.pair.link and back and back[1] is item)
        found = swapped_with(first[0].pair.name, first[1].rest, len(moves), exchanged=exchanged)
        return as_cause(
            found, item.pair.place, rule=policy_rules.renames_for(renames) if undone else None
        )
