"""A FAIL says how large its gap is, and offers a tolerance only for what could be rounding."""

import numpy as np
import pytest

from parity_cli import compare
from tests.curves.runs import edited, log_rows, write


def as_curve(path, values):
    return write(path, [{"step": n, "loss": value} for n, value in enumerate(values.tolist())])


def as_tensor(path, values):
    np.savez(path, w=values)
    return path.with_suffix(".npz")


@pytest.mark.parametrize("save", [as_curve, as_tensor])
@pytest.mark.parametrize(
    ("gap", "words"),
    [
        (8e-6, "size of float32"),
        (2e-5, "size of bfloat16"),
        (0.019, "size of bfloat16"),
        (0.021, "beyond both"),
        (90, "beyond both"),
    ],
)
def test_the_size_of_a_gap(tmp_path, save, gap, words):
    values = np.linspace(1, 2, 40) ** 0.5
    sides = save(tmp_path / "a", values), save(tmp_path / "b", values * (1 + gap))
    details = compare(*sides).findings[0].details
    assert (words in details["size"], "--rtol" in details["passes"]) == (True, gap < 0.02)


@pytest.mark.parametrize("save", [as_curve, as_tensor])
def test_rounding_beside_zero_is_offered_no_huge_rtol(tmp_path, save):
    values = np.append(np.linspace(1, 2, 40) ** 0.5, 1e-9)
    sides = save(tmp_path / "a", values), save(tmp_path / "b", values + 1e-7)
    details = compare(*sides).findings[0].details
    assert ("float32" in details["size"], details["passes"].split()[0]) == (True, "--atol")


def test_one_wrong_element_among_many_is_no_rounding(tmp_path):
    values = np.ones(100_000)
    sides = as_tensor(tmp_path / "a", values), as_tensor(tmp_path / "b", np.append(values[1:], 2))
    assert "beyond both" in compare(*sides).findings[0].details["size"]


def test_a_gap_that_grows_is_told_from_its_start(tmp_path):
    rows = log_rows()
    other = edited(edited(rows, 1, loss=rows[0]["loss"] + 1e-6), 30, loss=9.0)
    size = compare(write(tmp_path / "a", rows), write(tmp_path / "b", other)).findings[0].details
    assert size["size"].startswith("at first the size of float32 rounding, later beyond")
