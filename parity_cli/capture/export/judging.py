"""Holding one run of the captured model against eager."""

import statistics
from typing import Any

import torch
from msgspec.structs import replace

from parity_cli.checks.tensors.engine import compare_sets, in_memory
from parity_cli.checks.tensors.evidence import Pair, SetPair
from parity_cli.model.names import GRAD
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult
from parity_cli.model.tensors import dtype_name
from parity_cli.terms.limits import Limits
from parity_cli.terms.options import Options
from parity_cli.terms.tensors import TensorLimit, each_element
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import Tolerance

CHECK = "export"
DEFAULT_SOURCE = "the default of check-export"
# A captured model may fuse and reorder, so it is not held to exact equality unless asked.
_RELATIVE_BOUNDS = {
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 3e-5,
    "complex64": 3e-5,
    "float16": 5e-3,
    "bfloat16": 4e-2,
}


def relative_bound(dtype: object) -> float | None:
    return _RELATIVE_BOUNDS.get(dtype_name(dtype))


def _typical_size(value: Any) -> float:
    """The lower median of the magnitudes, which a few large elements cannot raise."""
    if not torch.is_tensor(value) or relative_bound(value.dtype) is None or value.is_meta:
        return 0.0
    sizes = (value if value.layout is torch.strided else value.to_dense()).abs().flatten()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if len(sizes) else 0.0


def _scales(eager: dict[str, Any]) -> dict[str, float]:
    scales = {name: _typical_size(value) for name, value in eager.items()}
    gradients = [name for name, scale in scales.items() if name.startswith(GRAD) and scale]
    if gradients:
        # A gradient that should be zero, as a key bias's, is rounding noise of the others' size.
        floor = statistics.median_low(scales[name] for name in gradients)
        scales |= {name: max(scales[name], floor) for name in scales if name.startswith(GRAD)}
    return scales


def judge(
    eager: dict[str, Any], captured: dict[str, Any], label: str, terms: Terms, options: Options
) -> CheckResult:
    scales, limits = _scales(eager), Limits(terms, CHECK)
    defaults: dict[str, None] = {}

    def default_limit(pair: Pair) -> TensorLimit | None:
        rtol = relative_bound(pair.baseline.dtype)
        if rtol is None or limits.rule_for([pair.name]) or terms.tensors.preset:
            return None
        defaults[
            f"{pair.baseline.dtype}: rtol={rtol:g}, and atol={rtol:g} times the tensor's median "
            f"magnitude, up to 1 ({DEFAULT_SOURCE})"
        ] = None
        atol = float(f"{rtol * min(scales.get(pair.baseline_name, 0.0), 1.0):.2g}")
        return each_element(Tolerance(atol=atol, rtol=rtol, source=DEFAULT_SOURCE))

    # As saved state, so that outputs with no name in common FAIL.
    sets = [SetPair(in_memory(eager, "eager"), in_memory(captured, "captured"), saved_state=True)]
    result = compare_sets(sets, terms, options, check=CHECK, limit_of=default_limit).result
    where = f", at {label}" if label else ""
    return replace(
        result,
        findings=[
            replace(
                found,
                stage=_stage(found.name),
                message=found.message + where,
                # This command has no --rename: both sides are one model.
                details={k: v for k, v in found.details.items() if "--rename" not in v},
            )
            for found in result.findings
        ],
        tensors=[
            replace(row, stage=_stage(row.name), file=label or None) for row in result.tensors
        ],
        limits=[*defaults, *(limit for limit in result.limits if DEFAULT_SOURCE not in limit)],
    )


def _stage(name: str | None) -> Stage:
    return Stage.BACKWARD if name and name.startswith(GRAD) else Stage.FORWARD
