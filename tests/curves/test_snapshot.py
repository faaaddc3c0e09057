import json
import math

import pytest

import parity_cli
from tests.command import FIXTURES
from tests.curves.runs import case_rows, digest, edited, jsonl, log_rows, trainer_state, write


@pytest.fixture
def stored(tmp_path):
    """The text of a snapshot of this content."""

    def take(content, **options):
        parity_cli.snapshot(write(tmp_path / "run", content), tmp_path / "golden.json", **options)
        return (tmp_path / "golden.json").read_text()

    return take


def test_a_snapshot_stands_for_its_run_on_either_side(parity, tmp_path):
    golden = tmp_path / "golden.json"
    assert parity("snapshot", FIXTURES / "formats/same/tensorboard", "-o", golden).code == 0
    assert parity("compare", golden, FIXTURES / "formats/same/rows.jsonl").code == 0
    run = parity("compare-curves", FIXTURES / "formats/faulty/rows.jsonl", golden, "--json", "-")
    assert (run.code, run.json["first_divergence"]["step"]) == (1, 13)
    assert parity("snapshot", golden, "-o", "-").out == golden.read_text()


def test_a_snapshot_of_case_evidence_is_as_strict_as_the_case(stored, curves):
    rows = edited(case_rows(), 3, step_skipped=True, grad_norm_pre_clip=None)
    golden = stored(rows)
    assert curves(golden, rows, require_inputs=True).verdict == "PASS"
    assert curves(golden, edited(rows, 2, global_input_sha256=digest("x"))).verdict == "BLOCKED"
    assert curves(golden, edited(rows, 2, loss=math.nextafter(8, 9))).verdict == "FAIL"


def test_interval_means_and_non_finite_values_survive(stored, curves):
    rows = log_rows()
    assert curves(stored(trainer_state([r["loss"] for r in rows], 10)), rows).verdict == "PASS"
    golden = stored(edited(rows, 4, loss=math.nan))
    assert json.loads(golden)["curves"]["loss"]["values"]["4"] == "nan"
    assert curves(golden, rows).findings[0].code == "non_finite"


def test_one_changed_value_changes_one_line_and_timing_none(stored):
    def timed(rows, seconds):
        return [{**row, "step_time_seconds": seconds, "timestamp": seconds} for row in rows]

    before = stored(timed(case_rows(), 1.0)).splitlines()
    after = stored(timed(edited(case_rows(), 5, loss=7.0), 2.0)).splitlines()
    assert [new.strip() for old, new in zip(before, after, strict=True) if old != new] == [
        '"5": 7.0,'
    ]


def test_flags_choose_what_is_stored(stored, curves):
    rows = [{"step": step, "g_loss": 1.0 * step, "d_loss": 2.0, "acc": 1} for step in range(1, 5)]
    golden = stored(rows, metric="g_loss", steps="2:3", ignore="d_*")
    assert list(json.loads(golden)["curves"]) == ["acc", "g_loss"]
    result = curves(golden, golden)
    assert (result.verdict, result.compared) == ("PASS", 2)


def test_a_damaged_run_is_not_stored(parity, tmp_path):
    run = write(tmp_path / "metrics.jsonl", jsonl(case_rows())[:-9])
    assert parity("snapshot", run, "-o", tmp_path / "golden.json").code == 3
    assert not (tmp_path / "golden.json").exists()


def test_the_run_is_never_overwritten(parity, tmp_path):
    file = write(tmp_path / "metrics.jsonl", case_rows())
    assert parity("snapshot", tmp_path, "-o", file).code == 2
    assert file.read_text() == jsonl(case_rows())


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"schema_version": 1', '"schema_version": 2', "newer"),
        ('"2": 8.0', '"1": 9.0', "two values"),
        ('"2": 8.0', '"two": 8.0', "not a valid record"),
        ('"2": 8.0', '"22": 8.0', "lacks a step"),
        ('"loss": {', '"lost": {', "no values for 'loss'"),
        ("}\n}\n", "", "not valid JSON"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_blocked(stored, curves, old, new, said):
    result = curves(stored(case_rows()).replace(old, new), case_rows())
    assert result.verdict == "BLOCKED"
    assert said in result.findings[0].message
