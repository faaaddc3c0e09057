"""Comparisons by tolerance, the metrics, and summaries."""

import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from parity_cli import UsageError, testing
from parity_cli.testing import (
    ParityError,
    TensorTolerance,
    assert_parity,
    build_step_trace,
    compare_optimizer_step,
    compare_step_trace,
    compare_tensors,
    compare_values,
    summarize_tensor,
    tensor_sha256,
)

NAN, INF = math.nan, math.inf


def outcome(report):
    return report.verdict, *(found.code for found in report.findings)


@pytest.mark.parametrize("make", [np.array, lambda x: torch.tensor(x, dtype=torch.float64)])
@pytest.mark.parametrize(("value", "verdict"), [(2.75, "PASS"), (math.nextafter(2.75, 3), "FAIL")])
def test_a_tolerance_is_inclusive_and_relative_to_the_baseline(make, value, verdict):
    tolerance = TensorTolerance(atol=0.25, rtol=0.25)
    assert compare_tensors("x", np.array([2.0]), make([value]), tolerance).verdict == verdict


@pytest.mark.parametrize(
    ("baseline", "candidate", "gap"),
    [
        (np.array([1.0]), np.array([1.0 + 2**-40]), 2**-40),
        (torch.tensor([2**24]), torch.tensor([2**24 + 1]), 1),
        (torch.tensor([1 + 1j]), torch.tensor([1 + 2j]), 1),
    ],
)
def test_gaps_that_float32_hides_fail_with_their_true_size(baseline, candidate, gap):
    [found] = compare_tensors("x", baseline, candidate).findings
    assert (found.verdict, found.name, found.data["max_abs"]) == ("FAIL", "x", gap)


def test_a_tolerance_is_not_rounded_to_bfloat16():
    zero, one = torch.zeros(1, dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)
    assert compare_tensors("x", zero, one, TensorTolerance(atol=0.999)).verdict == "FAIL"
    assert compare_tensors("x", zero, one, TensorTolerance(atol=1)).verdict == "PASS"


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.int32, torch.int64)])
def test_mixed_dtypes_fail_unless_allowed(dtypes):
    sides = [torch.ones(2, dtype=dtype) for dtype in dtypes]
    assert outcome(compare_values(*sides)) == ("FAIL", "dtype_mismatch")
    assert compare_values(*sides, allow_cast=True).passed


def test_equal_infinities_pass_and_equal_nans_only_on_request():
    [row] = compare_values([1.0, INF], [1.0, INF]).checks[0].tensors
    assert (row.verdict, row.max_abs, row.rel_l2) == ("PASS", 0, 0)
    assert outcome(compare_values([NAN], [NAN])) == ("FAIL", "non_finite")
    assert compare_values([NAN], [NAN], equal_nan=True).passed


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [({}, {}), (None, None), ([], []), ({}, {"a": [1.0]}), ({"a": [1.0]}, {"b": [1.0]})],
)
def test_nothing_compared_is_blocked(baseline, candidate):
    assert compare_values(baseline, candidate).verdict == "BLOCKED"
    with pytest.raises(ParityError, match="BLOCKED"):
        assert_parity(baseline, candidate)


def test_an_extra_tensor_fails_unless_ignored():
    traces = build_step_trace("a", {"x": [1.0]}), build_step_trace("b", {"x": [1.0], "y": [2.0]})
    assert outcome(compare_step_trace(*traces)) == ("FAIL", "extra_tensor")
    assert compare_step_trace(*traces, ignore="y").passed


def test_a_named_tolerance_beats_the_default_and_must_name_a_tensor():
    sides = {"loss": [1.0], "logits": [1.0]}, {"loss": [1.25], "logits": [1.5]}
    tight = {"loss": TensorTolerance(atol=0.125)}
    assert [f.name for f in compare_step_trace(*sides, tight, atol=1).findings] == ["loss"]
    with pytest.raises(UsageError, match=r"'los'.*Did you mean 'loss'"):
        compare_step_trace(*sides, {"los": TensorTolerance(atol=1)})


@pytest.mark.parametrize("options", [{"rtoll": 1}, {"atol": -1}, {"atol": NAN}, {"pcc": 2}])
def test_bad_options_are_rejected(options):
    with pytest.raises(UsageError):
        compare_values([1.0], [1.0], **options)


def test_a_policy_in_the_working_directory_does_not_reach_a_test(tmp_path, monkeypatch):
    (tmp_path / "parity.toml").write_text('[[rules]]\nmatch = "*"\natol = 9.0\n')
    monkeypatch.chdir(tmp_path)
    assert compare_values([1.0], [2.0]).verdict == "FAIL"
    assert compare_values([1.0], [2.0], policy="parity.toml").verdict == "PASS"


def test_a_list_of_numbers_is_a_tensor_unless_that_would_round_it():
    assert compare_values([1, 2.5], np.array([1, 2.5])).passed
    assert not compare_values([2**60, 0.5], [2**60 + 1, 0.5]).passed


def test_an_unknown_object_blocks_unless_ignored():
    output = {"logits": torch.ones(2), "cache": object()}
    assert outcome(compare_values(output, output)) == ("BLOCKED", "uninterpreted", "uninterpreted")
    assert compare_values(output, output, ignore="cache").passed


def test_two_values_under_one_name_are_rejected():
    with pytest.raises(UsageError, match=r"a\.b"):
        compare_values({"a.b": 1.0, "a": {"b": 2.0}}, {"a.b": 2.0})


def test_a_trace_keeps_what_a_tensor_held():
    weight = torch.zeros(3)
    before = build_step_trace("step", {"w": weight})
    weight += 1
    assert compare_step_trace(before, build_step_trace("step", {"w": weight})).verdict == "FAIL"


def stepped(gradient=1.0, **settings):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight], **settings)
    weight.grad = torch.full((3,), gradient)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({}, None),
        ({"weight_decay": 0.0}, None),
        ({"gradient": 2.0}, "state.0.exp_avg"),
        ({"eps": 1e-7}, "param_groups.0.eps"),
        ({"foreach": False}, "param_groups.0.foreach"),
    ],
)
def test_real_optimizer_state_is_compared_with_its_scalars(changes, first):
    report = compare_optimizer_step(stepped().state_dict(), stepped(**changes), atol=1e-3)
    assert next((found.name for found in report.findings), None) == first


def test_a_failure_reads_as_the_report_and_survives_pickling():
    with pytest.raises(AssertionError) as raised:
        assert_parity({"out": torch.ones(4)}, {"out": torch.tensor([1, 1, 3.0, 1])}, rtol=0.5)
    for part in ("out: 1 of 4 elements", "[2]  baseline 1  candidate 3", "rtol=0.5"):
        assert part in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).report.first_divergence.name == "out"


def test_paths_are_sides_too(tmp_path):
    for name, value in (("a", 1.0), ("b", 1.5)):
        np.save(tmp_path / name, [value])
    assert assert_parity(tmp_path / "a.npy", tmp_path / "b.npy", atol=0.5).passed
    assert compare_values(tmp_path / "a.npy", np.array([1.5])).verdict == "FAIL"


RAMP, BENT = [1.0, 2, 3, 4], [1.0, 2, 3, 5]


@pytest.mark.parametrize(
    ("metric", "arguments", "value"),
    [
        ("pcc", (RAMP, BENT), 0.98270763),
        ("max_abs", (RAMP, BENT), 1),
        ("mean_abs", (RAMP, BENT), 0.25),
        ("rel_l2", (RAMP, BENT), 0.18257419),
        ("rel_l2", ([0.0], [1.0]), INF),
        ("cosine", ([1.0, 0], [1.0, 1]), 0.5**0.5),
        ("pcc", ([0.1] * 3, [1.0, 2, 3]), 0),
        ("pcc", ([], []), NAN),
        ("pcc", ([1, NAN], [1, NAN]), NAN),
        ("masked_pcc", (RAMP, [1, 2, 3, NAN], [1, 1, 1, 0]), 1),
        ("masked_pcc", (RAMP, BENT, 0), NAN),
        ("argmax_agreement", ([[1, 2], [3, 0]], [[1, 2], [3, 4]]), 0.5),
        ("argmax_agreement", ([[1, 2], [3, 0]], [[1, 5], [3, 4]], 0), 1),
        ("topk_overlap", ([4, 3, 2, 1], [4, 1, 2, 3], 2), 0.5),
        ("kl_divergence", ([0.0, 0], [0, math.log(3)]), math.log(4 / 3) / 2),
        ("label_agreement", ([2**62, 1], [2**62 + 1, 1]), 0.5),
        ("mask_iou", ([1, 1, 0], [0, 1, 1]), 1 / 3),
        ("mask_iou", ([0], [0]), 1),
        ("error_stats", (RAMP, BENT), {"max_abs": 1, "mean_abs": 0.25, "rel_l2": 0.18257419}),
    ],
)
def test_metrics(metric, arguments, value):
    assert getattr(testing, metric)(*arguments) == pytest.approx(value, nan_ok=True)


def test_metrics_do_not_broadcast():
    with pytest.raises(UsageError, match="shapes"):
        testing.pcc([1.0, 2], [[1.0, 2]])


@pytest.mark.parametrize(
    ("tensor", "start"),
    [
        (torch.tensor([1, 2]), "0c730b69905c5ef7"),
        (np.array([1, 2], ">i8"), "0c730b69905c5ef7"),
        (torch.ones(4)[::4], "e00e5eb9444182f3"),
        (torch.tensor(1.0), "e00e5eb9444182f3"),
        (torch.ones(0, 3), "e3b0c442"),
        (torch.ones(1, dtype=torch.bfloat16), "b9c205bdac187f20"),
        (np.ones(1, ml_dtypes.bfloat16), "b9c205bdac187f20"),
        (torch.tensor([1 + 2j]).conj(), tensor_sha256(np.array([1 - 2j], np.complex64))),
        (torch.ones(1).to(torch.float8_e4m3fn), tensor_sha256(np.array([0x38], np.uint8))),
    ],
)
def test_a_digest_is_of_the_values_bytes(tensor, start):
    assert summarize_tensor(tensor).sha256.startswith(start)


def test_summaries_tell_shape_and_dtype_and_count_in_float64():
    floats = summarize_tensor(torch.zeros(2, 3))
    integers = summarize_tensor(torch.zeros(3, 2, dtype=torch.int32))
    assert (floats.sha256 == integers.sha256, floats == integers) == (True, False)
    large = summarize_tensor(torch.tensor([2**24, 2**24 + 1]))
    assert (large.min, large.max, large.mean) == (2**24, 2**24 + 1, 2**24 + 0.5)
    assert summarize_tensor(np.zeros(0)).mean is None
    assert testing.scalar_trace_value(torch.tensor([[1.5]], dtype=torch.bfloat16)) == 1.5


def test_a_report_is_true_only_on_pass():
    assert compare_values(1.0, 1.0)
    assert not compare_values(1.0, 2.0)
    assert not compare_values({}, {})


def test_a_masked_array_is_its_mask_and_what_that_leaves():
    baseline = np.ma.array([1.0, 2.0], mask=[0, 1])

    assert compare_values(baseline, np.ma.array([1.0, 9.0], mask=[0, 1])).verdict == "PASS"
    assert compare_values(baseline, np.ma.array([1.0, 2.0], mask=[0, 0])).verdict == "FAIL"


def test_two_paths_refuse_an_option_that_only_values_take(tmp_path):
    with pytest.raises(UsageError, match="no option 'rel_l2'"):
        assert_parity(tmp_path, tmp_path, rel_l2=0.1)


def test_no_comparison_takes_the_policy_of_the_working_directory(tmp_path, monkeypatch):
    from parity_cli import testing

    monkeypatch.chdir(tmp_path)
    (tmp_path / "parity.toml").write_text('ignore = ["y"]\n[[rules]]\nmatch = "*"\nrtol = 0.1\n')
    a, b = ({"x": np.array([1.0, value])} for value in (2.0, 2.1))
    testing.save_goldens("a.npz", a)
    testing.save_goldens("b.npz", b)
    for sides in ((a, b), ("a.npz", b), ("a.npz", "b.npz")):
        for options in ({}, {"policy": None}):
            with pytest.raises(testing.ParityError):
                testing.assert_parity(*sides, **options)
        assert testing.assert_parity(*sides, policy="parity.toml").passed
    assert not testing.compare_taps(a, b, {"x": (0.01, "max", "max_abs")}).passed
    assert not testing.compare_batch_stream([{"x": 1, "y": 1}], [{"x": 1, "y": 2}], steps=1)
