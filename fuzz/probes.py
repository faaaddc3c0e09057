"""Probe rows, read and then compared with themselves."""

from parity_cli.checks.probes.check import compare_probes
from parity_cli.readers.probes import read_probes
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms
from tests.command import FIXTURES


def seeds():
    rows = (FIXTURES / "cases/baseline/parameter_probes/rank0.jsonl").read_bytes().splitlines()
    return [first + b"\n" + second for first, second in zip(rows[:40:3], rows[1::3], strict=False)]


def parse(data):
    probes = read_probes(MemoryLocation("rank0.jsonl", data))
    compare_probes(probes, read_probes(MemoryLocation("rank0.jsonl", _SEED)), Terms())
    compare_probes(probes, probes, Terms())


_SEED = seeds()[0]
