"""Probes of weights, buffers, gradients, updates and optimizer state on one rank."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from parity_cli.capture.modules import Model, buffers_of
from parity_cli.capture.recorder.device.reading import Reading, Scale
from parity_cli.capture.recorder.device.transfer import fetch
from parity_cli.capture.recorder.measure import real, start_norms, start_part_survey
from parity_cli.capture.recorder.regions import Region
from parity_cli.capture.recorder.selection import Selection
from parity_cli.capture.recorder.shards import Held
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.model import probes
from parity_cli.numerics.survey import Survey

PieceKey = tuple[str, str, str | None]  # stage, name, optimizer state
_WITH_DIAGONAL = (probes.WEIGHT_BEFORE, probes.GRAD_BEFORE_CLIP)  # where a transposition starts


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor."""

    region: Region
    layout: dict[str, Any]
    survey: Survey
    values: NDArray[np.float64] | None
    diagonal: float | None = None


@dataclass
class Tensors:
    """What one rank held in one step."""

    pieces: dict[PieceKey, Piece] = field(default_factory=dict)
    # Stage -> the norm of each gradient's part. A tied parameter counts once.
    norms: dict[str, dict[tuple[str, Region], float]] = field(default_factory=dict)
    tied: list[list[str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the probed parameters, in the model's order


class _Kept(NamedTuple):
    """Weights from before the update."""

    values: Tensor
    origin: Tensor
    version: int


@lru_cache(maxsize=256)
def _diagonal_of(region: Region, device: torch.device) -> Tensor:
    return torch.from_numpy(region.diagonal()).to(device)


def _diagonal(reading: Reading, region: Region) -> Tensor | None:
    """This part's sum of t[i, i, ...], which transposing keeps and other reorderings do not."""
    if len(region.whole) < 2 or region.whole[0] != region.whole[1]:
        return None
    if region.is_whole and reading.values.shape == region.whole:
        picked = reading.viewed(Tensor.diagonal)
    else:
        picked = reading.viewed(lambda values: values.take(_diagonal_of(region, values.device)))
    return real(picked.computed()).sum(dtype=torch.float64)


class ParameterProbes:
    """One step's readings. Each is taken at most once: the first call counts."""

    def __init__(self, watched: list[Watched], stages: list[str], exact_up_to: int) -> None:
        self.watched, self._stages, self._exact_up_to = watched, stages, exact_up_to
        self._pieces: dict[PieceKey, Callable[[], Piece]] = {}
        self._norms: list[tuple[str, list[tuple[str, Region]], Callable[[], list[float]]]] = []
        self._read: dict[str, set[str]] = {
            probes.GRAD_BEFORE_CLIP: set(),
            probes.GRAD_AFTER_CLIP: set(),
        }
        self._kept: dict[str, _Kept] = {}

    def read_start(self, model: Model, selection: Selection) -> None:
        for found in self.watched if probes.WEIGHT_BEFORE in self._stages else ():
            self._probe([probes.WEIGHT_BEFORE], found.probed, found.weights())
        self.read_buffers(probes.BUFFER, model, selection)
        self.keep_weights(self.watched)  # a step that a CUDA graph replays calls no hook

    def keep_weights(self, watched: Iterable[Watched], *, again: bool = False) -> None:
        """Copy the weights that the update is measured from, unless the copy is still good."""
        for found in watched if probes.UPDATE in self._stages else ():
            kept = self._kept.pop(found.names[0], None)
            if not (found.probed and found.trainable) or (held := found.master()) is None:
                continue
            version = held.origin._version
            if again or kept is None or kept.origin is not held.origin or kept.version != version:
                kept = _Kept(held.values.clone(), held.origin, version)
            self._kept[found.names[0]] = kept

    def read_buffers(self, stage: str, model: Model, selection: Selection) -> None:
        for name, buffer in buffers_of(model).items() if stage in self._stages else ():
            if selection.has_name(name):
                self._probe([stage], [name], Held.of(buffer))

    def read_unclipped_gradients(self, is_ready: Callable[[Watched], bool], scale: Scale) -> None:
        self._read_gradients([probes.GRAD_BEFORE_CLIP], filter(is_ready, self.watched), scale)

    def read_final_gradients(self, optimizer: Optimizer, scale: Scale) -> None:
        """Those that `optimizer` is about to use, and those that no optimizer has."""
        due = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        done = self._read[probes.GRAD_AFTER_CLIP]
        watched = [
            found
            for found in self.watched
            if (found.optimizer is None or id(found.main) in due) and found.names[0] not in done
        ]
        self._read_clipped_gradients(watched, scale)
        self.keep_weights(watched)

    def finish(self) -> Tensors:
        self._read_clipped_gradients(self.watched, None)
        for found in self.watched if self._stages else ():
            if found.probed and (held := found.master()) is not None:
                self._read_end(found, held)
        tensors = Tensors({key: piece() for key, piece in self._pieces.items()})
        tensors.tied = [found.names for found in self.watched if len(found.names) > 1]
        tensors.names = [name for found in self.watched if self._stages for name in found.probed]
        for stage, parts, norms in self._norms:
            tensors.norms.setdefault(stage, {}).update(zip(parts, norms(), strict=True))
        return tensors

    def _read_end(self, found: Watched, held: Held) -> None:
        kept = self._kept.pop(found.names[0], None)
        if kept is not None and kept.values.shape == held.values.shape:
            update = Reading(held.values, minus=kept.values.to(held.values.device))
            self._probe([probes.UPDATE], found.probed, held, update)
        self._probe([probes.WEIGHT_AFTER], found.probed, held)
        for state, part in found.state() if probes.OPTIMIZER_STATE in self._stages else ():
            self._probe([probes.OPTIMIZER_STATE], found.probed, part, state=state)

    def _read_clipped_gradients(self, watched: list[Watched], scale: Scale) -> None:
        self._read_gradients([probes.GRAD_BEFORE_CLIP, probes.GRAD_AFTER_CLIP], watched, scale)
        self._read_gradients([probes.GRAD_AFTER_CLIP], watched, scale)

    def _read_gradients(self, stages: list[str], watched: Iterable[Watched], scale: Scale) -> None:
        unread = [found for found in watched if found.names[0] not in self._read[stages[0]]]
        parts, gradients = [], []
        for found in unread:
            if (held := found.gradient()) is not None:
                self._probe(stages, found.probed, held, Reading(held.values, scale=scale))
                parts.append((found.names[0], held.region))
                gradients.append(held.values)
        norms = start_norms(gradients, scale)
        for stage in stages:
            self._read[stage].update(found.names[0] for found in unread)
            self._norms.append((stage, parts, norms))

    def _probe(
        self,
        stages: list[str],
        names: list[str],
        held: Held,
        reading: Reading | None = None,
        *,
        state: str | None = None,
    ) -> None:
        """`reading` stands in for the values of `held`."""
        keys = [(stage, name, state) for stage in stages if stage in self._stages for name in names]
        if not keys:
            return
        reading = Reading(held.values) if reading is None else reading
        region, layout = held.region, held.layout
        survey = start_part_survey(reading, region)
        small = math.prod(region.whole) <= self._exact_up_to and not held.values.is_complex()
        values = fetch(reading.computed()) if small else None
        summed = _diagonal(reading, region) if not small and stages[0] in _WITH_DIAGONAL else None
        trace = None if summed is None else fetch(summed)

        def piece() -> Piece:
            numbers = None if values is None else values()
            diagonal = None if trace is None else float(trace()[0])
            return Piece(region, layout, survey(), numbers, diagonal)

        self._pieces |= dict.fromkeys(keys, piece)
