"""The Triton kernels. They compute what `numerics.survey.scan` does, and in a fixed order."""

# Triton reads the annotations, so there are none but its own.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

BUCKETS = tl.constexpr(256)
FIGURES = tl.constexpr(8)  # sum, squares, min, max, zeros, infinities, lowest bit, checksum
SCAN_LENGTH = tl.constexpr(264)
_PATTERN = tl.constexpr(63 * 256)
_MAGNITUDE = tl.constexpr((1 << 63) - 1)
_INFINITY = tl.constexpr(0x7FF << 52)
_NAN = tl.constexpr(0xFFF << 51)
_LEADING_BIT = tl.constexpr(1 << 52)


@triton.jit
def _mix(words, index):
    words = words.to(tl.uint64) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return (words ^ (words >> 31)).to(tl.int64, bitcast=True)


@triton.jit
def _load(pointers, mask):
    """Values come as float32 at least. Triton compiles on past a `return`, so there is one."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask, other=0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif pointers.dtype.element_ty == tl.float16:
        values = tl.load(pointers, mask, other=0).to(tl.float32)
    else:
        values = tl.load(pointers, mask, other=0)
    return values


@triton.jit
def _rounded(values, dtype: tl.constexpr):
    """A float64 quotient as torch would store it in `dtype`."""
    if dtype == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        values = tl.where(values == values, nearest.to(tl.float64), values)
    elif dtype != tl.float64:
        values = values.to(tl.float32).to(dtype).to(tl.float64)
    return values


@triton.jit(do_not_specialize=list(range(6, 17)))
def scan(
    values,
    minus,
    scale,
    starts,
    signs,
    out,
    length: tl.int64,
    blocks_in_run: tl.int64,
    blocks: tl.int64,
    tiles: tl.int64,
    size1: tl.int64,
    size2: tl.int64,
    size3: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    stride3: tl.int64,
    STRIDED: tl.constexpr,  # a contiguous tensor needs no divisions
    CHECKSUM: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Each program writes the scan of its `tiles` tiles.

    A tile's row is one of the sketch's blocks of 256 elements. It is loaded already turned, so
    that each lane adds to its own bucket, and nothing is atomic.
    """
    lanes = tl.arange(0, BUCKETS)
    sums = tl.zeros((ROWS, BUCKETS), tl.float64)
    squares = tl.zeros((ROWS, BUCKETS), tl.float64)
    sketch = tl.zeros((ROWS, BUCKETS), tl.float64)
    least = tl.full((ROWS, BUCKETS), float("inf"), tl.float64)
    most = tl.full((ROWS, BUCKETS), float("-inf"), tl.float64)
    zeros = tl.zeros((ROWS, BUCKETS), tl.int32)
    infinities = tl.zeros((ROWS, BUCKETS), tl.int32)
    any_bits = tl.full((ROWS, BUCKETS), _LEADING_BIT, tl.int64)
    checksum = tl.zeros((ROWS, BUCKETS), tl.int64)
    first = tl.program_id(0).to(tl.int64) * tiles * ROWS
    end = tl.minimum(first + tiles * ROWS, blocks)
    while first < end:
        rows = first + tl.arange(0, ROWS)
        runs = rows // blocks_in_run
        start = tl.load(starts + runs, rows < end, other=0)
        block = (start >> 8) + (rows - runs * blocks_in_run)
        hashed = _mix(tl.zeros_like(block), block)
        column = (lanes[None, :] - hashed[:, None]) & (BUCKETS - 1)
        index = (block << 8)[:, None] + column
        in_run = index - start[:, None]
        held = (rows < end)[:, None] & (in_run >= 0) & (in_run < length)
        place = (runs * length)[:, None] + in_run
        if STRIDED:
            place = _strided(place, size1, size2, size3, stride0, stride1, stride2, stride3)

        loaded = _load(values + place, held)
        if minus is not None:
            loaded -= _load(minus + place, held)
        wide = loaded.to(tl.float64)
        if scale is not None:
            wide = _rounded(wide / tl.load(scale).to(tl.float64), values.dtype.element_ty)

        bits = wide.to(tl.int64, bitcast=True)
        magnitude = bits & _MAGNITUDE
        bits = tl.where(held & (magnitude != 0), tl.where(magnitude > _INFINITY, _NAN, bits), 0)
        infinite = held & (magnitude == _INFINITY)
        finite = tl.where(infinite, 0, bits).to(tl.float64, bitcast=True)
        sign = tl.load(signs + (hashed & _PATTERN)[:, None] + column, held, other=0)

        sums += finite
        squares += finite * finite
        sketch += tl.where(sign < 0, -finite, finite)
        least = tl.where(held & (finite < least), finite, least)
        most = tl.where(held & (finite > most), finite, most)
        zeros += (held & (bits == 0)).to(tl.int32)
        infinities += infinite.to(tl.int32)
        any_bits |= bits
        if CHECKSUM:
            checksum += tl.where(held, _mix(bits.to(tl.uint64, bitcast=True), index), 0)
        first += ROWS

    lowest = (any_bits & -any_bits).to(tl.float64)
    row = out + tl.program_id(0) * SCAN_LENGTH
    _store(row, sums, squares, least, most, zeros, infinities, lowest, checksum, sketch)


@triton.jit
def _strided(place, size1, size2, size3, stride0, stride1, stride2, stride3):
    found = place % size3 * stride3
    place = place // size3
    found += place % size2 * stride2
    place = place // size2
    return found + place % size1 * stride1 + place // size1 * stride0


@triton.jit
def _store(row, sums, squares, least, most, zeros, infinities, lowest, checksum, sketch):
    total = tl.sum(squares)
    tl.store(row, tl.sum(sums))
    tl.store(row + 1, total)
    tl.store(row + 2, tl.where(total == total, tl.min(least), total))
    tl.store(row + 3, tl.where(total == total, tl.max(most), total))
    tl.store(row + 4, tl.sum(zeros.to(tl.float64)))
    tl.store(row + 5, tl.sum(infinities.to(tl.float64)))
    tl.store(row + 6, tl.min(lowest))
    tl.store(row.to(tl.pointer_type(tl.int64)) + 7, tl.sum(checksum))
    tl.store(row + FIGURES + tl.arange(0, BUCKETS), tl.sum(sketch, 0))


@triton.jit(do_not_specialize=[2])
def fold(scans, out, count: tl.int32, MOST: tl.constexpr, ROWS: tl.constexpr):
    """One program adds up `count` scans, of at most `MOST`."""
    rows = scans + tl.arange(0, MOST) * SCAN_LENGTH
    there = tl.arange(0, MOST) < count
    sketch = tl.zeros((ROWS, BUCKETS), tl.float64)
    first = count * 0
    while first < count:
        some = (first + tl.arange(0, ROWS))[:, None]
        places = some * SCAN_LENGTH + FIGURES + tl.arange(0, BUCKETS)[None, :]
        sketch += tl.load(scans + places, some < count, other=0)
        first += ROWS
    _store(
        out,
        tl.load(rows, there, other=0),
        tl.load(rows + 1, there, other=0),
        tl.load(rows + 2, there, other=float("inf")),
        tl.load(rows + 3, there, other=float("-inf")),
        tl.load(rows + 4, there, other=0),
        tl.load(rows + 5, there, other=0),
        tl.load(rows + 6, there, other=float("inf")),
        tl.load(rows.to(tl.pointer_type(tl.int64)) + 7, there, other=0),
        sketch,
    )


@triton.jit
def squares(example, stretches, out, WIDTH: tl.constexpr):
    """Each program sums the squares of one stretch of memory, given as an address and a count.

    The stretches belong to any number of tensors of `example`'s dtype.
    """
    program = tl.program_id(0)
    values = tl.load(stretches + 2 * program).to(example.dtype)
    count = tl.load(stretches + 2 * program + 1)
    total = tl.zeros((WIDTH,), tl.float64)
    first = count * 0
    while first < count:
        places = first + tl.arange(0, WIDTH)
        wide = _load(values + places, places < count).to(tl.float64)
        total += wide * wide
        first += WIDTH
    tl.store(out + program, tl.sum(total))
