"""The scalars in TensorBoard's `Event` messages.

Nearly all events of a file are laid out like one of a few others. So one event is parsed,
and all that differ from it only in time, step, tag and value are read as columns.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from parity_cli.model.run_curves import Values
from parity_cli.readers import protobuf
from parity_cli.readers.protobuf import FIXED32, FIXED64, SIZED, VARINT, Field, Malformed

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

_WALL_TIME, _STEP, _SUMMARY = (1, FIXED64), (2, VARINT), (5, SIZED)  # Event
_SESSION_LOG, _STARTED = (7, SIZED), b"\x08\x01"
PURGE = ""  # no scalar has this tag: it marks a restart, which drops its step and all later ones
_TAG, _SIMPLE_VALUE, _TENSOR = (1, SIZED), (2, FIXED32), (8, SIZED)  # Summary.Value
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4  # TensorProto
# A tensor's dtype -> its type in the raw content, and the field that holds it otherwise.
_TENSOR_TYPES = {
    1: ("<f4", 5),
    2: ("<f8", 6),
    3: ("<i4", 7),
    9: ("<i8", 10),
    14: ("bfloat16", 13),
    19: ("<f2", 13),
}
# Beyond so many layouts among events of one length, parsing each is quicker than matching.
_MOST_LAYOUTS = 64


class Points(NamedTuple):
    tag: str
    events: Integers  # which events hold them
    steps: Integers
    values: Values
    float32: bool
    times: tuple[float, float] = (0.0, 0.0)  # of the first and the last


class _Scalar(NamedTuple):
    tag: Field
    value: Field
    dtype: str
    as_varint: bool = False


class _Layout(NamedTuple):
    time: Field | None
    step: Field | None
    scalars: list[_Scalar]
    restarts: bool


def read_scalars(block: Bytes, malformed: list[int]) -> Iterator[Points]:
    """The scalars of events of one length, one in each row. Bad rows are added to `malformed`."""
    waiting = np.arange(len(block), dtype=np.int64)
    layouts = 0
    while len(waiting):
        alike, waiting = waiting[:1], waiting[1:]
        first = block[alike[0]]
        try:
            layout = _parse(first.tobytes())
        except Malformed:
            malformed.append(int(alike[0]))
            continue
        if layout.restarts:
            yield Points(PURGE, alike, _steps(block[alike], layout), np.zeros(1), True)
        if not layout.scalars:
            continue
        layouts += 1
        if layouts <= _MOST_LAYOUTS:
            differs = ((block[waiting] ^ first) & _fixed_bits(layout, len(first))).any(axis=1)
            alike, waiting = np.concatenate([alike, waiting[~differs]]), waiting[differs]
        yield from _points(block[alike], alike, layout)


def _parse(event: bytes) -> _Layout:
    found = {(f.number, f.wire_type): f for f in protobuf.fields(event)}
    values = protobuf.nested(event, 1, found[_SUMMARY]) if _SUMMARY in found else []
    scalars = [scalar for value in values if (scalar := _scalar(event, value))]
    log = found.get(_SESSION_LOG)
    restarts = log is not None and event[log.start : log.end].startswith(_STARTED)
    return _Layout(found.get(_WALL_TIME), found.get(_STEP), scalars, restarts)


def _scalar(event: bytes, value: Field) -> _Scalar | None:
    found = {(f.number, f.wire_type): f for f in protobuf.fields(event, value)}
    tag = found.get(_TAG)
    if tag is None or tag.start == tag.end:
        return None
    if _SIMPLE_VALUE in found:
        return _Scalar(tag, found[_SIMPLE_VALUE], "<f4")
    return _tensor_scalar(event, tag, found[_TENSOR]) if _TENSOR in found else None


def _tensor_scalar(event: bytes, tag: Field, tensor: Field) -> _Scalar | None:
    found = {field.number: field for field in protobuf.fields(event, tensor)}
    code = protobuf.int64(event, found[_DTYPE].start) if _DTYPE in found else 0
    if code not in _TENSOR_TYPES or (_SHAPE in found and not _holds_one(event, found[_SHAPE])):
        return None
    dtype, number = _TENSOR_TYPES[code]
    value = found.get(_CONTENT) or found.get(number)
    if value is None:
        return None
    if value.number != _CONTENT and dtype not in ("<f4", "<f8"):
        whole = protobuf.varint(event, value.start)[1] == value.end
        return _Scalar(tag, value, dtype, as_varint=True) if whole else None
    size = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    fits = value.end - value.start == size and value.wire_type != VARINT
    return _Scalar(tag, value, dtype) if fits else None


def _holds_one(event: bytes, shape: Field) -> bool:
    dimensions = protobuf.nested(event, 2, shape)
    return all(event[d.start : d.end] == b"\x08\x01" for d in dimensions)


def _fixed_bits(layout: _Layout, length: int) -> Bytes:
    """The bits that an event must share with another to be laid out like it."""
    mask = np.full(length, 0xFF, np.uint8)
    spans = [(layout.time, False), (layout.step, True)]
    for scalar in layout.scalars:
        spans += [(scalar.tag, False), (scalar.value, scalar.as_varint)]
    for field, is_varint in spans:
        if field:
            mask[field.start : field.end] = 0x80 if is_varint else 0
    return mask


def _column(rows: Bytes, field: Field) -> Bytes:
    return np.ascontiguousarray(rows[:, field.start : field.end])


def _steps(rows: Bytes, layout: _Layout) -> Integers:
    return _varints(_column(rows, layout.step)) if layout.step else np.zeros(len(rows), np.int64)


def _points(rows: Bytes, events: Integers, layout: _Layout) -> Iterator[Points]:
    steps = _steps(rows, layout)
    clock = _column(rows, layout.time).view("<f8").ravel() if layout.time else np.zeros(len(rows))
    for scalar in layout.scalars:
        values = _numbers(_column(rows, scalar.value), scalar)
        for tag, chosen in _by_tag(_column(rows, scalar.tag)):
            float32 = scalar.dtype == "<f4"
            times = float(clock[chosen[0]]), float(clock[chosen[-1]])
            yield Points(tag, events[chosen], steps[chosen], values[chosen], float32, times)


def _by_tag(tags: Bytes) -> Iterator[tuple[str, NDArray[np.intp]]]:
    if tags.tobytes() == (first := tags[0].tobytes()) * len(tags):
        yield first.decode(errors="backslashreplace"), np.arange(len(tags))
        return
    order = np.lexsort(tags.T)
    ordered = tags[order]
    changes = np.flatnonzero((ordered[1:] != ordered[:-1]).any(axis=1)) + 1
    for chosen in np.split(order, changes):
        yield tags[chosen[0]].tobytes().decode(errors="backslashreplace"), chosen


def _varints(column: Bytes) -> Integers:
    numbers = np.zeros(len(column), np.uint64)
    for index in range(column.shape[1]):
        numbers |= (column[:, index] & 0x7F).astype(np.uint64) << np.uint64(7 * index)
    return numbers.view(np.int64)


def _numbers(column: Bytes, scalar: _Scalar) -> Values:
    if scalar.as_varint and scalar.dtype.startswith("<i"):
        return _varints(column).astype(np.float64)
    stored = _varints(column).astype("<u2") if scalar.as_varint else column.ravel()
    if scalar.dtype == "bfloat16":  # the upper half of a float32
        numbers = (stored.view("<u2").astype("<u4") << 16).view("<f4")
    else:
        numbers = stored.view(scalar.dtype)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(numbers, np.float64)
