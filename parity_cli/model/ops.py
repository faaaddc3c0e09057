"""The lines of an op trace: a header, one entry for each call, and a footer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.examined import Examined
from parity_cli.model.finding import Finding
from parity_cli.model.numbers import Finite, Magnitude
from parity_cli.model.place import Stage

TRACE_FORMAT = "parity-ops"
TRACE_VERSION = 1
TRACE_FOLDER = "ops"
SKETCH_LENGTH = 16

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Kind = Literal[
    "op",
    "view",  # moves no data, so it has a layout in place of digests
    "collective",
    "kernel",  # a compiled region, a Triton kernel or a higher-order operator
    "subclass",  # an operator on DTensors or other wrappers; the plain ones follow it, deeper
    "redistribute",
    "function",  # a call of the torch API; shown, never compared
    "annotation",  # shown, never compared
    "state",  # a gradient or buffer as the recording ends; without a digest where it is None
]
# Why a tensor has no digest. "unread" is a hole in the evidence; "undefined" memory is not.
Skipped = Literal["undefined", "unread"]


class Summary(Struct, frozen=True, array_like=True, gc=False):
    """Float64 statistics of a tensor's finite values."""

    sum: Finite
    l2: Magnitude
    min: Finite
    max: Finite
    # Little-endian float64 projections, whose distance estimates that of two tensors.
    sketch: Annotated[bytes, Meta(min_length=8 * SKETCH_LENGTH, max_length=8 * SKETCH_LENGTH)]


class NonFinite(Struct, frozen=True, gc=False):
    nan: Count
    inf: Count
    where: str  # a digest of their positions and signs


class OpTensor(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One input, output or mutated argument of a call."""

    path: str  # the argument's name or "out", with list indices: self[3]
    dtype: str
    shape: tuple[Count, ...]
    digest: str | None = None
    summary: Summary | None = None
    non_finite: NonFinite | None = None
    skipped: Skipped | None = None
    mutated: bool = False
    placement: str | None = None
    layout: str | None = None  # a view's offset from its base, and its strides
    name: str | None = None  # of a parameter or buffer, or its gradient or optimizer state
    id: int | None = None
    hash: str | None = None  # from the user's hash function, or DebugMode's
    attributes: dict[str, str] | None = None

    def __str__(self) -> str:
        number = "" if self.id is None else f"${self.id}: "
        placement = f" {self.placement}" if self.placement else ""
        attributes = "".join(f" {key}={value}" for key, value in (self.attributes or {}).items())
        return f"{number}{self.dtype}[{','.join(map(str, self.shape))}]{placement}{attributes}"


class Header(Struct, frozen=True, kw_only=True, tag="header"):
    format: Literal["parity-ops"]
    version: Annotated[int, Meta(ge=1)]
    rank: Count
    world_size: Annotated[int, Meta(ge=1, le=2**20)]
    digest: str  # the algorithm
    torch: str = ""
    settings: dict[str, Any] = {}  # device, threads, grad mode and determinism
    modules: tuple[str, ...] = ()  # the globs that the trace was narrowed to


class Entry(Struct, kw_only=True, omit_defaults=True, gc=False, tag="entry"):
    index: Count
    step: Count
    phase: Stage
    kind: Kind = "op"
    name: str  # aten::add_.Tensor
    module: str = ""  # without the root's name
    depth: Annotated[int, Meta(ge=0, le=1000)] = 0
    arguments: str = ""  # those that are not tensors
    source: str | None = None  # file:line
    node: str | None = None  # the autograd node that made the call
    inputs: tuple[OpTensor, ...] = ()
    outputs: tuple[OpTensor, ...] = ()
    log: dict[str, Any] | None = None  # what the user's hooks returned

    @property
    def full_name(self) -> str:
        separator = "." if self.kind == "state" else "/"
        return f"{self.module}{separator}{self.name}" if self.module else self.name


class Footer(Struct, frozen=True, kw_only=True, tag="footer"):
    entries: Count
    complete: bool  # False: an exception ended the recording
    hidden: tuple[str, ...] = ()  # what ran where the recorder could not see it


TraceLine = Header | Entry | Footer


class OpTrace(Protocol):
    """One rank's trace. It may be larger than memory, so it is streamed."""

    @property
    def label(self) -> str: ...

    @property
    def header(self) -> Header: ...

    def lines(self, problems: list[EvidenceError]) -> Iterator[Entry | Footer]:
        """The lines up to the first damage, which is appended to `problems`."""


@dataclass(frozen=True)
class OpEvidence(Examined):
    """Each finding on values, with the baseline's and the candidate's tensor."""

    mismatches: list[tuple[Finding, OpTensor, OpTensor]]
