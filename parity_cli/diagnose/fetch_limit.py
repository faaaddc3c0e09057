"""A bound on what diagnosis fetches again from remote stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.tiling import is_remote
from parity_cli.numerics.views import DerivedSource, bytewise

SHARE, LEAST_BYTES, MOST_BYTES = 0.05, 2 << 20, 128 << 20
MOST_REQUESTS = 400


@dataclass
class _Ration:
    bytes_left: int
    requests_left: int = MOST_REQUESTS
    fetched: dict[ByteSource, list[tuple[int, bytes]]] = field(default_factory=dict)

    def read(self, source: ByteSource, offset: int, length: int) -> memoryview:
        kept = self.fetched.setdefault(source, [])
        for start, content in kept:
            if start <= offset and offset + length <= start + len(content):
                return memoryview(content)[offset - start :][:length]
        if length > self.bytes_left or not self.requests_left:
            problem = "diagnosis has fetched all that it may"
            raise EvidenceError(source, problem, "compare local copies", code="over_limit")
        self.bytes_left -= length
        self.requests_left -= 1
        kept.append((offset, bytes(source.read(offset, length))))
        return memoryview(kept[-1][1])


@dataclass(frozen=True, eq=False)
class _Rationed(DerivedSource):
    source: ByteSource
    ration: _Ration

    def __str__(self) -> str:
        return str(self.source)

    @property
    def concurrency(self) -> int:
        return self.source.concurrency

    def size(self) -> int:
        return self.source.size()

    def read(self, offset: int, length: int) -> memoryview:
        return self.ration.read(self.source, offset, length)


def with_fetch_limit(items: Sequence[ComparedPair]) -> list[ComparedPair]:
    """The same pairs, whose remote bytes draw on one ration. Local ones are free."""
    pairs = (item.pair for item in items if item.number in item.results.singles)  # runs are local
    tensors = (tensor for pair in pairs for tensor in (pair.baseline, pair.candidate))
    total = sum(p.length for tensor in tensors for p in tensor.pieces if is_remote(p.source))
    if not total:
        return list(items)
    ration = _Ration(min(max(int(SHARE * total), LEAST_BYTES), MOST_BYTES))

    def metered(tensor: StoredTensor) -> StoredTensor:
        pieces = (
            replace(p, source=_Rationed(p.source, ration)) if is_remote(p.source) else p
            for p in bytewise(tensor).pieces
        )
        return replace(tensor, pieces=tuple(pieces))

    def with_ration(item: ComparedPair) -> ComparedPair:
        baseline, candidate = metered(item.pair.baseline), metered(item.pair.candidate)
        return replace(item, pair=replace(item.pair, baseline=baseline, candidate=candidate))

    return list(map(with_ration, items))
