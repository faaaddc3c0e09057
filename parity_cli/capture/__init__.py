"""Recording evidence from PyTorch. The only package that imports torch."""

from parity_cli.capture.export.check import ExportError, ExportResult, check_export
from parity_cli.capture.ops.debug_mode import log_digests, save_debug_mode
from parity_cli.capture.ops.tracer import annotate, record_ops
from parity_cli.capture.recorder.recorder import Recorder

__all__ = [
    "ExportError",
    "ExportResult",
    "Recorder",
    "annotate",
    "check_export",
    "log_digests",
    "record_ops",
    "save_debug_mode",
]
