import subprocess
import sys

import numpy as np
import pytest

from tests.causes.runs import (
    changed,
    compare_rows,
    compare_tensors,
    compared,
    curves,
    found,
    noisy,
    place,
    save,
    weights,
    write_rows,
)

MODULES = [f"layers.{layer}" for layer in range(3)]
NAMES = [f"act/{module}" for module in MODULES]
NAMES += [name for m in MODULES[::-1] for name in (f"act_grad/{m}", f"grad/{m}.weight")]
TRACE = dict(zip(NAMES, np.random.default_rng(0).standard_normal((9, 16, 16), "f4"), strict=True))


def wrong_from(name):
    return TRACE | noisy({later: TRACE[later] for later in NAMES[NAMES.index(name) :]}, 0.1)


def drifting(since, key="loss"):
    return changed(curves(), key, lambda step, x: x + 0.01 * step, since)


@pytest.mark.parametrize("file", ["step5.npz", "step5.safetensors"])
@pytest.mark.parametrize(
    ("wrong", "loss_from", "first", "agreed"),
    [
        ("act/layers.1", 5, (5, "forward", "act/layers.1"), (5, "forward", "act/layers.0")),
        ("act/layers.0", 5, (5, "forward", "act/layers.0"), (4, "optimizer", "lr")),
        ("act_grad/layers.2", 5, (5, "loss", "loss"), (5, "forward", "act/layers.2")),
        ("act_grad/layers.2", 6, (5, "backward", "act_grad/layers.2"), (5, "loss", "loss")),
        (
            "grad/layers.1.weight",
            6,
            (5, "backward", "grad/layers.1.weight"),
            (5, "backward", "act_grad/layers.1"),
        ),
        ("act/layers.0", 3, (3, "loss", "loss"), (2, "optimizer", "lr")),
    ],
)
def test_one_order_across_curves_traces_and_weights(
    tmp_path, file, wrong, loss_from, first, agreed
):
    save(tmp_path / "a", TRACE, file)
    save(tmp_path / "b", wrong_from(wrong), file)
    save(tmp_path / "a", weights())
    save(tmp_path / "b", noisy(weights(), 0.1))

    report = compare_rows(tmp_path, curves(), drifting(loss_from))

    parted = report.first_divergence
    assert (place(parted), place(parted.last_agreed)) == (first, agreed)
    assert parted.consequences == len(report.findings) - 1


def test_coarse_evidence_says_what_to_record(tmp_path):
    sparse = compare_rows(tmp_path, curves()[9::10], drifting(25)[9::10]).first_divergence
    assert "steps=range(20, 31)" in sparse.record_next

    traced = compare_tensors(tmp_path, TRACE, wrong_from("act/layers.1"), "step1.npz")
    assert "ops=[1]" in traced.first_divergence.record_next


def test_a_fault_is_found_behind_rounding_that_differs_first(tmp_path):
    doubled = {
        name: tensor * (2 if name.startswith("grad/") else 1) for name, tensor in TRACE.items()
    }

    report = compare_tensors(tmp_path, TRACE, noisy(doubled, 4e-3), "step1.npz")

    assert report.first_divergence.name == "act/layers.0"
    assert found(report) == [("scaled", "grad/layers.2.weight")]
    assert report.causes[0].message.startswith("every gradient")


def test_what_follows_from_a_fault_is_not_given_as_its_cause(tmp_path):
    candidate = wrong_from("act/layers.1") | {"grad/layers.0.weight": np.zeros((16, 16), "f4")}

    assert compare_tensors(tmp_path, TRACE, candidate, "step1.npz").causes == []


def test_a_pass_imports_no_diagnosis(tmp_path):
    write_rows(tmp_path / "a", curves())
    write_rows(tmp_path / "b", curves())
    script = (
        "import sys, parity_cli; parity_cli.compare(*sys.argv[1:], policy={});"
        "sys.exit('parity_cli.diagnose' in sys.modules)"
    )

    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a", tmp_path / "b"], check=False
    )

    assert (done.returncode, compared(tmp_path).first_divergence) == (0, None)
