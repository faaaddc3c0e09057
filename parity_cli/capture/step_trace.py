"""The trace of one call of a module's `training_step`."""

from collections.abc import Iterable, Mapping
from typing import Any

from parity_cli.capture.determinism import RNGState, restore_rng_state
from parity_cli.checks.tensors.traces import TRACE_POINTS
from parity_cli.model.names import as_names
from parity_cli.testing.traces import StepTrace, build_step_trace


def trace_training_step(
    module: Any,
    batch: object,
    rng_state: RNGState | None = None,
    trace_points: str | Iterable[str] | None = None,
) -> StepTrace:
    """Run `module.training_step(batch, 0)`, with no backward pass and no optimizer step.

    The trace holds the dict `module.latest_step_trace`, if there is one, and the returned loss
    as `train_loss`; or only `trace_points`. A point that neither trace holds blocks a comparison.
    """
    if rng_state is not None:
        restore_rng_state(rng_state)
    output = module.training_step(batch, 0)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    tensors = dict(getattr(module, "latest_step_trace", None) or {})
    if loss is not None:
        tensors.setdefault("train_loss", loss)
    points = list(tensors if trace_points is None else as_names(trace_points))
    kept = {name: tensor for name, tensor in tensors.items() if name in points}
    return build_step_trace(type(module).__name__, kept, {TRACE_POINTS: points})
