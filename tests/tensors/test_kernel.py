"""The measurement against a plain float64 reference, on every kernel."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tensors.arrays import BFLOAT16, measure, sharded

pytestmark = pytest.mark.usefixtures("kernel")

FLOATS = [BFLOAT16, np.dtype("f2"), np.dtype("f4"), np.dtype("f8")]
FLOAT8 = [np.dtype(getattr(ml_dtypes, f"float8_{kind}")) for kind in ("e4m3fn", "e5m2", "e4m3fnuz")]
FLOAT8 += [np.dtype(ml_dtypes.float8_e5m2fnuz), np.dtype(ml_dtypes.float8_e8m0fnu)]
# Long enough for several float32 blocks and an odd tail.
LONG = 5 * 4096 + 37
seeds = st.integers(0, 2**32)


def reference(baseline, candidate):
    b, c = baseline.astype(np.float64), candidate.astype(np.float64)
    gap, centred_b, centred_c = np.abs(c - b), b - b.mean(), c - c.mean()
    norm = np.linalg.norm
    figures = {"max_abs": gap.max(), "mean_abs": gap.mean(), "baseline_norm": norm(b)}
    if b.any() and c.any():
        figures["rel_l2"] = norm(gap) / norm(b)
        figures["cosine"] = b @ c / norm(b) / norm(c)
        figures["slope"] = b @ c / (b @ b)
    if np.ptp(b) and np.ptp(c):
        figures["pcc"] = centred_b @ centred_c / norm(centred_b) / norm(centred_c)
    return figures, gap


def assert_agrees(b, c, atol=0.0, rtol=0.0):
    measured = measure(sharded(b, [()]), sharded(c, [()], lead=3), atol=atol, rtol=rtol)
    figures, gap = reference(b, c)
    for name, expected in figures.items():
        cancels = 1e-12 if name in ("pcc", "cosine", "slope") else 0
        assert getattr(measured, name) == pytest.approx(expected, rel=1e-6, abs=cancels), name
    outside = gap > atol + rtol * np.abs(b.astype(np.float64))
    assert (measured.differing, measured.outside) == (np.count_nonzero(gap), outside.sum())
    assert measured.max_abs == gap.max()
    if gap.any():
        assert measured.worst.index == (gap.argmax(),)
    if outside.any():
        assert measured.first.index == (outside.argmax(),)


@given(
    seed=seeds,
    dtypes=st.sampled_from([(d, d) for d in FLOATS] + [(FLOATS[2], d) for d in FLOATS]),
    length=st.sampled_from([1, 2, 7, 513, 4097, LONG, LONG, LONG]),
    exponent=st.integers(-30, 30),
    mean=st.sampled_from([0, 1, 10_000]),
    noise=st.sampled_from([0, 1e-6, 1e-2, 0.3, 5]),
    rtol=st.sampled_from([0, 2.0**-7, 1e-3]),
)
def test_figures_agree_with_float64(seed, dtypes, length, exponent, mean, noise, rtol):
    random = np.random.default_rng(seed)
    scale = 10.0**exponent if np.dtype("f2") not in dtypes else 10.0 ** -(exponent % 6)
    b = (mean + random.normal(size=length)) * scale
    c = b + noise * scale * random.normal(size=length)
    assert_agrees(b.astype(dtypes[0]), c.astype(dtypes[1]), rtol * scale / 8, rtol)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("shape", ["subnormal", "outliers", "ramp", "steady gap", "half zero"])
def test_awkward_data_agrees_with_float64(dtype, shape):
    random = np.random.default_rng(0)
    b = random.normal(size=LONG)
    c = b * (1 + 0.01 * random.normal(size=LONG))
    if shape == "subnormal":
        b, c = (x * 20 * float(ml_dtypes.finfo(dtype).smallest_subnormal) for x in (b, c))
    elif shape == "outliers":
        b[::4096] = c[::4096] = 3e4
    elif shape == "ramp":
        b, c = b + np.arange(LONG), c + np.arange(LONG)
    elif shape == "steady gap":
        c = b + 0.1
    else:
        b[: LONG // 2] = c[: LONG // 2] = 0
    assert_agrees(b.astype(dtype), c.astype(dtype), rtol=0.01)


@pytest.mark.parametrize("scale", [5e-324, 1e-200, 1e200, 1e300])
def test_float64_whose_squares_are_out_of_range(scale):
    measured = measure(
        np.array([1.0, 2, 3, 4]) * scale * 2**20, np.array([1.0, 2, 3, 5]) * scale * 2**20
    )
    assert measured.rel_l2 == pytest.approx(0.18257419, rel=1e-6)
    assert measured.pcc == pytest.approx(0.98270763, rel=1e-6)


@given(seed=seeds, dtype=st.sampled_from([*FLOATS, *FLOAT8, *map(np.dtype, "bBhHiIqQ")]))
def test_any_flipped_bit_that_changes_a_value_is_found(seed, dtype):
    random = np.random.default_rng(seed)
    b = np.abs(4 * random.normal(size=LONG) + 0.1).astype(dtype)
    c, at = b.copy(), int(random.integers(LONG))
    c.view(f"u{dtype.itemsize}")[at] ^= np.array(
        1 << int(random.integers(8 * dtype.itemsize)), "u8"
    )
    measured = measure(b, c)
    changed = bool(b[at] != c[at])
    assert measured.differing == measured.outside == changed
    if changed:
        assert (measured.first_unmatched or measured.worst).index == (at,)


@pytest.mark.parametrize("dtype", [*FLOATS[:2], *FLOAT8], ids=str)
def test_every_bit_pattern_has_its_value(dtype):
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = every.astype(np.float64)
    measured = measure(every, wide, equal_nan=True)
    assert (measured.differing, measured.non_finite) == (0, np.count_nonzero(~np.isfinite(wide)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("atol", "outside"), [(0.25, 0), (math.nextafter(0.25, 0), 1)])
def test_the_tolerance_is_inclusive_to_the_last_bit(dtype, atol, outside):
    b = np.random.default_rng(0).normal(size=LONG).astype(dtype)
    c = b.copy()
    b[10], c[10] = 64, 65  # holds every record, so the block of the tie is not redone for them
    b[11], c[11] = 0, 8
    b[9000], c[9000] = 2, 2.25
    assert measure(b, c, atol=atol).outside == 2 + outside


@given(seed=seeds, dtype=st.sampled_from(FLOATS[:3]), scale=st.sampled_from([1, 1e-5, 1e-38]))
def test_a_lone_element_on_the_limit_is_judged_as_in_float64(seed, dtype, scale):
    random = np.random.default_rng(seed)
    b = random.normal(size=LONG).astype(dtype)
    c, at = b.copy(), int(random.integers(4096, LONG))
    b[0], c[0] = 2, 2.125
    b[at], c[at] = b[at] * scale, b[at] * scale * 1.3
    if b[at]:
        on_it = abs(float(c[at]) - float(b[at])) / abs(float(b[at]))
        for rtol in (math.nextafter(on_it, 0), on_it, math.nextafter(on_it, 9)):
            assert_agrees(b, c, rtol=max(rtol, 0))


def test_a_gap_that_float32_would_round_to_a_tie_still_wins():
    b = np.random.default_rng(0).normal(size=LONG).astype("f4") * 100
    c = b.copy()
    b[0], c[0] = 0, 1
    b[9000], c[9000] = 1, -1e-12
    measured = measure(b, c, atol=1)
    assert (measured.outside, measured.worst.index) == (1, (9000,))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("b", "c", "equal_nan", "unmatched"),
    [
        (math.nan, math.nan, False, 1),
        (math.nan, math.nan, True, 0),
        (1, math.nan, True, 1),
        (math.inf, math.inf, False, 0),
        (math.inf, -math.inf, False, 1),
        (math.inf, 1, False, 1),
    ],
)
def test_a_value_that_is_not_finite_is_seen_among_equal_bytes(dtype, b, c, equal_nan, unmatched):
    baseline = np.random.default_rng(0).normal(size=LONG).astype(dtype)
    candidate = baseline.copy()
    baseline[9000], candidate[9000] = b, c
    measured = measure(baseline, candidate, rtol=1e3, equal_nan=equal_nan)
    assert (measured.non_finite, measured.outside) == (1, unmatched)
    if unmatched:
        assert measured.first_unmatched.index == (9000,)
        assert math.isnan(measured.pcc) and math.isnan(measured.max_abs)
    else:
        assert (measured.pcc, measured.max_abs, measured.rel_l2) == (1, 0, 0)


def test_zeros_of_either_sign_are_equal():
    assert measure(np.zeros(LONG, "f4"), -np.zeros(LONG, "f4")).differing == 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_constant_side_has_no_correlation(dtype):
    constant = np.full(LONG, 0.1).astype(dtype)
    varied = constant.copy()
    varied[::7] = 0.101
    assert measure(constant, varied).pcc == measure(varied, constant).pcc == 0
    assert measure(constant, constant).pcc == 1


@given(seed=seeds, base=st.sampled_from([2**53, 2**62, -(2**63), 2**63 - 100, 2**64 - 100]))
def test_integers_above_2_53_are_exact(seed, base):
    random = np.random.default_rng(seed)
    small_b, small_c = random.integers(0, 99, size=(2, 41))
    dtype = "u8" if base > 2**63 else "i8"
    b, c = (np.array([base + int(x) for x in small], dtype) for small in (small_b, small_c))
    measured = measure(b, c)
    figures, gap = reference(small_b, small_c)
    assert (measured.differing, measured.max_abs) == (np.count_nonzero(gap), gap.max())
    assert measured.pcc == pytest.approx(figures["pcc"], rel=1e-6, abs=1e-12)
    assert measured.worst.baseline == base + int(small_b[gap.argmax()])


def test_integer_gaps_do_not_wrap_or_round():
    assert measure(np.array([-(2**63)]), np.array([2**63 - 1])).max_abs == 2.0**64
    assert measure(np.array([-1]), np.array([2**64 - 1], "u8")).differing == 1
    assert measure(np.array([0], "u1"), np.array([255], "u1")).max_abs == 255
    assert measure(np.array([2**53 + 1, -1]), np.array([2.0**53, -1])).max_abs == 1
    near = math.nextafter(-1, 0)
    assert measure(np.array([2**60, -1]), np.array([2.0**60, near])).max_abs == Fraction(near) + 1


def test_complex_gaps_use_the_modulus():
    b, c = np.array([1 + 1j, 2, 3j], "c8"), np.array([4 + 5j, 2, 3j], "c8")
    measured = measure(b, c)
    assert (measured.max_abs, measured.worst.candidate) == (5, 4 + 5j)
    assert measured.mean_abs == pytest.approx(5 / 3)
    assert measured.pcc == pytest.approx(np.corrcoef(b.view("f4"), c.view("f4"))[0, 1])


def test_packed_float4():
    b = np.array([0, 0.5, 1, 1.5, 2, -3, 6], ml_dtypes.float4_e2m1fn)
    c = b.copy()
    c[5] = 4
    worst = measure(b, c).worst
    assert (worst.index, worst.baseline, worst.candidate) == ((5,), -3, 4)
