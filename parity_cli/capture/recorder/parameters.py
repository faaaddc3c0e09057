"""Probes of weights, buffers, gradients, updates and optimizer state on one rank."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from parity_cli.capture.modules import Model, buffers_of, parameters_of
from parity_cli.capture.recorder.measure import real, start_norms, start_survey
from parity_cli.capture.recorder.selection import Selection
from parity_cli.capture.recorder.shards import Box, box_of, is_distributed, layout_of, local, summed
from parity_cli.model import probes
from parity_cli.numerics.survey import Survey

PieceKey = tuple[str, str, str | None]  # stage, name, optimizer state
_WITH_DIAGONAL = (probes.WEIGHT_BEFORE, probes.GRAD_BEFORE_CLIP)  # where a transposition starts


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor."""

    box: Box
    layout: dict[str, Any]
    survey: Survey
    values: NDArray[np.float64] | None
    diagonal: float | None = None


@dataclass
class Tensors:
    """What one rank held in one step."""

    pieces: dict[PieceKey, Piece] = field(default_factory=dict)
    # Stage -> the norm of each gradient's part. A tied parameter counts once.
    norms: dict[str, dict[tuple[str, Box], float]] = field(default_factory=dict)
    tied: list[list[str]] = field(default_factory=list)


@dataclass(eq=False)
class Watched:
    """One parameter."""

    names: list[str]
    tensor: Tensor
    main: Tensor  # what the optimizer changes: the parameter itself, or its master copy
    optimizer: Optimizer | None = None
    probed: list[str] = field(default_factory=list)  # those of `names` that were selected

    def gradient(self) -> Tensor | None:
        candidates = (self.main.grad, getattr(self.tensor, "main_grad", None), self.tensor.grad)
        return next((summed(found) for found in candidates if found is not None), None)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        # A ZeroRedundancyOptimizer keeps this rank's share of the state in `optim`.
        holder = getattr(self.optimizer, "optim", self.optimizer)
        for name, value in ({} if holder is None else holder.state.get(self.main, {})).items():
            if isinstance(value, Tensor | int | float):
                yield str(name), summed(torch.as_tensor(value))


def watch(model: Model, optimizers: Sequence[Optimizer], selection: Selection) -> list[Watched]:
    watched: dict[int, Watched] = {}
    for name, tensor in parameters_of(model).items():
        watched.setdefault(id(tensor), Watched([], tensor, tensor)).names.append(name)
    foreign = []
    for optimizer in optimizers:
        for tensor in (found for group in optimizer.param_groups for found in group["params"]):
            if id(tensor) in watched:
                watched[id(tensor)].optimizer = optimizer
            else:
                foreign.append((tensor, optimizer))
    idle = [
        found for found in watched.values() if found.tensor.requires_grad and not found.optimizer
    ]
    if [found.tensor.shape for found in idle] == [tensor.shape for tensor, _ in foreign]:
        for found, master in zip(idle, foreign, strict=True):
            found.main, found.optimizer = master
    else:
        for index, (tensor, optimizer) in enumerate(foreign):
            watched[id(tensor)] = Watched([f"(optimizer).{index}"], tensor, tensor, optimizer)
    for found in watched.values():
        found.probed = list(filter(selection.has_name, found.names))
    return list(watched.values())


def is_outdated(watched: list[Watched], model: Model) -> bool:
    """Whether the loop has replaced or added a parameter. FSDP2 swaps its own all the time."""
    if any(is_distributed(found.tensor) for found in watched):
        return False
    known = {name: found.tensor for found in watched for name in found.names}
    return any(known.get(name) is not tensor for name, tensor in parameters_of(model).items())


def _diagonal(values: Tensor, box: Box) -> Tensor | None:
    """This part's sum of t[i, i, ...], which transposing keeps and other reorderings do not."""
    if len(box.whole) < 2 or box.whole[0] != box.whole[1] or values.shape != box.shape:
        return None
    return real(values.diagonal(box.offsets[0] - box.offsets[1])).sum(dtype=torch.float64)


class ParameterProbes:
    """One step's readings. Each is taken at most once: the first call counts."""

    def __init__(self, watched: list[Watched], stages: list[str], exact_up_to: int) -> None:
        self._watched, self._stages, self._exact_up_to = watched, stages, exact_up_to
        self._pieces: dict[PieceKey, Callable[[], Piece]] = {}
        self._norms: list[tuple[str, list[tuple[str, Box]], Callable[[], list[float]]]] = []
        self._read: dict[str, set[Watched]] = {
            probes.GRAD_BEFORE_CLIP: set(),
            probes.GRAD_AFTER_CLIP: set(),
        }
        self._old_weights: dict[Watched, Tensor] = {}

    def read_start(self, model: Model, selection: Selection) -> None:
        for found in self._watched:
            self._probe([probes.WEIGHT_BEFORE], found.probed, found.tensor)
        self.read_buffers(probes.BUFFER, model, selection)

    def read_buffers(self, stage: str, model: Model, selection: Selection) -> None:
        for name, buffer in buffers_of(model).items() if stage in self._stages else ():
            self._probe([stage], [name] if selection.has_name(name) else [], buffer)

    def read_unclipped_gradients(self) -> None:
        self._read_gradients([probes.GRAD_BEFORE_CLIP], self._watched, None)

    def read_final_gradients(self, optimizer: Optimizer | None = None) -> None:
        """Those of `optimizer` and those that no optimizer has, or else all that are left."""
        watched = [
            w for w in self._watched if optimizer is None or w.optimizer in (optimizer, None)
        ]
        # GradScaler leaves it to a fused optimizer to unscale.
        scale = getattr(optimizer, "grad_scale", None)
        self._read_gradients([probes.GRAD_BEFORE_CLIP, probes.GRAD_AFTER_CLIP], watched, scale)
        self._read_gradients([probes.GRAD_AFTER_CLIP], watched, scale)
        for found in watched if probes.UPDATE in self._stages else ():
            if found.probed and found.tensor.requires_grad and found not in self._old_weights:
                self._old_weights[found] = local(found.main).clone()

    def finish(self) -> Tensors:
        self.read_final_gradients()
        for found in self._watched if self._stages else ():
            if (old := self._old_weights.pop(found, None)) is not None:
                update = local(found.main) - old.to(torch.promote_types(old.dtype, torch.float32))
                self._probe([probes.UPDATE], found.probed, found.main, update)
            self._probe([probes.WEIGHT_AFTER], found.probed, found.main)
            for state, tensor in found.state() if probes.OPTIMIZER_STATE in self._stages else ():
                self._probe([probes.OPTIMIZER_STATE], found.probed, tensor, state=state)
        tensors = Tensors({key: piece() for key, piece in self._pieces.items()})
        tensors.tied = [found.names for found in self._watched if len(found.names) > 1]
        for stage, parts, norms in self._norms:
            tensors.norms.setdefault(stage, {}).update(zip(parts, norms(), strict=True))
        return tensors

    def _read_gradients(
        self, stages: list[str], watched: Iterable[Watched], scale: Tensor | None
    ) -> None:
        unread = [found for found in watched if found not in self._read[stages[0]]]
        parts, gradients = [], []
        for found in unread:
            if (gradient := found.gradient()) is not None:
                values = local(gradient) if scale is None else local(gradient) / scale
                self._probe(stages, found.probed, gradient, values)
                parts.append((found.names[0], box_of(gradient)))
                gradients.append(values)
        norms = start_norms(gradients)
        for stage in stages:
            self._read[stage].update(unread)
            self._norms.append((stage, parts, norms))

    def _probe(
        self,
        stages: list[str],
        names: list[str],
        tensor: Tensor,
        values: Tensor | None = None,
        *,
        state: str | None = None,
    ) -> None:
        """`values` stands in for this rank's part of `tensor`."""
        keys = [(stage, name, state) for stage in stages if stage in self._stages for name in names]
        if not keys:
            return
        values = local(tensor) if values is None else values
        box, layout = box_of(tensor), layout_of(tensor)
        survey = start_survey(values, box.starts())
        small = tensor.numel() <= self._exact_up_to and not tensor.is_complex()
        kept = real(values).to(torch.float64, copy=True) if small else None
        trace = _diagonal(values, box) if not small and stages[0] in _WITH_DIAGONAL else None

        def piece() -> Piece:
            numbers = None if kept is None else kept.cpu().numpy()
            return Piece(box, layout, survey(), numbers, None if trace is None else trace.item())

        self._pieces |= dict.fromkeys(keys, piece)
