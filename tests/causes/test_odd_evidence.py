"""Diagnosis raises in the tests, so these show that odd evidence leaves it whole."""

import json

import numpy as np
import pytest

from parity_cli.diagnose.values.fit import match_of
from tests.causes.runs import compare_tensors, compared
from tests.causes.test_probes import SQUARE, train


def edit(file, change):
    lines = file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()]
    records = list(map(json.loads, lines))
    for record in records:
        change(record)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("norm", [1e200, 1e-300, 0.0])
def test_a_sketch_with_an_extreme_norm(tmp_path, side, norm):
    train(tmp_path / "a")
    train(tmp_path / "b", prepare=lambda model, _: model[2].weight[3].fill_(1))
    edit(
        tmp_path / side / "parameter_probes/rank0.jsonl",
        lambda row: row["name"] == SQUARE and "l2" in row and row.update(l2=norm),
    )

    report = compared(tmp_path)

    assert (report.verdict, report.first_divergence.name, report.notes) == ("FAIL", SQUARE, [])


@pytest.mark.parametrize("names", [None, 3, [[1]]])
def test_an_optimizer_group_without_names_hides_no_other_cause(tmp_path, names):
    train(tmp_path / "a")
    train(tmp_path / "b", prepare=lambda model, _: model[2].weight.mul_(2))
    edit(
        tmp_path / "b/recording.json",
        lambda recording: recording["optimizers"][0]["groups"][0].update(params=names),
    )

    assert [cause.code for cause in compared(tmp_path).causes] == ["scaled"]


@pytest.mark.filterwarnings("error")
def test_a_tensor_is_held_against_a_complex_peer(tmp_path):
    first, second, third = np.random.default_rng(0).standard_normal((3, 8, 8))
    baseline = {"x": first, "y": second * 1j}

    report = compare_tensors(tmp_path, baseline, baseline | {"x": third}, "taps.npz")

    assert (report.first_divergence.name, report.causes, report.notes) == ("x", [], [])


def test_a_match_with_a_baseline_whose_norm_underflows():
    tiny = np.random.default_rng(0).standard_normal((8, 8)) * 1e-170

    assert match_of(tiny, tiny + 1e-100, tiny + 1).close
