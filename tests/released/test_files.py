"""Released files open whole in Python. `test_reports.py` holds the verdicts that they give."""

import json
from pathlib import Path

import numpy as np
import pytest

import parity_cli
from parity_cli import testing
from tests.command import ROOT

FILES = Path(__file__).parent / "files"


def test_a_golden_gives_back_its_values_dtypes_and_meta():
    golden = testing.load_goldens(FILES / "golden.npz")
    assert list(golden) == ["neck", "half"]
    assert golden.meta == {"step": 3, "note": "é"}
    assert np.array_equal(golden["neck"], np.arange(12, dtype="float32").reshape(3, 4) / 7)
    assert str(golden["half"].dtype) == "bfloat16"
    assert golden["half"].astype("float32").tolist() == [1.5, -2, 3]


def test_frozen_gates_still_judge_and_refuse_loosening():
    gates = testing.GateRegistry(FILES / "gates.json", {"neck": 0.999}, write=False)
    assert gates.check("neck", 0.9995).passed and not gates.check("neck", 0.9985).passed
    with pytest.raises(testing.GateLoosenedError):
        testing.GateRegistry(FILES / "gates.json", {"neck": 0.9}, write=False).check("neck", 1.0)


def test_a_batch_stream_pairs_with_one_recorded_today(tmp_path):
    batches = [{"ids": np.arange(4) + step, "text": f"é{step}"} for step in range(3)]
    testing.record_batches(tmp_path, batches, steps=3)
    assert parity_cli.compare_batches(FILES / "batches", tmp_path).passed
    assert parity_cli.compare_batches(FILES / "batches_faulty", tmp_path).findings[0].step == 2


@pytest.mark.parametrize("flag", ["--junit", "--markdown", "--html"])
def test_a_report_is_shown_in_every_format(parity, flag):
    divergence = json.loads((FILES / "report.json").read_bytes())["first_divergence"]
    shown = parity("report", FILES / "report.json", flag, "-")
    assert shown.code == 1 and divergence["name"] in shown.out


def assert_has_the_fields(record, saved):
    if isinstance(saved, list):
        for item, saved_item in zip(record, saved, strict=True):
            assert_has_the_fields(item, saved_item)
    elif isinstance(saved, dict):
        for key, value in saved.items():
            field = record[key] if isinstance(record, dict) else getattr(record, key)
            assert_has_the_fields(field, value)
    else:
        assert saved in (record, str(record))  # JSON holds infinity as text


def test_every_field_of_a_report_is_an_attribute_in_python():
    saved = json.loads((FILES / "report.json").read_bytes())
    assert_has_the_fields(parity_cli.report(FILES / "report.json"), saved)


def test_snapshot_and_calibrate_return_the_fields_of_their_files(monkeypatch):
    monkeypatch.chdir(ROOT)
    run, control = "fixtures/cases/baseline", "fixtures/cases/reordered"
    for name, record in [
        ("snapshot", parity_cli.snapshot(run)),
        ("noise", parity_cli.calibrate(run, [control])),
    ]:
        saved = json.loads((FILES / f"{name}.json").read_bytes())
        assert [key for key in saved if not hasattr(record, key)] == []
