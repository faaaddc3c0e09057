"""One optimizer step on one rank, from its first batch to its report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from parity_cli.capture.recorder.batches import Inputs
from parity_cli.capture.recorder.device.reading import Scale
from parity_cli.capture.recorder.device.transfer import fetch
from parity_cli.capture.recorder.hooks import uncompiled
from parity_cli.capture.recorder.measure import unobserved
from parity_cli.capture.recorder.parameters import ParameterProbes
from parity_cli.capture.recorder.reports import RESERVED
from parity_cli.capture.recorder.shards import is_distributed, local
from parity_cli.model.errors import UsageError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Step:
    parameters: ParameterProbes
    inputs: Inputs = field(default_factory=Inputs)
    rate: float | None = None  # the learning rate that the optimizer used
    _overflows: list[Any] = field(default_factory=list)  # for each call of an optimizer

    @property
    def stepped(self) -> bool:
        return bool(self._overflows) and not any(self._overflows)

    def on_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], scale: Scale
    ) -> Arguments | None:
        """A pre-hook of `optimizer.step`. With a closure, the gradients are yet to be made."""
        if not self._overflows:
            self.rate = learning_rate(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._then_read(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_read(args[1], optimizer), *args[2:]), kwargs
        self._read(optimizer, scale)
        return None

    def _then_read(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def closure_then_read() -> Any:
            loss = closure()
            self._read(optimizer, None)
            return loss

        return closure_then_read

    @uncompiled
    def _read(self, optimizer: Optimizer, scale: Scale) -> None:
        # GradScaler calls a fused optimizer even on overflow, and tells it so in `found_inf`.
        self._overflows.append(getattr(optimizer, "found_inf", False))
        with unobserved():
            self.parameters.read_final_gradients(optimizer, scale)


def learning_rate(optimizer: Optimizer) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return None if rate is None else float(rate)


def start_scalars(scalars: Mapping[str, Any]) -> Callable[[], dict[str, float]]:
    """Those on an accelerator leave it together with the probes."""
    pending = {name: _number(name, value) for name, value in scalars.items()}
    return lambda: {name: number() for name, number in pending.items() if number is not None}


def _number(name: str, value: Any) -> Callable[[], float] | None:
    if name in RESERVED:
        raise UsageError(f"the Recorder writes {name!r} itself; give the scalar another name")
    if isinstance(value, Tensor):
        value = local(value.detach().full_tensor() if is_distributed(value) else value)  # type: ignore[attr-defined]
        if value.numel() == 1 and not value.is_complex():
            numbers = fetch(value)
            return lambda: float(numbers()[0])
    try:
        return None if value is None else float(value).__float__
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} must be one number: {error}") from error
