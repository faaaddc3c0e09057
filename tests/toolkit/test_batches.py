"""Batch streams: as they are drawn, as files, and as the input hashes of runs."""

import gzip
import itertools
import json
import math

import numpy as np
import pytest
import torch
from jsonschema import validate
from torch.utils.data import DataLoader, TensorDataset

import parity_cli
from parity_cli.testing import BatchRecorder, compare_batch_stream, record_batches, save_goldens
from tests.command import FIXTURES


def batches(count=4):
    return [{"ids": torch.tensor([n, 1]), "text": ["a", f"b{n}"]} for n in range(count)]


@pytest.fixture(params=["memory", "files"])
def compare(request, tmp_path):
    def on_disk(baseline, candidate, steps=None):
        paths = [
            record_batches(tmp_path / name, stream, steps, first_step=0)
            for name, stream in (("a", baseline), ("b", candidate))
        ]
        return parity_cli.compare_batches(*paths, steps=steps and f":{steps - 1}")

    return compare_batch_stream if request.param == "memory" else on_disk


@pytest.mark.parametrize(
    ("baseline", "candidate", "path", "code"),
    [
        ({"x": 1}, {"x": 1, "y": 2}, "y", "extra_field"),
        ({"x": 1, "y": {}}, {"x": 1}, "y", "missing_field"),
        ({"x": "a" * 99}, {"x": "a" * 98 + "b"}, "x", "batch_differs"),
        ({"x": np.arange(99)}, {"x": np.arange(99).clip(0, 97)}, "x", "batch_differs"),
        ({"x": np.array(["a", "b"])}, {"x": np.array(["a", "c"])}, "x.1", "batch_differs"),
        ({"x": {"y": [1, 2]}}, {"x": {"y": [1, 3]}}, "x.y", "batch_differs"),
        ({"x": 1}, {"x": 1.0}, "x", "dtype_mismatch"),
        ({"x": [1, 2.0]}, {"x": [1.0, 2]}, "x.0", "dtype_mismatch"),
        ({"x": torch.tensor([1])}, {"x": torch.tensor([1.0])}, "x", "dtype_mismatch"),
        ({"x": torch.zeros(2, 3)}, {"x": torch.zeros(3, 2)}, "x", "shape_mismatch"),
        ((torch.ones(1), torch.ones(1)), (torch.ones(1), torch.zeros(1)), "1", "batch_differs"),
    ],
)
def test_a_difference_fails_with_its_step_and_path(compare, baseline, candidate, path, code):
    report = compare([*batches(2), baseline], [*batches(2), candidate])
    first = report.first_divergence
    assert (report.verdict, report.findings[0].code) == ("FAIL", code)
    assert (first.step, first.stage, first.name) == (2, "data", path)


def test_the_same_data_passes_whatever_its_nans_zeros_and_library(compare):
    baseline = {"x": torch.tensor([math.nan, 0.0]), "y": math.nan, "z": torch.tensor([1j])}
    candidate = {"z": np.array([1j], "c8"), "y": math.nan, "x": np.array([-math.nan, -0.0], "f4")}
    assert compare([baseline], [candidate]).verdict == "PASS"


@pytest.mark.parametrize("steps", [None, 9])
def test_a_stream_that_ends_early_fails_with_both_lengths(compare, steps):
    report = compare(batches(5), batches(2), steps)
    [found] = report.findings
    assert (found.verdict, found.step, report.checks[0].compared) == ("FAIL", 2, 2)
    assert found.data == {"baseline_batches": 5, "candidate_batches": 2}


@pytest.mark.parametrize(("count", "steps"), [(3, 4), (0, None), (0, 4)])
def test_streams_that_both_end_early_are_blocked(compare, count, steps):
    report = compare(batches(count), batches(count), steps)
    assert (report.verdict, report.checks[0].compared) == ("BLOCKED", count)


def test_no_batch_is_drawn_beyond_those_asked_for(compare):
    counters = itertools.count(), itertools.count()
    assert compare(*counters, 3).verdict == "PASS"
    assert [next(counter) for counter in counters] == [3, 3]


def test_loaders_at_hand_show_the_first_element_that_differs():
    [found] = compare_batch_stream([np.arange(99)], [np.arange(99).clip(0, 90)]).findings
    assert found.details["first"].startswith("[91]  baseline 91  candidate 90")


def test_an_endless_stream_is_not_drained():
    [found] = compare_batch_stream(range(2), itertools.count()).findings
    assert "at least 3 batches" in found.message


def test_real_loaders_agree_by_their_seed(compare):
    def loader(seed):
        data = TensorDataset(torch.arange(12.0), torch.arange(12))
        return DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))

    assert [compare(loader(0), loader(seed)).verdict for seed in (0, 1)] == ["PASS", "FAIL"]


def test_ignoring_every_field_compares_nothing():
    assert compare_batch_stream([{"x": 1, "id": 1}], [{"x": 1, "id": object()}], ignore="id").passed
    assert compare_batch_stream(batches(), batches(), ignore="*").verdict == "BLOCKED"


def test_a_skipped_batch_is_explained_and_flags_line_streams_up(tmp_path):
    whole = record_batches(tmp_path / "a", batches())
    skipping = record_batches(tmp_path / "b", batches()[1:])
    cause = parity_cli.compare_batches(whole, skipping).findings[0].details["cause"]
    assert cause == "the candidate's batch is the baseline's batch of step 2"
    assert parity_cli.compare_batches(whole, skipping, step_offset=1, resume=True).passed
    assert parity_cli.compare_batches(whole, skipping, step_offset=1).verdict == "FAIL"


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: lines[:-1],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: [*lines[:2], lines[2][:30]],
        lambda lines: lines[1:],
        lambda lines: lines * 2,
        lambda lines: [],
        lambda lines: [lines[0].replace(b'"version":1', b'"version":2'), *lines[1:]],
    ],
)
def test_a_damaged_stream_is_blocked(tmp_path, damage):
    whole, other = (record_batches(tmp_path / name, batches()) for name in "ab")
    other.write_bytes(b"".join(damage(other.read_bytes().splitlines(keepends=True))))
    assert parity_cli.compare_batches(whole, other).verdict == "BLOCKED"
    assert parity_cli.compare(whole.parent, other.parent).verdict == "BLOCKED"


def test_a_loop_that_died_leaves_a_stream_that_is_judged_as_far_as_it_goes(tmp_path):
    with pytest.raises(KeyboardInterrupt), BatchRecorder(tmp_path / "b") as recorder:
        recorder.add(batches()[1])
        raise KeyboardInterrupt
    report = parity_cli.compare_batches(record_batches(tmp_path / "a", batches()), recorder.path)
    assert {found.code for found in report.findings} == {"batch_differs", "truncated"}


def test_compare_takes_streams_for_nothing_else_and_excuses_drift_after_them(tmp_path):
    for name, last in (("a", 1), ("b", 2)):
        record_batches(tmp_path / name, [0, last])
        for step in (1, 2):
            save_goldens(tmp_path / name / f"step{step}.npz", {"x": [float(last ** (step - 1))]})
    report = parity_cli.compare(tmp_path / "a", tmp_path / "b")
    assert {check.name: check.verdict for check in report.checks} == {
        "batches": "FAIL",
        "tensors": "BLOCKED",
    }
    stream = tmp_path / "a/batches.jsonl"
    zipped = tmp_path / "other.gz"
    zipped.write_bytes(gzip.compress(stream.read_bytes()))
    report = parity_cli.compare(stream, zipped)
    assert [(check.name, check.verdict) for check in report.checks] == [("batches", "PASS")]
    described = parity_cli.inspect(stream)
    assert (described["batches"]["batches.jsonl"]["count"], described["problems"]) == (2, [])
    for line in stream.read_text().splitlines():
        validate(json.loads(line), parity_cli.schema("batches"))


def test_every_rank_must_have_its_stream(tmp_path):
    for path in ("a/batches0.jsonl", "a/batches1.jsonl", "b/batches0.jsonl"):
        record_batches(tmp_path / path, batches())
    assert parity_cli.compare_batches(tmp_path / "a", tmp_path / "b").verdict == "BLOCKED"
    record_batches(tmp_path / "b/batches1.jsonl", batches()[::-1])
    assert (
        parity_cli.compare_batches(tmp_path / "a", tmp_path / "b").findings[0].file
        == "batches1.jsonl"
    )


@pytest.mark.parametrize(
    ("candidate", "flags", "code"),
    [("rerun", [], 0), ("other_data", [], 1), ("resumed", [], 3), ("resumed", ["--resume"], 0)],
)
def test_runs_are_compared_by_their_input_hashes(parity, candidate, flags, code):
    cases = FIXTURES / "cases"
    assert parity("compare-batches", cases / "baseline", cases / candidate, *flags).code == code


def test_a_run_against_a_stream_or_against_nothing_is_blocked(tmp_path):
    run = FIXTURES / "cases/baseline"
    assert "holds no recorded" in parity_cli.compare_batches(run, tmp_path).findings[0].message
    [found] = parity_cli.compare_batches(record_batches(tmp_path, batches()), run).findings
    assert (found.verdict, found.file) == ("BLOCKED", str(run))


def test_one_iterator_cannot_be_both_sides():
    stream = itertools.repeat(batches()[0], 4)

    with pytest.raises(parity_cli.UsageError, match="one iterator"):
        compare_batch_stream(stream, stream)
