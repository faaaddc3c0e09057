"""Making a run a control: a change to its weights of the size of one rounding."""

import os
from collections.abc import Callable
from typing import Any

import torch

from parity_cli.capture.modules import Model, modules_of
from parity_cli.capture.recorder.batches import key_of
from parity_cli.capture.recorder.hooks import Observer, takes_hooks
from parity_cli.capture.recorder.measure import unobserved
from parity_cli.capture.recorder.shards import Held
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.model.attachment import CONTROL_VARIABLE
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.recording import Control
from parity_cli.model.tensors import dtype_name
from parity_cli.numerics.checksum import mix
from parity_cli.numerics.survey import chunks

_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def _epsilon(dtype: object) -> float:
    return _EPSILONS.get(dtype_name(dtype), 0.0)


def control_asked_for(number: int | None, precision: object) -> tuple[int, float | None]:
    """The control's number, 0 for none, and its epsilon if the user chose a precision."""
    if number is None:
        text, _, named = os.environ.get(CONTROL_VARIABLE, "").strip().partition(":")
        if text and not text.isdecimal():
            raise UsageError(f"{CONTROL_VARIABLE} must be like 1 or 1:bfloat16, not {text!r}")
        number, precision = int(text or 0), named or precision
    if not isinstance(number, int) or number < 0:
        raise UsageError(f"control must be a whole number from 1, not {number!r}")
    if precision is not None and not _epsilon(precision):
        raise UsageError(f"{precision!r} is no precision. {suggest(str(precision), _EPSILONS)}")
    return int(number), None if precision is None else _epsilon(precision)


class Perturbation:
    """Changes the weights at once, and again if the first forward pass runs under autocast."""

    def __init__(
        self,
        model: Model,
        watched: list[Watched],
        seed: int,
        epsilon: float | None,
        announce: Callable[[Control], None],
    ) -> None:
        self._watched, self._seed, self._announce = watched, seed, announce
        self._epsilon = 0.0
        self._handles = []
        self._apply(epsilon or max(map(_epsilon, _compute_dtypes(model, watched)), default=0.0))
        for _, module in modules_of(model) if epsilon is None else ():
            if takes_hooks(module):
                hook = Observer(self._on_forward)
                self._handles.append(module.register_forward_pre_hook(hook, prepend=True))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_forward(self, *_: object) -> None:
        for device in {found.tensor.device.type for found in self._watched}:
            if torch.is_autocast_enabled(device):
                self._apply(_epsilon(torch.get_autocast_dtype(device)))
                self.close()

    def _apply(self, epsilon: float) -> None:
        if epsilon <= self._epsilon:
            return
        self._epsilon = epsilon
        with unobserved():
            for found in self._watched:
                key = key_of(f"{self._seed}:{found.names[0]}") >> 1
                done = set()  # a master copy may be a view of the parameter
                for held in found.copies():
                    storage = held.values.untyped_storage().data_ptr()
                    if held.values.is_floating_point() and storage not in done:
                        done.add(storage)
                        _perturb(held, key, epsilon)
        self._announce(Control(seed=self._seed, epsilon=epsilon))


def _compute_dtypes(model: Model, watched: list[Watched]) -> set[Any]:
    dtypes = {found.tensor.dtype for found in watched}
    for _, module in modules_of(model):
        if (state := getattr(module, "_get_fsdp_state", None)) is not None:
            dtypes.add(state()._mp_policy.param_dtype)
        elif "_fsdp_wrapped_module" in module._modules:
            dtypes.add(vars(module)["mixed_precision"].param_dtype)
    return dtypes


def _perturb(held: Held, key: int, epsilon: float) -> None:
    """Each factor is a hash of the element's place, so replicas and layouts all agree."""
    weights = held.values.data  # its version stays, as autograd may have saved it already
    flat = weights.cpu().reshape(-1).clone()
    for stretch, starts in held.region.runs():
        first, runs = torch.from_numpy(starts), flat[stretch].view(len(starts), -1)
        for rows, columns in chunks(*runs.shape, size=1 << 16):
            index = first[rows, None] + torch.arange(columns.start, columns.stop, device="cpu")
            factors = 1 + mix(key, index).to(torch.float64) * (epsilon / 2.0**63)
            runs[rows, columns] = runs[rows, columns].to(torch.float64) * factors
    weights.copy_(flat.view(weights.shape))
