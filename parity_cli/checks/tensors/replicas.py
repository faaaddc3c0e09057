"""The copies that several ranks of one checkpoint hold must be equal, whatever the limit."""

import reprlib
from collections.abc import Iterator

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, fail, unreadable
from parity_cli.model.place import Stage
from parity_cli.model.saved_state import Replica
from parity_cli.model.sides import SIDES
from parity_cli.model.tensors import StoredTensor
from parity_cli.model.wording import count
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.terms.terms import Terms

_IDENTICAL = Closeness(0.0, 0.0, True)


def differing_replicas(sets: SetPair, terms: Terms, workers: Workers) -> Iterator[Finding]:
    for role, content in zip(SIDES, (sets.baseline, sets.candidate), strict=True):
        replicas = [copy for copy in content.state.replicas if not terms.ignores(copy.name)]
        requests = {at: r for at, copy in enumerate(replicas) if (r := _request(copy))}
        measured = measure_pairs(list(requests.values()), workers) if requests else []
        results, reported = dict(zip(requests, measured, strict=True)), set()
        for at, replica in enumerate(replicas):
            result = results.get(at)
            if isinstance(result, EvidenceError):
                yield unreadable(result)
                continue
            if result is None:
                shown = _shown(replica.copy), _shown(replica.first)
                gap = "it is {}, not {}".format(*shown) if len(set(shown)) > 1 else "its value"
                differs = repr(replica.copy) != repr(replica.first)
            else:
                whole = result.whole
                gap = f"at {count(whole.outside, 'element')}"
                differs = bool(whole.outside)
            if differs and replica.name not in reported:
                reported.add(replica.name)
                yield fail(
                    "ranks_disagree",
                    f"{replica.name}: the {role}'s copy in {replica.file} differs from the "
                    f"first rank's ({gap})",
                    name=replica.name,
                    step=sets.step,
                    stage=Stage.CHECKPOINT,
                    file=replica.file,
                    details={"next": "check that the ranks start alike, and sync its gradient"},
                )


def _request(replica: Replica) -> Request | None:
    first, copy = replica.first, replica.copy
    if not (isinstance(first, StoredTensor) and isinstance(copy, StoredTensor)):
        return None
    alike = (first.dtype, first.shape) == (copy.dtype, copy.shape)
    return Request(first, copy, _IDENTICAL) if alike else None


def _shown(leaf: object) -> str:
    if isinstance(leaf, StoredTensor):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return reprlib.repr(leaf)
