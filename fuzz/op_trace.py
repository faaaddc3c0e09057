"""An op trace, read, described, and compared with a sound one."""

from contextlib import suppress

from parity_cli.checks.ops.compare import compare_traces
from parity_cli.checks.ops.tree import describe_trace
from parity_cli.model.errors import EvidenceError
from parity_cli.readers.ops import open_trace
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.ops import OpPolicy
from parity_cli.terms.policy import Policy
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import Tolerance
from tests.command import FIXTURES

_SEED = (FIXTURES / "ops/rank0.jsonl").read_bytes()
_TOLERANT = Terms(policy=Policy(ops=OpPolicy(allow_structure=True)), quick=Tolerance(rtol=0.1))


def seeds():
    return [_SEED]


def parse(data):
    sound = open_trace(MemoryLocation("baseline", _SEED))
    with suppress(EvidenceError):
        trace = open_trace(MemoryLocation("candidate", data))
        describe_trace(trace, [])
        compare_traces({0: (sound, trace)}, Terms())
        compare_traces({0: (trace, sound)}, _TOLERANT)
