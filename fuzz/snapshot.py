"""Snapshots, read and compared. They can state any steps, precision and kind of value."""

from parity_cli import snapshot
from parity_cli.checks.curves.compare import compare_curves
from parity_cli.checks.curves.request import Request
from parity_cli.model.strict_json import dumps
from parity_cli.readers.snapshot import read_snapshot
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms
from tests.curves.runs import case_rows, jsonl, log_rows, loss_at, trainer_state


def seeds():
    means = trainer_state([round(loss_at(step), 3) for step in range(1, 13)], 2)
    texts = jsonl(case_rows([1, 2, 3])), jsonl(log_rows([2, 4, 6, 8])), means
    return [dumps(snapshot(MemoryLocation("run", text.encode()))) for text in texts]


_OTHERS = [read_snapshot(MemoryLocation("other", seed)) for seed in seeds()]


def parse(data):
    run = read_snapshot(MemoryLocation("golden.json", data))
    for other in _OTHERS:
        dumps(compare_curves(run, other, Terms(), Request())[0])
