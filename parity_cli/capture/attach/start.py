"""Handing one run's initial weights to another, whatever the layout of each."""

from typing import Any

import torch

from parity_cli.capture.modules import Model, parameters_of
from parity_cli.capture.recorder.shards import is_distributed, local, region_of
from parity_cli.model.atomic import atomic_writer
from parity_cli.model.errors import UsageError
from parity_cli.model.wording import some


@torch.no_grad()
def save(model: Model, file: str, *, writes: bool) -> None:
    """Every rank calls it, since shards are gathered."""
    weights = {}
    parameter: Any
    for name, parameter in parameters_of(model).items():
        whole = parameter.full_tensor() if is_distributed(parameter) else parameter
        if writes:
            weights[name] = whole.detach().cpu()
    if writes:
        with atomic_writer(file) as stream:
            torch.save(weights, stream)


@torch.no_grad()
def load(model: Model, file: str) -> None:
    """Buffers stay the run's own: they are computed, and a fault in one must show."""
    weights, parameters = torch.load(file, mmap=True, weights_only=True), parameters_of(model)
    ours, theirs = ({(n, t.shape) for n, t in side.items()} for side in (weights, parameters))
    if unlike := sorted({name for name, _ in ours ^ theirs}):
        raise UsageError(f"--same-start needs equal names and shapes, unlike {some(unlike, 3)}")
    for name, parameter in parameters.items():
        part = weights[name]
        for axis, spans in enumerate(region_of(parameter).spans):
            parts = [part.narrow(axis, span.start, len(span)) for span in spans or [range(0)]]
            part = torch.cat(parts, axis)
        local(parameter).data.copy_(part)  # its version stays: a forward pass may have begun
