"""The names that `import parity_cli` offers."""

from parity_cli.api.calibrate import calibrate
from parity_cli.api.commands import (
    compare,
    compare_batches,
    compare_checkpoints,
    compare_configs,
    compare_curves,
    compare_ops,
    compare_performance,
    compare_probes,
    compare_tensors,
)
from parity_cli.api.gates import gates_check
from parity_cli.api.inspection import inspect
from parity_cli.api.matrix import compare_matrix
from parity_cli.api.rendering import report
from parity_cli.api.schemas import schema
from parity_cli.api.snapshot import snapshot
from parity_cli.api.starter import init
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import Finding
from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.terms.options import Options

__all__ = [
    "CheckResult",
    "EvidenceError",
    "Finding",
    "Options",
    "Report",
    "UsageError",
    "Verdict",
    "calibrate",
    "compare",
    "compare_batches",
    "compare_checkpoints",
    "compare_configs",
    "compare_curves",
    "compare_matrix",
    "compare_ops",
    "compare_performance",
    "compare_probes",
    "compare_tensors",
    "gates_check",
    "init",
    "inspect",
    "report",
    "schema",
    "snapshot",
]
