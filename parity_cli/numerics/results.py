"""What the engine gives for a list of requests."""

import math
from collections.abc import Sequence
from typing import Literal, overload

import numpy as np

from parity_cli.model.errors import EvidenceError
from parity_cli.numerics.request import Measured
from parity_cli.numerics.scans import Scans

Result = Measured | EvidenceError
Figure = Literal["baseline_norm", "baseline_spread", "typical"]


class Results(Sequence[Result]):
    """For each request, its measurement, or why its bytes could not be read."""

    def __init__(self, singles: dict[int, Result], runs: list[Scans]) -> None:
        self.singles, self.runs = singles, runs  # `singles` is by the request's number
        self._run_of = np.zeros(len(singles) + sum(len(run.numbers) for run in runs), np.intp)
        for at, run in enumerate(runs):
            self._run_of[run.numbers] = at
        self._columns: dict[Figure, list[float]] = {}

    def __len__(self) -> int:
        return len(self._run_of)

    @overload
    def __getitem__(self, at: int) -> Result: ...
    @overload
    def __getitem__(self, at: slice) -> list[Result]: ...
    def __getitem__(self, at: int | slice) -> Result | list[Result]:
        numbers = range(len(self._run_of))[at]
        if isinstance(numbers, range):
            return [self[number] for number in numbers]
        return self.singles.get(numbers) or self.runs[self._run_of[numbers]].measured(numbers)

    def column(self, figure: Figure) -> list[float]:
        """One figure of every pair, for searching among them. NaN where it was not read."""
        if figure not in self._columns:
            column = np.full(len(self), math.nan)
            for run in self.runs:
                column[run.numbers] = getattr(run, figure)
            for number, result in self.singles.items():
                if isinstance(result, Measured):
                    column[number] = getattr(result.whole, figure)
            self._columns[figure] = column.tolist()
        return self._columns[figure]
