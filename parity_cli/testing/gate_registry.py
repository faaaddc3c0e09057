"""Gates that freeze when they first pass, and from then on can only tighten."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, SupportsFloat

from filelock import FileLock
from msgspec.structs import replace

from parity_cli.model.atomic import write_atomically
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart, some
from parity_cli.readers.stores.local import LocalLocation
from parity_cli.terms.gate_file import FrozenGate, GateFile, gate_file_text, read_gate_file
from parity_cli.terms.gates import Gate, GateLike, as_gate, entry_for

READ_ONLY_SWITCH = "PARITY_GATES_READONLY"
NEVER_FROZEN = "the gate was never frozen, and its file is read-only"
FREEZE_IT = f"run the test once with {READ_ONLY_SWITCH}=0, and commit the gate file"
_LOCK_SECONDS = 120


class GateLoosenedError(AssertionError):
    """A gate is looser than the one that is frozen under its name."""


@dataclass(frozen=True)
class GateResult:
    name: str
    value: float | None
    gate: Gate
    verdict: Verdict
    newly_frozen: bool = False

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        threshold = self.gate.threshold
        shown = ("None", f"{threshold:g}") if self.value is None else apart(self.value, threshold)
        text = (
            f"{self.verdict} {self.name}: {self.gate.metric} {shown[0]} {self.gate.sign} {shown[1]}"
        )
        return (
            f"{text}, but {NEVER_FROZEN}: {FREEZE_IT}" if self.verdict is Verdict.BLOCKED else text
        )


class GateRegistry:
    """The gates that a test declares, held against those frozen in a JSON file.

    Unless `write` is given, the file is read-only where PARITY_GATES_READONLY says so, or else
    where CI is set. A gate that was never frozen is BLOCKED there.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        gates: Mapping[str, GateLike] | None = None,
        write: bool | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self.write = not _is_read_only_here() if write is None else write
        self.results: list[GateResult] = []
        self._declared = {str(name): as_gate(gate) for name, gate in (gates or {}).items()}
        self._frozen = self._read().by_name
        self._require_not_looser(self._declared)

    @classmethod
    def for_test(
        cls,
        file: str | os.PathLike[str],
        gates: Mapping[str, GateLike] | None = None,
        write: bool | None = None,
    ) -> Self:
        """`for_test(__file__)` keeps the gates in `<stem>.gates.json` beside the test."""
        return cls(Path(file).with_suffix(".gates.json"), gates, write)

    def names(self) -> list[str]:
        return sorted({*self._declared, *self._frozen})

    def find(self, name: str) -> Gate | None:
        """The declared gate, else the frozen one."""
        return entry_for(self._declared, name) or entry_for(self._frozen, name)

    def gate(self, name: str) -> Gate:
        if (found := self.find(name)) is None:
            raise KeyError(
                f"{self.path.name} has no gate {name!r}. It has: {some(self.names(), 20)}"
            )
        return found

    def check(
        self,
        name: str,
        value: SupportsFloat | None,
        gate: GateLike | None = None,
        *,
        vetoed: bool = False,
    ) -> GateResult:
        """Judge a value, and on a pass freeze a new or tighter gate. `vetoed` fails any value."""
        known = self.find(name)
        used = self.gate(name) if gate is None else as_gate(gate, known.metric if known else "pcc")
        self._require_not_looser({name: used})
        number = None if value is None else float(value)
        frozen = entry_for(self._frozen, name)
        if vetoed or not used.passes(number):
            result = GateResult(name, number, used, Verdict.FAIL)
        elif frozen is not None and not frozen.is_looser_than(used):
            result = GateResult(name, number, used, Verdict.PASS)
        elif self.write:
            result = self._freeze(name, number, used)
        elif frozen is None:
            result = GateResult(name, number, used, Verdict.BLOCKED)
        else:
            self._frozen[name] = used
            result = GateResult(name, number, used, Verdict.PASS, newly_frozen=True)
        self.results.append(result)
        return result

    def require(
        self, name: str, value: SupportsFloat | None, gate: GateLike | None = None
    ) -> GateResult:
        """`check`, and raise AssertionError unless it is PASS."""
        __tracebackhide__ = True
        if not (result := self.check(name, value, gate)):
            raise AssertionError(str(result))
        return result

    def _require_not_looser(self, gates: Mapping[str, Gate]) -> None:
        loosened = [
            f"  {name}: {gate}, but {frozen} is frozen"
            for name, gate in gates.items()
            if (frozen := entry_for(self._frozen, name)) and gate.is_looser_than(frozen)
        ]
        if loosened:
            advice = f"Restore them, or edit {self.path} by hand and have that reviewed."
            raise GateLoosenedError("\n".join(["Gates may only tighten:", *loosened, advice]))

    def _read(self) -> GateFile:
        exists = os.path.lexists(self.path)
        return read_gate_file(LocalLocation(self.path)) if exists else GateFile(gates={})

    def _freeze(self, name: str, value: float | None, gate: Gate) -> GateResult:
        """Other processes may have frozen gates since the file was read. The tighter one stays."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=_LOCK_SECONDS):
            stored = self._read()
            rival = entry_for(stored.by_name, name)
            if rival is not None and not rival.is_looser_than(gate):
                verdict = Verdict.PASS if rival.passes(value) else Verdict.FAIL
                return GateResult(name, value, rival, verdict)
            if rival is not None:
                self._frozen[name] = rival
                self._require_not_looser({name: gate})
            now = datetime.now(UTC).isoformat(timespec="seconds")
            record = FrozenGate(**gate.fields(), value_at_freeze=value, frozen_at=now)
            updated = replace(stored, gates=stored.gates | {name: record})
            write_atomically(self.path, gate_file_text(updated))
        self._frozen[name] = gate
        return GateResult(name, value, gate, Verdict.PASS, newly_frozen=True)


def _is_read_only_here() -> bool:
    switch = os.environ.get(READ_ONLY_SWITCH, os.environ.get("CI", ""))
    return switch.strip().lower() not in ("", "0", "false", "no")
