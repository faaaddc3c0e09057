"""Which of the two models' final outputs stand for one another."""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity_cli.capture.modules import tensors_in
from parity_cli.capture.replay.layouts import NEAR, PLAIN, Layout, Layouts, distance
from parity_cli.capture.replay.trees import is_inexact, leaves
from parity_cli.model.names import pattern_of

_ALIKE = 0.5
_MOST_TRIED = 16


class Match(NamedTuple):
    baseline: str
    candidate: str
    layout: Layout


def outputs_of(result: Any) -> tuple[dict[str, Tensor], set[str]]:
    """Every tensor, and the paths of those outside objects such as a cache."""
    found, plain = {}, {path for path, _ in tensors_in(result)}
    for path, leaf in leaves(result):
        is_array = isinstance(leaf, np.ndarray | np.number) and leaf.dtype.kind in "biufc"
        if is_array or (isinstance(leaf, int | float) and "." not in path):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Tensor) and not leaf.is_nested and leaf.numel():
            found[path] = leaf.detach().to_dense()
    return found, plain | {path for path in found if "." not in path}


@dataclass
class Outputs:
    baseline: dict[str, Tensor]
    candidate: dict[str, Tensor]
    plain: set[str]  # the baseline's that lie outside a cache
    unset: set[str]  # where the candidate has None
    matches: list[Match] = field(default_factory=list)
    misshapen: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        ours, theirs = dict(self.baseline), dict(self.candidate)
        for path in [path for path in ours if path in theirs]:
            if ours[path].shape == theirs[path].shape and _same_kind(ours[path], theirs[path]):
                self.matches.append(Match(path, path, PLAIN))
                del ours[path], theirs[path]
        layouts = Layouts()
        for path, value in list(ours.items()):
            fitting = [k for k, x in theirs.items() if x.numel() == value.numel()]
            fitting = [k for k in fitting if _same_kind(value, theirs[k])][:_MOST_TRIED]
            fits = {k: _fit(layouts, value, theirs[k]) for k in fitting}
            fits = {k: x for k, x in fits.items() if not _scrambled(x[0], value, theirs[k])}
            best = min(fits, key=lambda k: fits[k][1], default=None)
            if best is not None and (path in self.plain or fits[best][1] < _ALIKE):
                self.matches.append(Match(path, best, fits[best][0]))
                del ours[path], theirs[best]
        self.misshapen = [(path, path) for path in ours if path in theirs and path in self.plain]
        largest = [max(x, key=lambda k: x[k].numel(), default=None) for x in self._plain_and_all()]
        if not self.misshapen and largest[0] in ours and largest[1] in theirs:
            self.misshapen = [(str(largest[0]), str(largest[1]))]

    def _plain_and_all(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return {k: x for k, x in self.baseline.items() if k in self.plain}, self.candidate

    @property
    def holes(self) -> list[str]:
        """What the candidate lacks of a cache or a list that it does return."""
        kinds = {pattern_of(ours) for ours, theirs, _ in self.matches if ours == theirs}
        lone = (path for path in self.lone[0] if "." in path)
        return [path for path in lone if pattern_of(path) in kinds or path in self.unset]

    @property
    def lone(self) -> tuple[list[str], list[str]]:
        paired = [*self.matches, *self.misshapen]
        ours, theirs = ({pair[at] for pair in paired} for at in (0, 1))
        return [k for k in self.baseline if k not in ours], [
            k for k in self.candidate if k not in theirs
        ]


def _same_kind(first: Tensor, second: Tensor) -> bool:
    return is_inexact(first) == is_inexact(second) and first.is_complex() == second.is_complex()


def _scrambled(layout: Layout, ours: Tensor, theirs: Tensor) -> bool:
    """A reshape where a transpose was meant keeps the values, and cuts across the axes."""
    first, second = ({1, *accumulate(x.shape, mul)} for x in (ours, theirs))
    return layout is PLAIN and not (first <= second or second <= first)


def _fit(layouts: Layouts, ours: Tensor, theirs: Tensor) -> tuple[Layout, float]:
    """Outputs of one shape must also be in one order."""
    if ours.shape == theirs.shape:
        return PLAIN, distance(ours, theirs).relative
    layout, found = layouts.fit(ours, theirs)
    return layout, 0.0 if found.relative <= NEAR else found.relative
