"""Holding one compared tensor against the others."""

from collections.abc import Iterator, Sequence

import numpy as np

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.model.run_curves import Values
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.measurement import Measurement
from parity_cli.numerics.samples import QUICK, sample


def whole_of(item: ComparedPair) -> Measurement:
    measured = item.measured
    assert measured is not None
    return measured.whole


def of_same_shape(item: ComparedPair, others: Sequence[ComparedPair]) -> Iterator[ComparedPair]:
    shape = item.pair.baseline.shape
    measured = (other for other in others if other is not item and other.is_measured)
    return (other for other in measured if other.pair.baseline.shape == shape)


def glance(tensor: StoredTensor) -> Values:
    return sample(tensor, None, QUICK)


def look_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return np.array_equal(glance(first), glance(second))
