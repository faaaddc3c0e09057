"""The names that `import parity_cli` offers."""

from parity_cli.api.calibrate import calibrate
from parity_cli.api.commands import COMMANDS, Command, compare
from parity_cli.api.gates import gates_check
from parity_cli.api.inspection import inspect
from parity_cli.api.mapping import map as map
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

# Each registered check has its function. These lines only tell type checkers so.
compare_configs: Command
compare_curves: Command
compare_probes: Command
compare_checkpoints: Command
compare_tensors: Command
compare_batches: Command
compare_ops: Command
compare_performance: Command
compare_logprobs: Command
globals().update({f"compare_{name}": function for name, function in COMMANDS.items()})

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
    "compare_logprobs",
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
__all__ += [f"compare_{name}" for name in COMMANDS if f"compare_{name}" not in __all__]
