"""The names that `parity_cli.testing` offers."""

from parity_cli.terms.gates import Gate, as_gate
from parity_cli.testing.batches import BatchRecorder, compare_batch_stream, record_batches
from parity_cli.testing.compare_report import CompareReport, compare_taps
from parity_cli.testing.comparisons import (
    ParityError,
    TensorTolerance,
    assert_parity,
    assert_passed,
    compare_optimizer_step,
    compare_step_trace,
    compare_tensors,
    compare_values,
)
from parity_cli.testing.entries import Entry
from parity_cli.testing.gate_registry import GateLoosenedError, GateRegistry, GateResult
from parity_cli.testing.goldens import Goldens, load_goldens, save_goldens
from parity_cli.testing.logprobs import compare_logprobs
from parity_cli.testing.metrics import (
    argmax_agreement,
    cosine,
    error_stats,
    kl_divergence,
    label_agreement,
    mask_iou,
    masked_pcc,
    max_abs,
    mean_abs,
    pcc,
    rel_l2,
    topk_overlap,
)
from parity_cli.testing.taps import NULL_TAPS, TapRegistry
from parity_cli.testing.traces import (
    StepTrace,
    TensorSummary,
    build_step_trace,
    scalar_trace_value,
    summarize_tensor,
    tensor_sha256,
)

__all__ = [
    "NULL_TAPS",
    "BatchRecorder",
    "CompareReport",
    "Entry",
    "Gate",
    "GateLoosenedError",
    "GateRegistry",
    "GateResult",
    "Goldens",
    "ParityError",
    "StepTrace",
    "TapRegistry",
    "TensorSummary",
    "TensorTolerance",
    "argmax_agreement",
    "as_gate",
    "assert_parity",
    "assert_passed",
    "build_step_trace",
    "compare_batch_stream",
    "compare_logprobs",
    "compare_optimizer_step",
    "compare_step_trace",
    "compare_taps",
    "compare_tensors",
    "compare_values",
    "cosine",
    "error_stats",
    "kl_divergence",
    "label_agreement",
    "load_goldens",
    "mask_iou",
    "masked_pcc",
    "max_abs",
    "mean_abs",
    "pcc",
    "record_batches",
    "rel_l2",
    "save_goldens",
    "scalar_trace_value",
    "summarize_tensor",
    "tensor_sha256",
    "topk_overlap",
]
