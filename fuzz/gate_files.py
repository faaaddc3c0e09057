"""Gate files and policies, as `parity gates check` reads and compares them."""

from contextlib import suppress

from parity_cli import UsageError, gates_check
from parity_cli.model.strict_json import dumps
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.gate_file import FrozenGate, GateFile, gate_file_text
from tests.command import FIXTURES

_GATES = {
    "neck": FrozenGate(0.999, rel_l2=0.1, value_at_freeze=0.9995),
    "head#2": FrozenGate(0.05, "max", "max_abs"),
    "boxes": FrozenGate(0.9, "min", "recall"),
}
_RULES = b'rules = [{match = "a[0-9]*", pcc = 0.9}, {match = "*", atol = 0.1}]\nignore = ["*.b"]\n'
_SEEDS = [gate_file_text(GateFile(gates=_GATES)), (FIXTURES / "policy.toml").read_bytes(), _RULES]


def seeds():
    return _SEEDS


def parse(data):
    for seed in _SEEDS:
        with suppress(UsageError):  # a fault in either kind of file is the user's to mend
            dumps(gates_check(MemoryLocation("old", seed), MemoryLocation("new", data)))
