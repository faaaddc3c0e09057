"""Small tensors are measured many at a time, with the results of one at a time."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_cli import calibrate, compare_checkpoints
from parity_cli.model.errors import EvidenceError
from parity_cli.numerics import backend, small
from parity_cli.numerics.dtypes import storage
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors.pieces import one_piece
from parity_cli.reports.formats import render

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
    together = measure_pairs(requests)
    assert repr(list(together)) == repr(alone)
    wholes = [measured.whole for measured in alone]
    for figure in ("baseline_norm", "baseline_spread", "typical"):
        assert repr(together.column(figure)) == repr([getattr(one, figure) for one in wholes])
    for run in together.runs:
        assert repr(run.figures().T.tolist()) == repr([list(one.figures()) for one in wholes])
        assert repr(run.relative_gap.tolist()) == repr([one.relative_gap for one in wholes])


def varied_checkpoints(folder, special):
    """In each dtype: equal tensors, close ones, far ones, zeros and, if asked, NaN and infinity."""
    random, sides = np.random.default_rng(0), ({}, {})
    for layer in range(60):
        for ours, theirs in [("f4", "f4"), ("f2", "f2"), ("f2", "f4"), *[("i1", "i1")] * special]:
            baseline = (9 * random.standard_normal((4, 6))).astype(ours) * (layer % 7 > 0)
            noise = (0, 1e-7, 1e-4, 3e-3, 0.3 * special)[layer % 5] * random.standard_normal((4, 6))
            candidate = (baseline * (1 + noise)).astype(theirs)
            if ours != "i1" and layer % 11 == 3:
                baseline[0, 0] = candidate[0, 0] = np.inf
                candidate[1, 1] = np.nan if special and layer > 30 else candidate[1, 1]
            for side, values in zip(sides, (baseline, candidate), strict=True):
                side[f"layers.{layer}.{ours}_{theirs}"] = values
    sides[1]["layers.5.f4_f4"] = np.zeros(3, "f4")
    for name, side in zip("bc", sides, strict=True):
        save_file(side, folder / f"{name}.safetensors")
    return folder / "b.safetensors", folder / "c.safetensors"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"preset": "dtype"}, {"rtol": 1e-3, "allow_cast": True}, {"atol": 100.0}]
)
def test_pairs_judged_by_kind_are_reported_as_if_one_by_one(
    tmp_path, monkeypatch, options, special
):
    sides = varied_checkpoints(tmp_path, special)
    together = compare_checkpoints(*sides, **options)
    assert {row.verdict for row in together.checks[0].tensors} == {"PASS", "FAIL"}
    monkeypatch.setattr(small, "runs_among", lambda requests: [])
    assert render(together, "json") == render(compare_checkpoints(*sides, **options), "json")


@pytest.mark.parametrize("threads", [1, 4])
def test_noise_meets_the_pairs_in_order_of_time(tmp_path, threads):
    """The files list `layers.10` before `layers.2`, and each shape is a run of its own."""
    names = [f"layers.{layer}.weight" for layer in range(COUNT)]
    baseline = {name: np.ones(3 + at % 3, "f4") for at, name in enumerate(names)}
    sides = {
        "baseline": baseline,
        "control": {name: values + 1e-6 for name, values in baseline.items()},
        "candidate": baseline | {name: 2 * baseline[name] for name in names[2:]},
    }
    files = {side: tmp_path / f"{side}.safetensors" for side in sides}
    for side, tensors in sides.items():
        save_file(tensors, files[side])
    noise = calibrate(files["baseline"], [files["control"]], threads=threads)
    assert [tensor.name for tensor in noise.tensors] == names
    report = compare_checkpoints(
        files["baseline"], files["candidate"], control=[files["baseline"]], threads=threads
    )
    assert report.verdict == "BLOCKED"
    assert [found.name for found in report.findings if found.code == "no_noise"] == [names[2]]


def test_files_with_one_header_keep_their_own_values_and_their_own_damage(tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in "bcde"]
    for value, file in enumerate(files):
        save_file({"x": np.zeros(4, "f4"), "y": np.full(4, value, "f4")}, file)
    assert [found.name for found in compare_checkpoints(*files[:2]).findings] == ["y"]
    for file in files[2:]:
        file.write_bytes(file.read_bytes()[:-1])
    for sides, damaged in ((files[1:3], files[2:3]), (files[2:], files[2:])):
        report = compare_checkpoints(*sides)
        assert report.verdict == "BLOCKED"
        assert sorted(found.file for found in report.findings) == list(map(str, damaged))


def test_runs_on_threads_keep_their_order_and_count_every_byte(tmp_path):
    (other := tmp_path / "other").mkdir()
    first = requests_in(tmp_path, "float32", (9,), Closeness())
    second = requests_in(other, "int8", (4, 4), Closeness())
    requests, seen = [request for both in zip(first, second, strict=True) for request in both], []
    together = measure_pairs(requests, Workers(threads=2, progress=lambda *at: seen.append(at)))
    assert repr(list(together)) == repr([measure_pairs([request])[0] for request in requests])
    assert seen[-1] == (COUNT * (72 + 32),) * 2


def test_a_file_that_shrinks_costs_only_the_tensors_past_its_end(tmp_path):
    requests = requests_in(tmp_path, "float32", (9,), Closeness())
    (tmp_path / "c").write_bytes((tmp_path / "c").read_bytes()[:-40])
    lost = [isinstance(result, EvidenceError) for result in measure_pairs(requests)]
    assert lost == [False] * (COUNT - 2) + [True] * 2
