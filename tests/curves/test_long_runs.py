"""The rules of `[curves]`."""

import math

import pytest

from tests.curves.runs import case_rows, digest, edited, outline

ROWS = case_rows(range(1, 41))
JITTERY = [{**row, "loss": 8.0 + (-1) ** row["step"]} for row in ROWS]


def rules(**keys):
    return {"policy": {"curves": keys}}


def test_a_warm_up_is_not_judged(curves):
    assert curves(ROWS, edited(ROWS, 10, loss=9.0), **rules(warmup_steps=10)).compared == 40
    assert curves(ROWS, edited(ROWS, 10, loss=9.0), **rules(warmup_steps=10)).verdict == "PASS"
    assert curves(ROWS, edited(ROWS, 11, loss=9.0), **rules(warmup_steps=10)).verdict == "FAIL"
    assert curves(ROWS, ROWS, **rules(warmup_steps=40)).verdict == "BLOCKED"


def test_windows_forgive_jitter_but_not_a_shift(curves):
    options = {"atol": 0.25, **rules(window=4)}
    assert curves(ROWS, JITTERY, atol=0.25).verdict == "FAIL"
    assert curves(ROWS, edited(JITTERY, 14, loss=10.0), **options).verdict == "PASS"
    result = curves(ROWS, edited(JITTERY, 14, loss=10.001), **options)
    assert outline(result) == [("FAIL", "out_of_tolerance", "loss", 16)]


@pytest.mark.parametrize("window", [7, 1000])
def test_the_points_after_the_last_whole_window_count(curves, window):
    assert curves(ROWS, edited(ROWS, 40, loss=9.0), **rules(window=window)).findings[0].step == 40


@pytest.mark.parametrize("bound", [{"bias_max_abs": 0.125}, {"bias_max_rel": 2**-6}])
@pytest.mark.parametrize("sign", [1, -1])
def test_bias_is_the_mean_signed_gap(curves, bound, sign):
    def biased(by):
        return [{**row, "loss": row["loss"] + sign * by} for row in JITTERY]

    assert curves(ROWS, biased(0.125), **rules(**bound)).verdict == "PASS"
    assert outline(curves(ROWS, biased(0.126), **rules(**bound))) == [("FAIL", "bias", "loss", 40)]


def test_a_declared_tolerance_still_holds_beside_a_bias_bound(curves):
    assert curves(ROWS, JITTERY, atol=0.5, **rules(bias_max_abs=1)).verdict == "FAIL"


def test_the_final_window_sees_only_the_end(curves):
    options = rules(final_window=4, final_max_abs=0.25)
    assert (
        curves(ROWS, edited(edited(ROWS, 36, loss=99.0), 37, loss=9.0), **options).verdict == "PASS"
    )
    result = curves(ROWS, edited(ROWS, 37, loss=9.01), **options)
    assert outline(result) == [("FAIL", "final_gap", "loss", 40)]


@pytest.mark.parametrize(
    "keys", [{"warmup_steps": 9}, {"window": 10}, {"bias_max_abs": 9}, {"final_max_abs": 9}]
)
def test_no_rule_forgives_a_non_finite_value_or_another_schedule(curves, keys):
    result = curves(ROWS, edited(edited(ROWS, 2, loss=math.nan), 3, lr=1.0), **rules(**keys))
    assert [found[1:] for found in outline(result)] == [
        ("non_finite", "loss", 2),
        ("out_of_tolerance", "lr", 3),
    ]


@pytest.mark.parametrize("keys", [{"window": 10}, {"bias_max_abs": 0}])
def test_a_mean_over_other_inputs_is_blocked(curves, keys):
    candidate = edited(ROWS, 5, loss=9.0, global_input_sha256=digest("other"))
    assert curves(ROWS, candidate, **rules(**keys)).verdict == "BLOCKED"
