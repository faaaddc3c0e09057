"""Walking one rank's aligned calls in order, and noting the first of each kind of event."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from parity_cli.checks.ops.leftovers import Leftovers, Result
from parity_cli.checks.ops.rows import OneSide, Row, Status
from parity_cli.checks.ops.values import Agreement, Judgement, Mismatch, ValueJudge
from parity_cli.model.ops import Entry
from parity_cli.model.place import Stage


class Event(Enum):
    STRUCTURE = auto()  # a call on one side only, or a view of other elements
    INPUT = auto()  # an input differs, and no paired call explains it
    OUTPUT = auto()  # the inputs agree, and an output does not
    LEFTOVER = auto()  # unpaired calls leave different results
    NON_FINITE = auto()  # one side makes a NaN or Inf, and the other does not
    ARGUMENTS = auto()  # they differ, and the results agree nonetheless
    SHARED_NAN = auto()
    SHARED_INF = auto()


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
    last_agreed: Row | None = None

    def __post_init__(self) -> None:
        self._rows = 0
        self._recent: deque[Row] = deque(maxlen=self.context + 1)
        self._open: list[Sighting] = []
        self._parted = False
        self._moved_view: Row | None = None  # the latest that selects other elements
        self._last_cuts: dict[OneSide, Row] = {}  # unpaired slices that no call has followed
        self.leftovers = Leftovers(self.judge)

    def unpaired(self, entry: Entry, status: OneSide) -> None:
        row = self._add_row(entry, None, status)
        self._note(Event.STRUCTURE, row)
        if made_non_finite(entry):
            self._note(Event.NON_FINITE, row, side=status.removesuffix("_only"))
        if self.allow_structure:
            self.leftovers.follow(row, entry, status)
            if entry.kind != "view":
                self._last_cuts.pop(status, None)
            elif _leaves_elements_out(entry):
                self._last_cuts[status] = row
        else:
            self._parted = True

    def paired(self, baseline: Entry, candidate: Entry) -> None:
        if baseline.kind == "view":
            moved = _views_differ(baseline, candidate)
            row = self._add_row(candidate, baseline, "differs" if moved else "same")
            if moved:
                self._note(Event.STRUCTURE, row)
                self._parted |= not self.allow_structure
                self._moved_view = row
            return
        self._last_cuts.clear()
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
            if baseline.arguments != candidate.arguments:
                self._note(Event.ARGUMENTS, row)
        if self.allow_structure:
            self.leftovers.follow(row, baseline, "baseline_only")
            self.leftovers.follow(row, candidate, "candidate_only")

    def end_step(self, state: Sequence[tuple[Entry, Entry]], *, cut: bool) -> None:
        """`state` holds the gradients and buffers that both sides end the step with."""
        accepted = self.allow_structure and Event.STRUCTURE in self.sightings
        rows = [Row(self._rows, theirs, ours, "differs") for ours, theirs in state if accepted]
        conflicts = self.leftovers.settle(rows)
        view = self._lone_cut() or self._moved_view
        self._moved_view, self._last_cuts = None, {}
        if cut or self._parted:
            return
        if conflicts:
            self._note_leftover(*min(conflicts, key=lambda pair: pair[1].row.order))
        elif view and self._is_result(view):
            self.sightings[Event.LEFTOVER] = Sighting(view, list(self._recent))
        self._parted = Event.LEFTOVER in self.sightings

    def _lone_cut(self) -> Row | None:
        """The slice that one side ends with, unless the other's selects the same elements."""
        rows = list(self._last_cuts.values())
        ends = [[(view.shape, view.layout) for view in row.entry.outputs] for row in rows]
        return rows[-1] if rows and (len(rows) == 1 or ends[0] != ends[1]) else None

    def _is_result(self, view: Row) -> bool:
        """Whether a forward pass ends with the view, so that no agreeing call vouches for it."""
        read = self.last_agreed is not None and self.last_agreed.order > view.order
        return view.entry.phase is Stage.FORWARD and not read

    def _note_leftover(self, ours: Result, theirs: Result) -> None:
        # Where only one side made an unpaired call, that call is to blame.
        row = ours.row if theirs.row.baseline else theirs.row
        rows = {result.row.order: result.row for result in (ours, theirs)}
        mismatch = self.judge.conflict(row.entry, ours.tensor, theirs.tensor)
        self.sightings[Event.LEFTOVER] = Sighting(row, [rows[at] for at in sorted(rows)], mismatch)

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

    def _maker_of(self, mismatch: Mismatch) -> Row | None:
        if maker := self.leftovers.maker(mismatch.baseline, mismatch.candidate):
            return maker
        if not self.allow_structure:
            return None
        views = [row for row in self._recent if row.entry.kind == "view" and row.status != "same"]
        return views[-1] if views else self._moved_view


def _status(inputs: Judgement, outputs: Judgement) -> Status:
    if isinstance(inputs, Mismatch) or isinstance(outputs, Mismatch):
        return "differs"
    return "close" if Agreement.CLOSE in (inputs, outputs) else "same"


def _leaves_elements_out(view: Entry) -> bool:
    kept = sum(math.prod(tensor.shape) for tensor in view.outputs)
    return bool(view.inputs) and kept < math.prod(view.inputs[0].shape)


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
