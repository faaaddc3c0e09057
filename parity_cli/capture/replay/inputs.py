"""Which of its inputs a model writes to."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from parity_cli.capture.export.subject import Case
from parity_cli.capture.replay.staging import unobserved
from parity_cli.capture.replay.trees import is_dense, version_of


class Inputs:
    def __init__(self, case: Case) -> None:
        self.now = {name: x.detach() for name, x in case.tensors().items() if is_dense(x)}
        self.given = {name: tensor.clone() for name, tensor in self.now.items()}
        self.writers: dict[str, str] = {}  # the innermost module that first wrote to each

    @contextmanager
    def watched(self, module: str) -> Iterator[None]:
        before = self._versions()
        yield
        for name, version in self._versions().items():
            if version != before[name]:
                self.writers.setdefault(name, module)

    def _versions(self) -> dict[str, int]:
        with unobserved():
            return {name: version_of(tensor) for name, tensor in self.now.items()}

    def changed(self, name: str) -> bool:
        """By value, since a kernel may leave the version as it was."""
        return not _equal(self.given[name], self.now[name])

    def like(self, tensor: Tensor) -> list[str]:
        """The inputs that began with these values, in any order and as any dtype rounds them."""
        return [name for name, own in self.given.items() if _same_values(own, tensor)]


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 0, 0, True).all())


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.numel() != second.numel() or first.is_complex() != second.is_complex():
        return False
    ours, theirs = (
        (x.real if x.is_complex() else x).cpu().double().flatten().sort().values
        for x in (first, second)
    )
    return torch.allclose(ours, theirs, rtol=2**-7, atol=2**-14, equal_nan=True)
