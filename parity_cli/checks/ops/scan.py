"""Walking one rank's aligned calls in order, and noting the first of each kind of event."""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from parity_cli.checks.ops.values import Agreement, Judgement, Mismatch, ValueJudge
from parity_cli.model.ops import Entry, OpTensor

Status = Literal["same", "close", "differs", "baseline_only", "candidate_only"]


class Event(Enum):
    STRUCTURE = auto()  # a call on one side only, or a view of other elements
    INPUT = auto()  # an input differs, and no paired call explains it
    OUTPUT = auto()  # the inputs agree, and an output does not
    REPLACED = auto()  # unpaired calls leave different results
    NON_FINITE = auto()  # one side makes a NaN or Inf, and the other does not
    SHARED_NAN = auto()
    SHARED_INF = auto()


@dataclass(slots=True)
class Row:
    """Two paired calls, or a call of one side."""

    order: int
    entry: Entry  # the candidate's, where it has one
    baseline: Entry | None
    status: Status


@dataclass
class Sighting:
    row: Row
    context: list[Row]  # the row, and those around it
    mismatch: Mismatch | None = None
    maker: Row | None = None  # the unpaired call that made a differing input
    side: str = "candidate"  # the one that makes a NaN or Inf


@dataclass
class Scan:
    rank: int
    judge: ValueJudge
    allow_structure: bool
    context: int
    sightings: dict[Event, Sighting] = field(default_factory=dict)
    compared: int = 0
    statuses: Counter[Status] = field(default_factory=Counter)
    undefined: int = 0  # paired calls whose outputs are uninitialised memory, or only noise
    unproven: int = 0
    first_unproven: Entry | None = None
    unverified: int = 0  # results of unpaired calls that nothing vouches for
    last_agreed: Row | None = None

    def __post_init__(self) -> None:
        self._rows = 0
        self._recent: deque[Row] = deque(maxlen=self.context + 1)
        self._open: list[Sighting] = []
        self._parted = False
        # By side and digest: outputs of unpaired calls that no later call has read.
        self._unread: dict[Status, dict[str, tuple[Row, OpTensor]]] = {
            "baseline_only": {},
            "candidate_only": {},
        }

    def unpaired(self, entry: Entry, status: Literal["baseline_only", "candidate_only"]) -> None:
        row = self._add_row(entry, None, status)
        self._note(Event.STRUCTURE, row)
        if made_non_finite(entry):
            self._note(Event.NON_FINITE, row, side=status.removesuffix("_only"))
        if not self.allow_structure:
            self._parted = True
            return
        self._mark_read(entry, status)
        for tensor in entry.outputs:
            if tensor.digest:
                self._unread[status][tensor.digest] = row, tensor

    def paired(self, baseline: Entry, candidate: Entry) -> None:
        if baseline.kind == "view":
            moved = _views_differ(baseline, candidate)
            row = self._add_row(candidate, baseline, "differs" if moved else "same")
            if moved:
                self._note(Event.STRUCTURE, row)
                self._parted |= not self.allow_structure
            return
        inputs, outputs = self.judge.call(baseline, candidate, self.rank)
        row = self._add_row(candidate, baseline, _status(inputs, outputs))
        self._count(row, outputs)
        if isinstance(inputs, Mismatch):
            if Event.OUTPUT not in self.sightings and Event.INPUT not in self.sightings:
                self._note(Event.INPUT, row, mismatch=inputs, maker=self._maker_of(inputs))
        elif isinstance(outputs, Mismatch):
            self._note(Event.OUTPUT, row, mismatch=outputs)
        self._note_non_finite(row, baseline, candidate)
        self._parted |= row.status == "differs"
        if not self._parted and outputs in (Agreement.SAME, Agreement.CLOSE):
            self.last_agreed = row
        self._mark_read(baseline, "baseline_only")
        self._mark_read(candidate, "candidate_only")

    def end_step(self, *, cut: bool) -> None:
        """Hold the results that only unpaired calls touched against each other.

        Otherwise a wrong last operator would pass as a mere difference of structure.
        """
        ours, theirs = self._unread["baseline_only"], self._unread["candidate_only"]
        for digest in ours.keys() & theirs.keys():
            del ours[digest], theirs[digest]
        rivals: dict[object, list[tuple[Row, OpTensor]]] = {}
        for row, tensor in theirs.values():
            rivals.setdefault(_slot(row.entry, tensor), []).append((row, tensor))
        unmatched = []
        for row, tensor in ours.values():
            others = rivals.get(_slot(row.entry, tensor), [])
            agreeing = (pair for pair in others if self.judge.agrees(row.entry, tensor, pair[1]))
            if twin := next(agreeing, None):
                others.remove(twin)
            else:
                unmatched.append((row, tensor, others))
        for row, tensor, others in unmatched:
            if others and not cut and not self._parted:
                self._note_replaced(row, tensor, *others[0])
        self.unverified += len(unmatched) + sum(map(len, rivals.values()))
        ours.clear()
        theirs.clear()

    def _note_replaced(self, ours: Row, baseline: OpTensor, theirs: Row, tensor: OpTensor) -> None:
        context = sorted((ours, theirs), key=lambda row: row.order)
        mismatch = Mismatch(baseline, tensor, "the values differ")
        self.sightings.setdefault(Event.REPLACED, Sighting(theirs, context, mismatch, maker=ours))

    def _add_row(self, entry: Entry, baseline: Entry | None, status: Status) -> Row:
        row = Row(self._rows, entry, baseline, status)
        self._rows += 1
        self.statuses[status] += 1
        self._recent.append(row)
        if self._open:
            self._open = [s for s in self._open if row.order <= s.row.order + self.context]
            for sighting in self._open:
                sighting.context.append(row)
        return row

    def _note(
        self,
        event: Event,
        row: Row,
        *,
        mismatch: Mismatch | None = None,
        maker: Row | None = None,
        side: str = "candidate",
    ) -> None:
        if event not in self.sightings:
            self.sightings[event] = Sighting(row, list(self._recent), mismatch, maker, side)
            self._open.append(self.sightings[event])

    def _count(self, row: Row, outputs: Judgement) -> None:
        if row.status == "differs":
            self.compared += 1
        elif outputs is Agreement.UNPROVEN:
            self.unproven += 1
            self.first_unproven = self.first_unproven or row.entry
        elif outputs is not Agreement.UNDEFINED:
            self.compared += 1
        elif row.entry.outputs and row.entry.kind != "subclass":
            self.undefined += 1

    def _note_non_finite(self, row: Row, baseline: Entry, candidate: Entry) -> None:
        ours, theirs = made_non_finite(baseline), made_non_finite(candidate)
        if ours == theirs:
            if ours:
                self._note(Event.SHARED_NAN if ours == "NaN" else Event.SHARED_INF, row)
        elif row.status == "differs":
            by_baseline = ours == "NaN" or theirs is None
            self._note(Event.NON_FINITE, row, side="baseline" if by_baseline else "candidate")

    def _mark_read(self, entry: Entry, side: Status) -> None:
        if unread := self._unread[side]:
            for tensor in entry.inputs:
                unread.pop(tensor.digest or "", None)

    def _maker_of(self, mismatch: Mismatch) -> Row | None:
        made = self._unread["candidate_only"].get(mismatch.candidate.digest or "")
        made = made or self._unread["baseline_only"].get(mismatch.baseline.digest or "")
        if made:
            return made[0]
        views = [row for row in self._recent if row.entry.kind == "view" and row.status != "same"]
        return views[-1] if views and self.allow_structure else None


def _slot(entry: Entry, tensor: OpTensor) -> object:
    """Results in one slot are taken to mean the same thing."""
    return entry.phase, tensor.name or entry.module, tensor.shape


def _status(inputs: Judgement, outputs: Judgement) -> Status:
    if isinstance(inputs, Mismatch) or isinstance(outputs, Mismatch):
        return "differs"
    return "close" if Agreement.CLOSE in (inputs, outputs) else "same"


def _views_differ(baseline: Entry, candidate: Entry) -> bool:
    """Arguments alone may be two spellings of one view, and layouts alone a memory format."""
    if baseline.arguments == candidate.arguments:
        return False
    return [view.layout for view in baseline.outputs] != [view.layout for view in candidate.outputs]


def made_non_finite(entry: Entry) -> Literal["NaN", "Inf"] | None:
    """What the call's outputs hold that its inputs did not."""
    made = [tensor.non_finite for tensor in entry.outputs if tensor.non_finite]
    if not made:
        return None
    given = [tensor.non_finite for tensor in entry.inputs if tensor.non_finite]
    if any(found.nan for found in made) and not any(found.nan for found in given):
        return "NaN"
    return None if given else "Inf"
