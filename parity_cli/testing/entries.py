"""The lines of a CompareReport."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart
from parity_cli.numerics.rows import RATIO_METRICS
from parity_cli.reports.screen import plain, table
from parity_cli.terms.gates import Gate, entry_for
from parity_cli.terms.tensors import TensorLimit
from parity_cli.testing.gate_registry import FREEZE_IT, NEVER_FROZEN, GateResult
from parity_cli.testing.metrics import ERROR_STATS, measure_pair

_ABSENT_FROM = {"missing_tensor": "candidate", "extra_tensor": "baseline", "missing": "both"}


class Entry(Struct, frozen=True, kw_only=True):
    name: str
    metric: str
    value: float | None
    gate: Gate | None
    verdict: Verdict | None = None  # None: measured, but not judged
    stats: dict[str, Any] = {}
    note: str = ""

    @property
    def passed(self) -> bool | None:
        return None if self.verdict is None else self.verdict is Verdict.PASS

    def fields(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in self.__struct_fields__}
        return own | {"gate": self.gate and self.gate.fields(), "passed": self.passed}


def measured_entry(compared: ComparedPair, gate: Gate | None, shown: TensorLimit) -> Entry:
    """A gated pair shows its gate's metric, and any other the one that `shown` bounds."""
    pair, measured = compared.pair, compared.measured
    metric = gate.metric if gate else shown.bounds[0].metric
    stats: dict[str, Any] = {
        "baseline_shape": pair.baseline.shape,
        "candidate_shape": pair.candidate.shape,
        "baseline_dtype": pair.baseline.dtype,
        "candidate_dtype": pair.candidate.dtype,
    }
    if measured is not None:
        stats |= {name: measured.metric(name) for name in ERROR_STATS}
        if gate is None and (metric in RATIO_METRICS or shown.mask):
            measured = measure_pair(pair, shown)
    note = ""
    if pair.baseline.shape != pair.candidate.shape:
        note = "shape mismatch"
    elif pair.baseline.dtype != pair.candidate.dtype:
        note = f"{pair.baseline.dtype} against {pair.candidate.dtype}"
    value = None if measured is None else measured.metric(metric)
    verdict = compared.row.verdict
    return Entry(
        name=pair.name,
        metric=metric,
        value=value,
        gate=gate,
        verdict=verdict,
        stats=stats,
        note=note,
    )


def absent_entries(
    findings: Sequence[Finding], gates: Mapping[str, Gate], metric: str
) -> Iterator[Entry]:
    for found in findings:
        if found.name and (side := _ABSENT_FROM.get(found.code)):
            gate = entry_for(gates, found.name)
            yield Entry(
                name=found.name,
                metric=gate.metric if gate else metric,
                value=None,
                gate=gate,
                verdict=found.verdict,
                stats={"missing": side},
                note=f"missing from {'both sides' if side == 'both' else 'the ' + side}",
            )


def gate_finding(result: GateResult) -> Finding:
    """Why a gate is not PASS."""
    name, gate = result.name, result.gate
    if result.verdict is Verdict.BLOCKED:
        return blocked("gate_not_frozen", f"{name}: {NEVER_FROZEN}", FREEZE_IT, name=name)
    shown = "absent" if result.value is None else apart(result.value, gate.threshold)[0]
    message = f"{name}: {gate.metric} is {shown}"
    return fail("out_of_tolerance", message, name=name, details={"limit": f"{gate} (gate)"})


def entry_table(entries: Sequence[Entry]) -> str:
    header = ("name", "metric", "value", "gate", "verdict", "note")
    return plain(table(header, map(_cells, entries)))


def _cells(entry: Entry) -> list[str]:
    gate, value = entry.gate, entry.value
    shown = "-" if value is None else apart(value, gate.threshold if gate else value)[0]
    bound = f"{gate.sign}{gate.threshold:.15g}" if gate else "-"
    return [entry.name, entry.metric, shown, bound, entry.verdict or "-", entry.note]
