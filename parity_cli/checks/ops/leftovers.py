"""What unpaired calls leave behind in a step.

Where structure is accepted, a wrong last operator would otherwise pass: no paired call reads it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from parity_cli.checks.ops.rows import OneSide, Row
from parity_cli.checks.ops.values import ValueJudge
from parity_cli.model.ops import Entry, OpTensor
from parity_cli.model.place import Stage

_OTHER: dict[OneSide, OneSide] = {
    "baseline_only": "candidate_only",
    "candidate_only": "baseline_only",
}
_LONGEST_TAIL = 256
_ITEM = "aten::_local_scalar_dense"  # it only hands a value to Python


class Result(NamedTuple):
    row: Row
    tensor: OpTensor


class Leftovers:
    def __init__(self, judge: ValueJudge) -> None:
        self._judge = judge
        # By digest: outputs of unpaired calls that no later call has read.
        self._unread: dict[OneSide, dict[str, Result]] = {side: {} for side in _OTHER}
        # By name: the latest value of each parameter or buffer that either side changed.
        self._weights: dict[OneSide, dict[str, Result]] = {side: {} for side in _OTHER}
        # The outputs of the last paired call, and of the unpaired ones since.
        self._tails: dict[OneSide, deque[Result]] = {s: deque(maxlen=_LONGEST_TAIL) for s in _OTHER}
        self.unverified = 0

    def follow(self, row: Row, entry: Entry, side: OneSide) -> None:
        unread = self._unread[side]
        for tensor in entry.inputs if unread else ():
            unread.pop(tensor.digest or "", None)
        measured = [tensor for tensor in entry.outputs if tensor.digest]
        if measured and entry.name != _ITEM:
            if row.baseline:
                self._tails[side].clear()
            self._tails[side].extend(Result(row, tensor) for tensor in measured)
        for tensor in measured:
            if row.status == side:
                unread[tensor.digest or ""] = Result(row, tensor)
            if tensor.mutated and tensor.name and not tensor.name.endswith(".grad"):
                self._weights[side][tensor.name] = Result(row, tensor)
                before = next((t for t in entry.inputs if t.path == tensor.path), None)
                if before and before.digest:
                    self._weights[_OTHER[side]].setdefault(tensor.name, Result(row, before))

    def maker(self, baseline: OpTensor, candidate: OpTensor) -> Row | None:
        """The unpaired call that made one of these two inputs."""
        made = self._unread["candidate_only"].get(candidate.digest or "")
        made = made or self._unread["baseline_only"].get(baseline.digest or "")
        return made.row if made else None

    def settle(self, state: Sequence[Row]) -> list[tuple[Result, Result]]:
        """The baseline's and the candidate's results that should agree, and do not."""
        conflicts = [
            *self._conflicting_weights(),
            *self._conflicting_results(),
            *self._conflicting_state(state),
        ] or list(self._conflicting_ends())
        for side in _OTHER:
            self._unread[side].clear()
            self._weights[side].clear()
            self._tails[side].clear()
        return conflicts

    def _agree(self, ours: Result, theirs: Result) -> bool:
        return self._judge.agrees(ours.row.entry, ours.tensor, theirs.tensor)

    def _conflicting_weights(self) -> Iterator[tuple[Result, Result]]:
        for name, ours in self._weights["baseline_only"].items():
            theirs = self._weights["candidate_only"].get(name)
            unpaired = theirs and not (ours.row.baseline and theirs.row.baseline)
            if theirs and unpaired and not self._agree(ours, theirs):
                yield ours, theirs

    def _conflicting_state(self, state: Sequence[Row]) -> Iterator[tuple[Result, Result]]:
        for row in state:
            assert row.baseline is not None
            for ours, theirs in zip(row.baseline.outputs, row.entry.outputs, strict=False):
                if ours.skipped or theirs.skipped or (_is_nothing(ours) and _is_nothing(theirs)):
                    continue
                laid_out_alike = (ours.shape, ours.placement) == (theirs.shape, theirs.placement)
                if ours.digest and theirs.digest and not laid_out_alike:
                    self.unverified += 1
                elif not self._judge.agrees(row.baseline, ours, theirs):
                    blamed = self.maker(ours, theirs) or row
                    yield Result(blamed, ours), Result(blamed, theirs)

    def _conflicting_ends(self) -> Iterator[tuple[Result, Result]]:
        """What a forward pass ends with is its result, whatever came before."""
        baseline, candidate = self._tails.values()
        if not baseline or not candidate:
            return
        ours, theirs = (
            [result for result in tail if result.row is tail[-1].row]
            for tail in (baseline, candidate)
        )
        unpaired = [end[0].row for end in (ours, theirs) if not end[0].row.baseline]
        if not unpaired or any(row.entry.phase is not Stage.FORWARD for row in unpaired):
            return
        rivals = [*product(ours, theirs)]
        if len(unpaired) == 1:
            rivals = [(b, c) for b, c in rivals if _replaces(unpaired[0], b.tensor, c.tensor)]
        else:  # either side may go on from the result
            rivals += [*product(ours, candidate), *product(baseline, theirs)]
        if rivals and not any(self._agree(*pair) for pair in rivals):
            yield rivals[0]

    def _conflicting_results(self) -> Iterator[tuple[Result, Result]]:
        baseline, candidate = self._unread["baseline_only"], self._unread["candidate_only"]
        rivals: dict[object, list[Result]] = {}
        for digest, theirs in candidate.items():
            if digest not in baseline:
                rivals.setdefault(_slot(theirs), []).append(theirs)
        alone = []
        for ours in (result for digest, result in baseline.items() if digest not in candidate):
            others = rivals.get(_slot(ours), [])
            twin = next((at for at, other in enumerate(others) if self._agree(ours, other)), None)
            if twin is None:
                alone.append(ours)
            else:
                del others[twin]
        self.unverified += len(alone) + sum(map(len, rivals.values()))
        return ((ours, rivals[_slot(ours)][0]) for ours in alone if rivals.get(_slot(ours)))


def _is_nothing(tensor: OpTensor) -> bool:
    """A gradient of zeros stands for no gradient."""
    summary = tensor.summary
    zeros = summary is not None and summary.min == summary.max == 0 and not tensor.non_finite
    return zeros or tensor.digest is None


def _replaces(extra: Row, baseline: OpTensor, candidate: OpTensor) -> bool:
    """Whether an extra last call stands for the result, and is no figure worked out for a log."""
    read = (tensor.shape for tensor in extra.entry.inputs)
    return baseline.shape == candidate.shape and baseline.shape in read


def _slot(result: Result) -> object:
    """Results in one slot are taken to mean the same thing."""
    entry, tensor = result.row.entry, result.tensor
    return entry.phase, tensor.name or entry.module, tensor.shape
