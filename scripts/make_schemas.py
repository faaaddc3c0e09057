"""Write `schemas/` from the records that the code reads and writes: `make schemas`."""

import json
from pathlib import Path

import msgspec

from parity_cli.model import batches, ops
from parity_cli.model.configs import CASE_INVARIANTS
from parity_cli.model.recording import Recording
from parity_cli.model.report import Report
from parity_cli.noise.record import Calibration
from parity_cli.readers.layouts import LayoutFile
from parity_cli.readers.matrix import CaseRecord, Results
from parity_cli.readers.metrics import MetricsRow
from parity_cli.readers.performance import PerformanceRow
from parity_cli.readers.probes import ProbeRecord
from parity_cli.readers.snapshot import Snapshot
from parity_cli.readers.tensors.npz import GoldenRecord
from parity_cli.terms.gate_file import GateFile
from parity_cli.terms.policy import Policy

FOLDER = Path(__file__).parent.parent / "schemas"
# name: (title, record). In those written as strict JSON, a non-finite number is a string.
STRICT = {
    "report": ("What --json writes", Report),
    "snapshot": ("What parity snapshot writes", Snapshot),
}
OTHERS = {
    "policy": ("A policy, in TOML, YAML or JSON", Policy),
    "metrics": ("One line of metrics.jsonl", MetricsRow),
    "performance": ("One line of performance.jsonl", PerformanceRow),
    "probes": ("One line of parameter_probes/rank<R>.jsonl", ProbeRecord),
    "layouts": ("checkpoint/<event>_rank<R>.json", LayoutFile),
    "cases": ("cases/resolved_cases.json", list[CaseRecord]),
    "launches": ("What parity reads of comparison.json", Results),
    "recording": ("recording.json", Recording),
    "noise": ("What parity calibrate writes", Calibration),
    "gates": ("A file of frozen gates", GateFile),
    "batches": ("One line of batches.jsonl", batches.Header | batches.Batch | batches.Footer),
    "goldens": ("The `parity` entry of a golden's __meta__", GoldenRecord),
    "ops": ("One line of ops/rank<R>.jsonl", ops.TraceLine),
}


def with_non_finite_words(node):
    if isinstance(node, list):
        return [with_non_finite_words(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "number":
        return {"anyOf": [node, {"enum": ["nan", "inf", "-inf"]}]}
    return {key: with_non_finite_words(item) for key, item in node.items()}


def requiring(paths):
    """An object in which each dotted path is present."""
    tables = {}
    for path in paths:
        key, _, rest = path.partition(".")
        tables.setdefault(key, []).extend([rest] if rest else [])
    nested = {key: requiring(rest) for key, rest in tables.items() if rest}
    return {"type": "object", "required": list(tables), "properties": nested}


def schemas():
    bodies = {"config": ("trainer_config.resolved.json", requiring(CASE_INVARIANTS))}
    for name, (title, record) in (STRICT | OTHERS).items():
        body = msgspec.json.schema(record)
        bodies[name] = title, with_non_finite_words(body) if name in STRICT else body
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | {"title": title} | body for name, (title, body) in bodies.items()}


def main():
    for name, document in schemas().items():
        (FOLDER / f"{name}.schema.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main()
