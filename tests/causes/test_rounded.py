"""Diagnosis rounds values exactly as ml_dtypes does."""

import ml_dtypes
import numpy as np
import pytest

from parity_cli.diagnose.values.cast import PRECISIONS, rounded


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_every_tie_and_its_neighbours(dtype):
    ties = np.arange(1 << 17, dtype=np.uint32) << 15
    with np.errstate(all="ignore"):
        values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
        expected = values.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float64)
        np.testing.assert_array_equal(rounded(values.astype(np.float64), dtype), expected)
