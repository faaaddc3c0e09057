import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_cli.checks.ops.align import align

KEYS = st.lists(st.integers(0, 3), max_size=150)


def unpaired(baseline, candidate, **options):
    """How many items of each side have no partner, after checking that the pairs are sound."""
    pairs = list(align(baseline, candidate, **options))
    assert [b for b, _ in pairs if b is not None] == list(range(len(baseline)))
    assert [c for _, c in pairs if c is not None] == list(range(len(candidate)))
    assert all(baseline[b] == candidate[c] for b, c in pairs if None not in (b, c))
    return sum(c is None for _, c in pairs), sum(b is None for b, _ in pairs)


@given(KEYS, KEYS)
def test_every_item_appears_once_in_order_and_only_equal_ones_pair(baseline, candidate):
    ours, theirs = unpaired(baseline, candidate, likeness=lambda b, c: (b * 7 + c) % 3)

    assert ours - theirs == len(baseline) - len(candidate)


@pytest.mark.parametrize("period", [7, 500, 20_000])
def test_scattered_insertions_into_a_repeating_sequence_leave_the_rest_paired(period):
    generator = random.Random(period)
    pattern = [generator.randrange(40) for _ in range(period)]
    baseline = [pattern[index % period] for index in range(20_000)]
    candidate = list(baseline)
    for _ in range(200):
        candidate.insert(generator.randrange(len(candidate)), generator.choice(pattern))

    assert unpaired(baseline, candidate) == (0, 200)
    assert unpaired(candidate, baseline) == (200, 0)


def test_a_long_replaced_stretch_is_leapt_over_and_its_shared_items_still_pair():
    start, end = list(range(100)), list(range(100, 200))
    baseline = [*start, -1, -2, -3, *end]
    candidate = [*start, *[-9] * 20, -2, *[50] * 5000, *end]

    assert unpaired(baseline, candidate) == (2, 5020)


def test_unrelated_sequences_have_no_pairs():
    assert unpaired(list(range(1000)), list(range(1000, 2500))) == (1000, 1500)


def test_likeness_chooses_between_equal_keys():
    pairs = list(align([1, 2, 3], [1, 2, 2, 3], lambda b, c: (b, c) == (1, 2)))

    assert pairs == [(0, 0), (None, 1), (1, 2), (2, 3)]
