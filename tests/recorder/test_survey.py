"""Sketches and checksums: their accuracy, their sums over shards, and their three builds."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parity_cli.capture.recorder.device import portable
from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.capture.recorder.measure import start_part_survey, start_survey
from parity_cli.capture.recorder.regions import all_of
from parity_cli.numerics import sketch
from parity_cli.numerics import survey as module
from parity_cli.numerics.sketch import estimate, packed
from parity_cli.numerics.survey import survey, total

EXACT_FIELDS = ("elements", "min", "max", "zeros", "infinities", "precision_bits", "checksum")


def assert_same(first, second):
    for field in EXACT_FIELDS:
        np.testing.assert_equal(getattr(first, field), getattr(second, field), err_msg=field)
    for field in ("sum", "squares", "sketch"):
        np.testing.assert_allclose(getattr(first, field), getattr(second, field), atol=1e-10)


def estimated(baseline, candidate):
    ours, theirs = survey(baseline), survey(candidate)
    return estimate(packed(ours.sketch), packed(theirs.sketch), ours.l2, theirs.l2)


def one_row(rng, shape):
    error = np.zeros(shape)
    error[rng.integers(shape[0])] = rng.normal(size=shape[1])
    return error


ERRORS = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "heavy_tails": lambda rng, shape: rng.standard_t(3, size=shape),
    "rank_one": lambda rng, shape: np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])),
    "offset": lambda rng, shape: np.ones(shape),
    "one_row": one_row,
    "one_column": lambda rng, shape: one_row(rng, shape[::-1]).T,
}


@pytest.mark.parametrize("kind", ERRORS)
def test_estimates_are_within_15_percent_for_98_percent_of_tensors(kind):
    rng = np.random.default_rng(7)
    close = 0
    for _ in range(200):
        shape = (rng.integers(20, 200), rng.choice([64, 100, 256, 512]))
        baseline = rng.normal(size=shape)
        error = ERRORS[kind](rng, shape) * 10 ** rng.uniform(-8, 0)
        found = estimated(baseline, baseline + error).distance
        close += abs(found / np.linalg.norm(error) - 1) <= 0.15
    assert close >= 196


@pytest.mark.parametrize("factor", [-1, 0, 0.5, 1 + 1e-6, 8])
def test_a_change_of_scale_is_measured_exactly(factor):
    baseline = np.random.default_rng(0).normal(size=5000)

    found = estimated(baseline, factor * baseline)

    assert found.slope == pytest.approx(factor, abs=1e-12)
    assert found.distance == pytest.approx(abs(factor - 1) * np.linalg.norm(baseline), rel=1e-6)


@pytest.mark.parametrize("size", [1e-300, 1e-120, 1e-20, 1, 1e90, 1e300])
@pytest.mark.parametrize("error", [0, 1e-12, 1e-3, 10])
def test_c_and_numpy_estimate_alike_at_any_size(monkeypatch, size, error):
    baseline, noise = np.random.default_rng(0).normal(size=(2, 256)) * size
    sides = baseline, baseline + error * noise
    arguments = *map(packed, sides), *(math.hypot(*side) for side in sides)
    default = estimate(*arguments)
    monkeypatch.setattr(sketch, "_sketch", None)

    twin = estimate(*arguments)

    assert (default.distance / size, default.slope) == pytest.approx(
        (twin.distance / size, twin.slope), rel=1e-13, abs=1e-14
    )
    assert twin.distance / size == pytest.approx(error * math.hypot(*noise) / size, rel=0.01)


def test_the_slope_shows_a_bias_that_noise_would_hide():
    baseline, noise = np.random.default_rng(0).normal(size=(2, 200_000))

    assert estimated(baseline, 1.002 * baseline + 0.05 * noise).slope == pytest.approx(
        1.002, abs=4e-4
    )


@pytest.mark.parametrize("move", [np.transpose, np.flipud, lambda x: np.roll(x, 128, axis=0)])
def test_moved_elements_are_far_apart(move):
    baseline = np.random.default_rng(0).normal(size=(256, 256))

    distance = estimated(baseline, move(baseline)).distance

    assert distance / np.linalg.norm(baseline) == pytest.approx(math.sqrt(2), rel=0.15)


def test_the_checksum_sees_values_and_places_and_nothing_else():
    values = np.array([0.0, 1.5, math.nan, 3.0], np.float32)
    same = [np.array([-0.0, 1.5, -math.nan, 3.0]), values.astype(np.float16)]
    other = [values[::-1], -values, np.nextafter(values, np.float32(9)), np.append(values, 0)]

    assert {survey(found).checksum for found in same} == {survey(values).checksum}
    assert len({survey(found).checksum for found in [values, *other]}) == 5


def test_stored_sketches_and_checksums_stay_comparable():
    found = survey(np.arange(1000, dtype=np.float32))

    assert (f"{found.checksum:016x}", found.sketch[:3].tolist()) == (
        "3d1815f2b39b82dc",
        [-1826.0, 252.0, 88.0],
    )


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.data())
def test_shards_add_up_to_the_whole(shape, data):
    whole = np.random.default_rng(0).normal(size=shape)
    blocks = [(all_of(tuple(shape)), torch.from_numpy(whole))]
    for dim in range(len(shape)):
        ranks, packed = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
        blocks = [
            (region.cut(dim, rank, ranks, packed=packed), shard(values, dim, rank, ranks, packed))
            for region, values in blocks
            for rank in range(ranks)
        ]
    parts = []
    for region, values in blocks:
        cuts = [0, *sorted(data.draw(st.integers(0, region.size)) for _ in range(2)), region.size]
        parts += [(region.stretch(a, b), values.flatten()[a:b]) for a, b in pairwise(cuts)]

    surveys = [start_part_survey(Reading(values), region)() for region, values in parts]
    assert_same(total(surveys), survey(whole))
    for region, values in parts:
        assert whole.ravel()[region.indices()].tolist() == values.tolist()
    if len(shape) > 1:
        diagonal = sum(values[region.diagonal()].sum() for region, values in parts)
        assert diagonal == pytest.approx(np.trace(whole).sum())


def shard(values, dim, rank, ranks, packed):
    return torch.cat(
        [piece for pack in values.chunk(packed, dim) for piece in pack.chunk(ranks, dim)[rank:][:1]]
        or [values.narrow(dim, 0, 0)],
        dim,
    )


@pytest.mark.parametrize("runs", [1, 5])
def test_threads_share_a_large_tensor(monkeypatch, runs):
    tensor = torch.randn(runs, 800_003 // runs, generator=torch.Generator().manual_seed(0))
    starts = np.arange(runs) * 2**32
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    assert_same(start_survey(tensor, starts)(), survey(tensor.numpy(), starts))


@pytest.mark.parametrize("special", [1.0, 1e-40, -0.0, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_c_numpy_and_torch_agree(monkeypatch, dtype, special):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(3, 7001, generator=generator).to(getattr(torch, dtype))
    tensor[1, 5] = special
    starts = np.array([3, 2**40 + 255, 2**61])
    default = start_survey(tensor, starts)()
    monkeypatch.setattr(module, "_checksum", None)

    assert_same(start_survey(tensor, starts)(), default)
    for size in (portable.CHUNK, 15_000, 3000):
        monkeypatch.setattr(portable, "CHUNK", size)
        assert_same(portable.start_survey(Reading(tensor), starts, checksum=True)(), default)
    assert (default.precision_bits <= 8) == (dtype == "bfloat16")
