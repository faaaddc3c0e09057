"""What unpaired calls leave behind in a step.

Where structure is accepted, a wrong last operator would otherwise pass: no paired call reads it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from parity_cli.checks.ops.rows import OneSide, Row
from parity_cli.checks.ops.values import ValueJudge
from parity_cli.model.ops import Entry, OpTensor

_OTHER: dict[OneSide, OneSide] = {
    "baseline_only": "candidate_only",
    "candidate_only": "baseline_only",
}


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
        self.unverified = 0

    def follow(self, row: Row, entry: Entry, side: OneSide) -> None:
        unread = self._unread[side]
        for tensor in entry.inputs if unread else ():
            unread.pop(tensor.digest or "", None)
        for tensor in entry.outputs:
            if not tensor.digest:
                continue
            if row.status == side:
                unread[tensor.digest] = Result(row, tensor)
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

    def settle(self) -> list[tuple[Result, Result]]:
        """The baseline's and the candidate's results that should agree, and do not."""
        conflicts = [*self._conflicting_weights(), *self._conflicting_results()]
        for kept in (*self._unread.values(), *self._weights.values()):
            kept.clear()
        return [pair for pair in conflicts if self._judge.has_limit_for(pair[0].row.entry)]

    def _agree(self, ours: Result, theirs: Result) -> bool:
        return self._judge.agrees(ours.row.entry, ours.tensor, theirs.tensor)

    def _conflicting_weights(self) -> Iterator[tuple[Result, Result]]:
        for name, ours in self._weights["baseline_only"].items():
            theirs = self._weights["candidate_only"].get(name)
            unpaired = theirs and not (ours.row.baseline and theirs.row.baseline)
            if theirs and unpaired and not self._agree(ours, theirs):
                yield ours, theirs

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


def _slot(result: Result) -> object:
    """Results in one slot are taken to mean the same thing."""
    entry, tensor = result.row.entry, result.tensor
    return entry.phase, tensor.name or entry.module, tensor.shape
