"""Small tensors are measured many at a time, with the results of one at a time."""

import numpy as np
import pytest

from parity_cli.model.errors import EvidenceError
from parity_cli.numerics import backend, small
from parity_cli.numerics.dtypes import storage
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors.pieces import one_piece

COUNT = 40


def stored(file, values, dtype):
    file.write_bytes(b"odd" + values.tobytes())
    source, size = locate(file), values.nbytes // COUNT
    return [one_piece(source, 3 + at * size, dtype, values.shape[1:]) for at in range(COUNT)]


def requests_in(folder, dtype, shape, closeness):
    """Any bit pattern at all, ordinary values, and equal ones."""
    random, held = np.random.default_rng(0), storage(dtype)
    baseline = np.frombuffer(random.bytes(COUNT * np.prod(shape, dtype=int) * held.itemsize), held)
    baseline = baseline.reshape(COUNT, *shape).copy()
    baseline[10:] = (50 + 10 * random.random((COUNT - 10, *shape))).astype(held)
    baseline[20] = 0
    changed = random.random(baseline.shape) < 0.2
    changed[::3] = False
    candidate = np.where(changed, np.roll(baseline, 1), baseline)
    sides = stored(folder / "b", baseline, dtype), stored(folder / "c", candidate, dtype)
    return [Request(b, c, closeness) for b, c in zip(*sides, strict=True)]


@pytest.mark.parametrize("closeness", [Closeness(), Closeness(1e-3, 0.05, True)])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 41), (90, 101)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8", "float8_e5m2", "bool"])
def test_together_as_alone(tmp_path, dtype, shape, closeness):
    requests = requests_in(tmp_path, dtype, shape, closeness)
    assert list(small.runs_among(requests)) == [list(range(COUNT))] * bool(backend.VARIANTS)
    alone = [measure_pairs([request])[0] for request in requests]
    assert repr(measure_pairs(requests)) == repr(alone)


def test_runs_on_threads_keep_their_order_and_count_every_byte(tmp_path):
    (other := tmp_path / "other").mkdir()
    first = requests_in(tmp_path, "float32", (9,), Closeness())
    second = requests_in(other, "int8", (4, 4), Closeness())
    requests, seen = [request for both in zip(first, second, strict=True) for request in both], []
    together = measure_pairs(requests, Workers(threads=2, progress=lambda *at: seen.append(at)))
    assert repr(together) == repr([measure_pairs([request])[0] for request in requests])
    assert seen[-1] == (COUNT * (72 + 32),) * 2


def test_a_file_that_shrinks_costs_only_the_tensors_past_its_end(tmp_path):
    requests = requests_in(tmp_path, "float32", (9,), Closeness())
    (tmp_path / "c").write_bytes((tmp_path / "c").read_bytes()[:-40])
    lost = [isinstance(result, EvidenceError) for result in measure_pairs(requests)]
    assert lost == [False] * (COUNT - 2) + [True] * 2
