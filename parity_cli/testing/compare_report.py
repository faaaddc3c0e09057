"""A table of metrics, each judged by its gate, with one verdict for all of them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, SupportsFloat, cast

from msgspec.structs import replace as changed

from parity_cli.checks.job import Outcome
from parity_cli.checks.tensors.evidence import SetPair, TensorEvidence
from parity_cli.checks.tensors.gated import UNGATED, entry_of, limits_by_gates, require_names
from parity_cli.checks.wording import NO_GATE
from parity_cli.model.atomic import write_atomically
from parity_cli.model.errors import UsageError
from parity_cli.model.finding import Finding
from parity_cli.model.names import as_names
from parity_cli.model.report import CheckResult, Divergence, NotChecked, Report, conclude, joined
from parity_cli.model.source import Location
from parity_cli.model.strict_json import dumps, to_strict
from parity_cli.model.verdict import Verdict
from parity_cli.reports.terminal import format_report
from parity_cli.reports.text import printable
from parity_cli.terms.gates import Gate, GateLike, as_gate, entry_for
from parity_cli.terms.tensors import TensorLimit
from parity_cli.testing.comparisons import ParityError
from parity_cli.testing.entries import (
    Entry,
    absent_entries,
    entry_table,
    gate_finding,
    measured_entry,
)
from parity_cli.testing.gate_registry import GateRegistry, GateResult
from parity_cli.testing.judging import Judge
from parity_cli.testing.metrics import limit_for, require_measured
from parity_cli.testing.sides import as_sets, names_in, narrowed, one_tensor

Gates = GateRegistry | Mapping[str, GateLike]

_CHECK = "tensors"
_SOURCE = "gate"


class CompareReport:
    """PASS once something was gated and all of it agrees. With nothing gated it is BLOCKED.

    With a registry, each gated entry goes through it, and so can freeze. The further keywords
    are `ignore`, `rename`, `map`, `allow_cast`, `equal_nan`, `preset` and `policy`.
    """

    def __init__(
        self,
        title: str = "",
        meta: Mapping[str, Any] | None = None,
        gates: Gates | None = None,
        **options: Any,
    ) -> None:
        self.title = title
        self.meta = dict(meta or {})
        self.created = datetime.now(UTC).isoformat(timespec="seconds")
        self.entries: list[Entry] = []
        self._registry = gates if isinstance(gates, GateRegistry) else None
        self._declared = {} if isinstance(gates, GateRegistry) else dict(gates or {})
        self._judge = Judge.of(options)
        self._parts: list[CheckResult] = []
        # Explained at once, while the tensors still hold what was compared.
        self._first_failure: Report | None = None

    def add(
        self,
        name: str,
        baseline: object,
        candidate: object,
        metric: str = "pcc",
        gate: GateLike | None = None,
        **options: Any,
    ) -> Entry:
        """Measure two tensors, by their gate's own metric where they have a gate.

        The options are the metric's: `axis`, `top_k` and `mask`.
        """
        used = self._gate(name, gate, metric)
        shown = limit_for(used.metric if used else metric, **options)
        limit = UNGATED
        if used is not None:
            # They decide what the gate lets through, so they are frozen with it.
            used = changed(used, **{key: options[key] for key in options.keys() - {"mask"}})
            limit = used.limit(_SOURCE)
            limit = limit if shown.mask is None else replace(limit, mask=shown.mask)
        sets = SetPair(
            one_tensor(name, baseline, "baseline"), one_tensor(name, candidate, "candidate")
        )
        outcome = self._judge.compare(sets, lambda pair: limit)
        entries = self._take(outcome, {name: used} if used else {}, shown)
        ignored = Entry(name=name, metric=metric, value=None, gate=used)
        return entries[0] if entries else ignored

    def add_value(
        self,
        name: str,
        value: SupportsFloat | None,
        metric: str | None = None,
        gate: GateLike | None = None,
        stats: Mapping[str, Any] | None = None,
    ) -> Entry:
        """Judge a figure that was computed elsewhere. `metric` is the gate's by default."""
        used = self._gate(name, gate, metric or "pcc")
        if used and metric not in (None, used.metric):
            raise UsageError(f"{name}: the value is of {metric}, but its gate is {used}.")
        number = None if value is None else float(value)
        entry = Entry(
            name=name, metric=metric or "value", value=number, gate=used, stats=dict(stats or {})
        )
        if used is None:
            self._note(not_checked=[NotChecked(name, NO_GATE)])
            return self._enter(entry)
        verdict = Verdict.PASS if used.passes(number) else Verdict.FAIL
        result = GateResult(name, number, used, verdict)
        self._note([] if result else [gate_finding(result)], compared=1, limits=[f"{used} (gate)"])
        return self._enter(changed(entry, metric=used.metric, verdict=verdict))

    def add_taps(
        self,
        baseline: object,
        candidate: object,
        metric: str = "pcc",
        names: str | Iterable[str] | None = None,
    ) -> list[Entry]:
        """Measure every name of two sets of taps, or only `names`."""
        files: list[Location] = []
        shown, terms = limit_for(metric), self._judge.terms
        sets = as_sets(baseline, candidate, files)
        held = names_in(sets)
        declared = self._registry.names() if self._registry else self._declared
        every = {name: cast(Gate, self._gate(name, None, metric)) for name in declared}
        # The same gates may serve `add_value`, and a registry may serve other comparisons too.
        gates = {name: gate for name, gate in every.items() if gate.is_measured or name in held}
        expected = [name for name in gates if name not in held and not terms.ignores(name)]
        absent: list[Finding] = []
        if names is not None:
            listed = as_names(names)
            sets, absent, left_out = narrowed(sets, listed)
            self._note(absent, not_checked=left_out)
            expected = [] if self._registry else [n for n in expected if n not in listed]
        for gate in gates.values():
            require_measured(gate.metric)
        limits = limits_by_gates(gates, _SOURCE, terms)
        outcome = self._judge.compare(sets, limits, files)
        require_names(expected, outcome, "There is a gate on")
        entries = self._take(outcome, gates, shown)
        unpaired = absent_entries([*absent, *outcome.result.findings], gates, metric)
        return [*entries, *map(self._enter, unpaired)]

    def _gate(self, name: str, given: GateLike | None, metric: str) -> Gate | None:
        known = self._registry.find(name) if self._registry else entry_for(self._declared, name)
        chosen = known if given is None else given
        return None if chosen is None else as_gate(chosen, metric)

    def _take(self, outcome: Outcome, gates: Mapping[str, Gate], shown: TensorLimit) -> list[Entry]:
        pairs = cast(TensorEvidence, outcome.evidence).pairs
        if pairs and all(compared.row.verdict is None for compared in pairs):
            # Other entries may yet be gated, so this alone does not block.
            findings = [f for f in outcome.result.findings if f.code != "nothing_compared"]
            part = changed(
                outcome.result, findings=findings, findings_total=len(findings), compared=0
            )
            outcome = replace(outcome, result=part)
        self._add_part(outcome)
        return [self._enter(measured_entry(c, entry_of(gates, c.pair), shown)) for c in pairs]

    def _enter(self, entry: Entry) -> Entry:
        if self._registry and entry.gate:
            result = self._registry.check(
                entry.name, entry.value, entry.gate, vetoed=not entry.passed
            )
            if entry.passed and not result:
                self._note([gate_finding(result)])
                entry = changed(entry, verdict=result.verdict)
        self.entries.append(entry)
        return entry

    def _note(self, findings: Sequence[Finding] = (), compared: int = 0, **fields: Any) -> None:
        part = conclude(_CHECK, findings, compared=1, unit="values", **fields)
        self._add_part(Outcome(changed(part, compared=compared)))

    def _add_part(self, outcome: Outcome) -> None:
        self._parts.append(outcome.result)
        if outcome.result.verdict is Verdict.FAIL and self._first_failure is None:
            self._first_failure = self._judge.report(outcome)

    def to_report(self) -> Report:
        """parity's own report. The title, metadata and entries are in its check's `data`."""
        nothing = CheckResult(name=_CHECK, verdict=Verdict.BLOCKED, compared=0)
        whole = joined([*(self._parts or [nothing]), nothing])  # a lone part is not judged anew
        header = {"title": self.title, "created": self.created, "meta": self.meta}
        data = to_strict(header | {"entries": [entry.fields() for entry in self.entries]})
        result = changed(whole, limits=list(dict.fromkeys(whole.limits)), data=data)
        if (explained := self._first_failure) is None:
            return self._judge.report(Outcome(result))
        return changed(explained, verdict=result.verdict, checks=[result])

    @property
    def verdict(self) -> Verdict:
        return self.to_report().verdict

    @property
    def findings(self) -> list[Finding]:
        return self.to_report().findings

    @property
    def first_divergence(self) -> Divergence | None:
        return self.to_report().first_divergence

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        return self.passed

    def require(self) -> None:
        """Raise ParityError on FAIL and on BLOCKED."""
        __tracebackhide__ = True
        if not self.passed:
            raise ParityError(self.to_report(), str(self))

    def to_dict(self) -> dict[str, Any]:
        """`title`, `created`, `meta`, `entries`, `verdict` and `passed`, as strict JSON values."""
        report = self.to_report()
        return {**report.checks[0].data, "verdict": report.verdict.value, "passed": report.passed}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON that `parity report` turns into the other formats."""
        return write_atomically(path, dumps(self.to_report()))

    def __str__(self) -> str:
        parts = printable(self.title), entry_table(self.entries), format_report(self.to_report())
        return "\n".join(filter(None, parts))


def compare_taps(
    baseline: object,
    candidate: object,
    gates: Gates | None = None,
    metric: str = "pcc",
    names: str | Iterable[str] | None = None,
    title: str = "",
    meta: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompareReport:
    """Judge taps by their gates. A tap that one side lacks is a FAIL, unless it is ignored."""
    report = CompareReport(title, meta, gates, **options)
    report.add_taps(baseline, candidate, metric, names)
    return report
