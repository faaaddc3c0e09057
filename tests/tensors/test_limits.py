"""Tolerances, metrics and their precedence, on both sides of each limit."""

import math

import numpy as np
import pytest

from parity_cli import UsageError
from parity_cli.terms.tensors import MetricBound, TensorLimit
from tests.tensors.arrays import BFLOAT16, check, rule

B, C = np.array([1.0, 2, 3, 4]), np.array([1.0, 2, 3, 5])


def codes(result):
    return [finding.code for finding in result.findings]


def test_the_figures_of_a_known_pair():
    row = check(B, C).tensors[0]
    figures = (row.pcc, row.max_abs, row.mean_abs, row.rel_l2, row.slope)
    assert figures == pytest.approx((0.98270763, 1, 0.25, 0.18257419, 34 / 30))
    assert (row.worst_index, row.worst_baseline, row.worst_candidate) == ((3,), 4, 5)


@pytest.mark.parametrize(
    ("key", "passing", "failing"),
    [
        ("atol", 1, math.nextafter(1, 0)),
        ("rtol", 0.25, math.nextafter(0.25, 0)),
        ("max_abs", 1, math.nextafter(1, 0)),
        ("mean_abs", 0.25, math.nextafter(0.25, 0)),
        ("rel_l2", 0.1826, 0.1825),
        ("pcc", 0.9827, 0.9828),
        ("cosine", 0.9939, 0.9941),
        ("label_agreement", 0.75, 0.76),
    ],
)
def test_each_bound_of_a_rule(key, passing, failing):
    assert check(B, C, policy=rule(**{key: passing})).verdict == "PASS"
    failed = check(B, C, policy=rule(**{key: failing}))
    assert (failed.verdict, failed.findings[0].name) == ("FAIL", "w")
    assert failed.tensors[0].over_limit > 1


def test_a_tolerance_is_not_rounded_to_the_dtype():
    assert check(np.zeros(1, BFLOAT16), np.ones(1, BFLOAT16), atol=0.999).verdict == "FAIL"


def test_the_printed_tolerance_passes_every_tensor():
    baseline, candidate = {"a": B, "b": B * 10}, {"a": B + 0.0123, "b": B * 10 + 0.0456}
    offers = check(baseline, candidate).findings[0].details["passes"].split(" or ")
    assert [offer.split()[0] for offer in offers] == ["--rtol", "--atol"]
    for flag, bound in map(str.split, offers):
        assert check(baseline, candidate, **{flag[2:]: float(bound)}).verdict == "PASS"
        assert check(baseline, candidate, **{flag[2:]: float(bound) * 0.8}).verdict == "FAIL"


def test_the_worst_element_is_the_furthest_outside_and_not_the_largest_gap():
    finding = check([1000.0, 1.0], [1001.0, 1.5], rtol=0.01).findings[0]
    assert finding.data["index"] == (1,)


def test_pcc_alone_does_not_pass_a_scaled_tensor():
    scaled = 2 * B + 5
    failed = check(B, scaled, policy=rule(pcc=0.9999))
    assert failed.verdict == "FAIL" and "pcc bound implies" in failed.findings[0].message
    assert check(B, scaled, policy=rule(pcc=0.9999, pcc_guard=False)).verdict == "PASS"
    assert check(B, scaled, policy=rule(pcc=0.9999, max_abs=9)).verdict == "PASS"
    assert check(B, B * 1.02, policy=rule(pcc=0.9999)).verdict == "PASS"


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("axis", [-1, 1])
def test_metrics_on_logits(axis):
    random = np.random.default_rng(0)
    b = random.normal(size=(7, 50, 40))
    c = b + 0.3 * random.normal(size=b.shape)
    bounds = {"argmax_agreement": 0, "topk_overlap": 0, "kl_divergence": 9}
    metrics = check(b, c, policy=rule(**bounds, axis=axis, top_k=3)).tensors[0].metrics

    rows_b, rows_c = (np.moveaxis(x, axis, -1).reshape(-1, b.shape[axis]) for x in (b, c))
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (rows_b, rows_c))
    tops = zip(rows_b.argsort()[:, -3:], rows_c.argsort()[:, -3:], strict=True)
    expected = {
        "argmax_agreement": np.mean(b.argmax(axis) == c.argmax(axis)),
        "topk_overlap": np.mean([len(set(x) & set(y)) / 3 for x, y in tops]),
        "kl_divergence": (p * np.log(p / q)).sum(1).mean(),
    }
    assert metrics == pytest.approx(expected)
    for name, value in expected.items():
        tight = float(value) * (0.99 if name == "kl_divergence" else 1.01)
        assert check(b, c, policy=rule(**{name: tight}, axis=axis, top_k=3)).verdict == "FAIL"


def test_logits_may_mask_classes_with_minus_infinity():
    b = np.array([[0, 1, -np.inf]])
    assert check(b, b + 1e-3, policy=rule(kl_divergence=1e-9)).verdict == "PASS"


@pytest.mark.parametrize(
    ("b", "c", "iou"), [([1, 1, 0, 0], [0, 2, 1, 0], 1 / 3), ([0, 0], [0, 0], 1)]
)
def test_mask_iou(b, c, iou):
    result = check(b, c, policy=rule(mask_iou=0.5))
    assert result.tensors[0].metrics == {"mask_iou": iou}
    assert result.verdict == ("PASS" if iou == 1 else "FAIL")


@pytest.mark.usefixtures("small_tiles")
def test_masked_pcc_sees_only_what_the_mask_selects():
    b = np.random.default_rng(0).normal(size=(20, 30))
    valid = np.arange(20)[:, None] < 15
    policy = {"rules": [{"match": "w", "masked_pcc": 0.999, "mask": "valid"}]}

    def verdict(candidate, mask=valid):
        return check(
            {"w": b, "valid": mask}, {"w": candidate, "valid": mask}, policy=policy
        ).verdict

    assert verdict(np.where(valid, b * 1.001, np.nan)) == "PASS"
    assert verdict(np.where(valid, b[::-1], b)) == "FAIL"
    assert verdict(np.where(valid, b * 2, b)) == "FAIL"
    assert verdict(b, np.zeros_like(valid)) == "FAIL"


@pytest.mark.parametrize(
    ("dtype", "inside", "outside"), [(BFLOAT16, 2**-6, 2**-5), ("f4", 2**-17, 2**-16)]
)
def test_the_dtype_preset(dtype, inside, outside):
    for gap, verdict in ((inside, "PASS"), (outside, "FAIL")):
        assert (
            check(np.ones(2, dtype), np.full(2, 1 + gap, dtype), preset="dtype").verdict == verdict
        )


def test_a_cast_fails_unless_allowed_and_is_then_judged_by_value():
    b = np.array([1.001, 2], "f4")
    failed = check(b, b.astype(BFLOAT16), atol=1)
    assert codes(failed) == ["dtype_mismatch"]
    assert failed.tensors[0].max_abs == pytest.approx(0.001, rel=1e-3)
    assert codes(check(b, b.astype(BFLOAT16), allow_cast=True)) == ["out_of_tolerance"]
    assert check(b, b.astype(BFLOAT16), allow_cast=True, preset="dtype").verdict == "PASS"
    assert check(B.astype("i4"), B.astype("i8"), policy=rule(allow_cast=True)).verdict == "PASS"


def test_nan_fails_under_any_limit_unless_both_hold_it_and_that_is_allowed():
    nan = np.array([1, np.nan])
    for options in ({}, {"atol": 1e9}, {"policy": rule(mask_iou=0)}):
        assert codes(check(nan, nan, **options)) == ["non_finite"]
    assert check(nan, nan, equal_nan=True).verdict == "PASS"
    assert codes(check([1.0, 2], nan, equal_nan=True)) == ["non_finite"]


@pytest.mark.parametrize(
    ("name", "b", "c"),
    [
        ("ids", np.array([50_000]), np.array([50_004])),
        ("state.0.step", np.float32(1000), np.float32(1001)),
        ("param_groups.0.eps", 1e-8, 1e-6),
        ("epoch", 1000, 1001),
        ("amsgrad", True, 1),
        ("mode", "min", "max"),
        ("best", None, np.ones(1)),
    ],
)
def test_counts_and_settings_are_not_excused_by_a_tolerance(name, b, c):
    result = check({name: b}, {name: c}, rtol=0.01, atol=0.01)
    assert (result.verdict, result.findings[0].name) == ("FAIL", name)
    assert "passes" not in result.findings[0].details


def test_a_plain_float_takes_the_tolerance():
    assert check({"loss": 2.0}, {"loss": 2.001}, rtol=1e-3).verdict == "PASS"
    assert check({"loss": 2.0}, {"loss": 2.001}).verdict == "FAIL"


def test_limits_decide_in_order():
    loose = {"acceptance": {"parameters": {"max_abs": 1, "relative_l2": 1}}}
    strict = TensorLimit(source="a gate", bounds=(MetricBound("max_abs", 0.5),))
    assert check(B, C, policy=loose).verdict == "PASS"
    assert check(B, C, policy=loose, preset="dtype").verdict == "FAIL"
    assert check(B, C, policy=loose | rule(atol=1), preset="dtype").verdict == "PASS"
    assert check(B, C, policy=rule(atol=1), limit_of=lambda pair: strict).verdict == "FAIL"
    assert check(B, C, limit_of=lambda pair: strict, atol=1).verdict == "FAIL"


@pytest.mark.parametrize(("combination", "verdict"), [("all", "FAIL"), ("any", "PASS")])
def test_acceptance_combines_its_two_bounds(combination, verdict):
    bounds = {"max_abs": 1, "relative_l2": 0.1, "combination": combination}
    assert check(B, C, policy={"acceptance": {"parameters": bounds}}).verdict == verdict


def test_what_no_gate_judges_is_not_compared_but_its_shape_still_counts():
    def ungated(pair):
        return TensorLimit(source="no gate")

    assert codes(check(B, C, limit_of=ungated)) == ["nothing_compared"]
    assert codes(check(B, C[:3], limit_of=ungated)) == ["shape_mismatch"]


def test_empty_tensors_agree_under_a_rule_but_do_not_meet_a_gate():
    empty = np.zeros((0, 3))
    gate = TensorLimit(source="a gate", bounds=(MetricBound("pcc", 0.9),))
    assert check(empty, empty, policy=rule(pcc=0.9)).verdict == "PASS"
    assert check(empty, empty, limit_of=lambda pair: gate).verdict == "FAIL"


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"match": "ww", "pcc": 0.9}, "matches no tensor. Did you mean 'w'"),
        ({"match": "x", "check": "tensors", "atol": 1}, "matches no tensor"),
        ({"masked_pcc": 0.9}, "go together"),
        ({"masked_pcc": 0.9, "mask": "m"}, "no tensor 'm'"),
        ({"argmax_agreement": 1, "axis": 2}, "no axis 2"),
        ({"pcc": 0.9, "check": "curves"}, "take only"),
        ({"pcc": math.nan}, "pcc"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_rejected(keys, complaint):
    with pytest.raises(UsageError, match=complaint):
        check(B, C, policy=rule(**keys))


def test_every_tensor_is_listed_though_findings_are_capped():
    result = check({f"w{i}": B for i in range(250)}, {f"w{i}": C for i in range(250)})
    assert (len(result.tensors), result.findings_total, len(result.findings)) == (250, 250, 100)


@pytest.mark.parametrize("start", [np.int8(100), np.int64(2**62)])
def test_an_atol_of_whole_units_applies_to_integers(start):
    b = np.array([start, 0], start.dtype)
    assert check(b, b + 2, atol=2).verdict == "PASS"
    assert check(b, b + 2, policy=rule(atol=2)).verdict == "PASS"
    assert check(b[:1], b[:1] + 3, atol=2, rtol=1).verdict == "FAIL"


@pytest.mark.parametrize(
    ("name", "b", "c"),
    [("state.0.step", 7.0, 8.0), ("norm.num_batches_tracked", 7, 8), ("mask", True, False)],
)
def test_no_atol_excuses_a_counter_or_a_boolean(name, b, c):
    assert check({name: np.array(b)}, {name: np.array(c)}, atol=2).verdict == "FAIL"


def test_where_a_run_saved_is_listed_and_not_compared():
    def saved(folder, **more):
        callback = "callbacks.ModelCheckpoint{'monitor': 'loss'}"
        paths = {f"{callback}.dirpath": folder, f"{callback}.best_k_models.{folder}/1.ckpt": 0.5}
        return {"w": np.ones(2), "args.save": folder, **paths, **more}

    result = check(saved("a"), saved("b"))
    assert (result.verdict, result.compared, len(result.not_checked)) == ("PASS", 1, 1)
    assert check(saved("a", data_path="x"), saved("b", data_path="y")).verdict == "FAIL"
