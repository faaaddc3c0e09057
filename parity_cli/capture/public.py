"""The names that `import parity_cli.capture` offers."""

from parity_cli.capture.determinism import (
    DeterminismConfig,
    RNGState,
    apply_determinism,
    capture_rng_state,
    restore_rng_state,
)
from parity_cli.capture.export.check import ExportError, ExportResult, check_export
from parity_cli.capture.ops.debug_mode import log_digests, save_debug_mode
from parity_cli.capture.ops.tracer import annotate, record_ops
from parity_cli.capture.recorder.recorder import Recorder
from parity_cli.capture.replay.check import compare_models
from parity_cli.capture.step_trace import trace_training_step

__all__ = [
    "DeterminismConfig",
    "ExportError",
    "ExportResult",
    "RNGState",
    "Recorder",
    "annotate",
    "apply_determinism",
    "capture_rng_state",
    "check_export",
    "compare_models",
    "log_digests",
    "record_ops",
    "restore_rng_state",
    "save_debug_mode",
    "trace_training_step",
]
