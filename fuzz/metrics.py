"""The metrics and performance rows of case evidence, read and compared."""

from parity_cli.checks.curves.compare import compare_curves
from parity_cli.checks.curves.request import Request
from parity_cli.checks.performance.compare import compare_performance
from parity_cli.model.steps import StepRange
from parity_cli.model.strict_json import dumps
from parity_cli.readers.metrics import read_metrics
from parity_cli.readers.performance import read_performance
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms
from tests.curves.runs import case_rows, edited, jsonl

_ROWS = edited(case_rows([1, 2, 3]), [1, 2, 3], step_time_seconds=0.5, accuracy=1)
_OTHER = MemoryLocation("other", jsonl(_ROWS).encode())


def seeds():
    odd = edited(_ROWS, 2, lr=[0.1, 0.2], loss=float("nan"), step_skipped=True)
    return [_OTHER.content, jsonl(odd + _ROWS[:1]).encode()]


def parse(data):
    files = MemoryLocation("metrics.jsonl", data), _OTHER
    runs = [read_metrics(file, None) for file in files]
    dumps(compare_curves(*runs, Terms(), Request(metrics=("accuracy",)))[0])
    timings = [read_performance(file, with_ranks=False) for file in files]
    dumps(compare_performance(*timings, Terms(), StepRange(), needed=True))
