"""A judgement and a row for every pair. Of many that fare alike, the first is judged for all."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.checks.tensors.judging import Judgement, judge, tensor_row
from parity_cli.checks.tensors.order import in_order_of_time
from parity_cli.checks.tensors.storage import weighted_files
from parity_cli.model.errors import EvidenceError
from parity_cli.model.exhibits import TensorRow
from parity_cli.model.verdict import Verdict
from parity_cli.numerics.request import Measured
from parity_cli.numerics.results import Result, Results
from parity_cli.numerics.scans import Scans, shared
from parity_cli.terms.limits import Standard
from parity_cli.terms.terms import Terms

_UNREAD = Judgement(verdict=Verdict.BLOCKED)
_NO_ROW = TensorRow(name=None, verdict=None, max_abs=None, rel_l2=None, pcc=None)


class Judged:
    """It takes each run as it is measured, then the rest. Its lists have an item for each pair."""

    def __init__(self, pairs: Sequence[Pair], standards: Sequence[Standard], terms: Terms) -> None:
        self._pairs, self.standards, self._terms = pairs, standards, terms
        self.results = Results({}, [])
        self.weighted: set[int] = set()  # as `weighted_files` has them; no run holds such a pair
        # The figures in a judgement are those of the pair that it was made for.
        self.judgements = [_UNREAD] * len(pairs)
        self.rows = [_NO_ROW] * len(pairs)
        self._judged_singly: list[int] = []

    def finish(self, results: Results) -> None:
        self.results = results
        self.weighted = weighted_files(
            (self._pairs[at], self.standards[at].limit, result)
            for at, result in results.singles.items()
        )
        left: Iterable[int] = results.singles
        if self._terms.noise:  # it keeps what it is shown, and takes the first for the earliest
            left = in_order_of_time([pair.place for pair in self._pairs])
        for at in left:
            self._take_one(at, results[at])

    def in_full(self, at: int, result: Result) -> tuple[Measured | None, Judgement]:
        """The pair's measurement, and its very own judgement."""
        if isinstance(result, EvidenceError):
            return None, _UNREAD
        pair = self._pairs[at]
        measured = result if pair.baseline.shape == pair.candidate.shape else None
        weighted = id(pair.sets) in self.weighted
        return measured, judge(pair, self.standards[at], measured, self._terms, weighted)

    def extremes(self) -> list[int]:
        """Pairs among which are one of each kind, and those with the largest gaps."""
        largest = (
            int(run.numbers[column.argmax()])
            for run in self.results.runs
            for column in (run.max_abs, run.max_rel, run.relative_gap)
        )
        return [*self._judged_singly, *largest]

    def _take_one(self, at: int, result: Result) -> None:
        measured, judgement = self.in_full(at, result)
        self.rows[at] = tensor_row(self._pairs[at], self.standards[at].limit, measured, judgement)
        self.judgements[at] = judgement
        self._judged_singly.append(at)

    def take_run(self, run: Scans) -> None:
        """A limit on each element asks only whether any differs, and whether any is outside."""
        if self._terms.noise:  # runs arrive in any order, so `finish` takes their pairs
            return
        rows, judgements, firsts = self.rows, self.judgements, dict[object, int]()
        figures = run.figures()
        repeating = run.differing, run.outside, run.non_finite, run.furthest, figures[0]
        columns = run.numbers.tolist(), *map(shared, repeating), *figures[1:].tolist(), *run.worst()
        for (
            at, differing, outside, non_finite, furthest,
            max_abs, mean_abs, rel_l2, pcc, cosine, slope,
            worst_index, worst_baseline, worst_candidate,
        ) in zip(*columns, strict=True):  # fmt: skip
            pair, standard = self._pairs[at], self.standards[at]
            place = pair.place
            fate = differing > 0, outside > 0, furthest > 0
            kind = id(standard), id(pair.sets), place.stage, fate
            if non_finite or (first := firsts.get(kind)) is None:
                self._take_one(at, run.measured(at))
                if not non_finite and self._goes_by_elements(at):
                    firsts[kind] = at
                continue
            judgements[at] = judgement = judgements[first]
            if not differing:
                rows[at] = replace(rows[first], name=place.name, order=place.order)
                continue
            by_gap = furthest and judgement.code != "dtype_mismatch"
            rows[at] = replace(
                rows[first],
                name=place.name,
                order=place.order,
                differing=differing,
                out_of_tolerance=outside,
                max_abs=max_abs,
                mean_abs=mean_abs,
                rel_l2=rel_l2,
                pcc=pcc,
                cosine=cosine,
                slope=slope,
                worst_index=worst_index,
                worst_baseline=worst_baseline,
                worst_candidate=worst_candidate,
                over_limit=furthest if by_gap else judgement.over_limit,
            )

    def _goes_by_elements(self, at: int) -> bool:
        """Whether nothing has a say but a limit on each element."""
        standard = self.standards[at]
        return standard.limit.elements is not None and not (standard.limit.bounds or standard.use)
