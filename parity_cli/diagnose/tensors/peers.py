"""Holding one compared tensor against the others."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.measurement import Measurement
from parity_cli.numerics.samples import QUICK, sample


def whole_of(item: ComparedPair) -> Measurement:
    assert item.measured is not None
    return item.measured.whole


def of_same_shape(item: ComparedPair, others: Sequence[ComparedPair]) -> Iterator[ComparedPair]:
    shape = item.pair.baseline.shape
    return (o for o in others if o is not item and o.measured and o.pair.baseline.shape == shape)


def look_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return np.array_equal(sample(first, None, QUICK), sample(second, None, QUICK))
