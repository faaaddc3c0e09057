"""Recorded input streams: the lines of `batches.jsonl`, and a stream once it is read."""

from typing import Annotated

from msgspec import Meta, Struct

from parity_cli.model.errors import EvidenceError

BATCHES_FILE = "batches.jsonl"
BATCHES_FORMAT = "parity-batches"
BATCHES_VERSION = 1

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Field(Struct, frozen=True, omit_defaults=True):
    """One leaf of a batch. Two are the same data if type, shape and digest all are equal."""

    type: str  # a tensor's dtype, or the name of a plain value's type
    sha256: Annotated[str, Meta(min_length=1)]  # with −0 as +0, and every NaN alike
    shape: tuple[int, ...] | None = None  # None for a plain value
    preview: str = ""

    def same_as(self, other: "Field") -> bool:
        return (self.type, self.shape, self.sha256) == (other.type, other.shape, other.sha256)


class Header(Struct, frozen=True, tag_field="kind", tag="header"):
    format: str
    version: int


class Batch(Struct, frozen=True, tag_field="kind", tag="batch"):
    step: Count
    fields: dict[str, Field]  # by dotted path


class Footer(Struct, frozen=True, tag_field="kind", tag="footer"):
    batches: Count


class BatchStream(Struct, frozen=True, kw_only=True):
    label: str
    batches: dict[int, dict[str, Field]]  # by step, in order
    problems: list[EvidenceError] = []
    # False for the input hashes of a run, which may have stopped before its data did.
    ends_with_data: bool = True
    goes_on: bool = False  # it has further batches, which were not drawn
