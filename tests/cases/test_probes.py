import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_cli import compare_probes
from tests.cases.evidence import (
    GRADIENT,
    layout,
    metric,
    optimizer_probe,
    probe,
    summary,
    without,
    write_probes,
    write_rows,
)

OFF = (1.0, 2.0, 2.0, 4.25)  # 0.25 from the default tensor; 0.05 of its norm
FLIPPED = (-1.0, -2.0, -2.0, -4.0)
PERMUTED = (4.0, 2.0, 2.0, 1.0)
NAN = (1.0, math.nan, 2.0, 4.0)
ZERO = (0.0, 0.0, 0.0, 0.0)
LOOSE = {"max_abs": 0.5, "relative_l2": 0.5}
HASHED = {"comparison": "exact_hash"}


def compared(folder, baseline, candidate, bounds=None, **options):
    options.setdefault("policy", {"acceptance": {"parameters": bounds}})
    sides = write_probes(folder / "b", baseline), write_probes(folder / "c", candidate)
    return compare_probes(*sides, **options)


def outcome(report):
    return report.verdict, next((found.code for found in report.findings), None)


def below(number):
    return math.nextafter(number, 0)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"bounds": {"max_abs": 0.25, "relative_l2": 0.05}}, "PASS"),
        ({"bounds": {"max_abs": below(0.25), "relative_l2": 0.05}}, "FAIL"),
        ({"bounds": {"max_abs": 0.25, "relative_l2": below(0.05)}}, "FAIL"),
        ({"bounds": {"max_abs": 1}}, "FAIL"),
        ({"bounds": {"max_abs": 0.25, "combination": "any"}}, "PASS"),
        ({"bounds": {"atol": "0.25", "rtol": "5e-2"}}, "PASS"),
        ({"bounds": {"cross_topology": LOOSE}, "topology": "cross"}, "PASS"),
        ({"bounds": {"cross_topology": LOOSE}, "topology": "same"}, "FAIL"),
        ({"rtol": 0.0625}, "PASS"),
        ({"rtol": below(0.0625), "bounds": LOOSE}, "FAIL"),
        ({"policy": {"rules": [{"match": "w", "rel_l2": 0.05}]}}, "PASS"),
        ({"policy": {"rules": [{"match": "w", "rel_l2": 0.05, "atol": 0.2}]}}, "FAIL"),
        ({"policy": {"rules": [{"match": "v", "rel_l2": 0.05}]}}, "FAIL"),
    ],
)
def test_values_are_judged_on_both_sides_of_each_limit(tmp_path, options, verdict):
    baseline = [probe(step=step, name=name) for step in (1, 2) for name in "vw"]
    report = compared(tmp_path, baseline, [*baseline[:3], probe(OFF, step=2)], **options)

    assert report.verdict == verdict
    places = [(found.step, found.probe, found.name) for found in report.findings]
    assert places == ([(2, GRADIENT, "w")] if verdict == "FAIL" else [])


@pytest.mark.parametrize(("bound", "verdict"), [(0.25, "PASS"), (below(0.25), "FAIL")])
@pytest.mark.parametrize(
    "change", [{"l2": 6.25}, {"min": -0.25}, {"max": 5.25}, {"sum": 11.5}], ids=str
)
def test_each_statistic_is_a_floor_on_the_distance(tmp_path, change, bound, verdict):
    bounds = {"summary": {"l2_norm_relative": bound}}
    report = compared(tmp_path, [probe(small=False)], [probe(small=False, **change)], bounds)

    assert report.verdict == verdict


BIG = probe(small=False)
PAIRS = {
    "hash absent on both": ([probe(sha256=None, **HASHED)], None, "BLOCKED", "missing_hash"),
    "hash absent on one": ([probe(**HASHED)], [probe(sha256=None)], "BLOCKED", "missing_hash"),
    "candidate asks for hashes": ([probe()], [probe(OFF, **HASHED)], "FAIL", "hash_differs"),
    "resharded equal values": ([probe(**HASHED)], [probe(ranks=4)], "PASS", None),
    "resharded other values": ([probe(**HASHED)], [probe(OFF, ranks=4)], "FAIL", "hash_differs"),
    "resharded, no values": (
        [BIG | HASHED],
        [probe(small=False, ranks=4)],
        "BLOCKED",
        "hash_not_comparable",
    ),
    "element counts": ([probe()], [probe((1.0, 2.0))], "FAIL", "shape_mismatch"),
    "outputs of which one is longer": (
        [probe(stage="activation")],
        [probe((1.0, 2.0), stage="activation")],
        "FAIL",
        "shape_mismatch",
    ),
    "outputs in another dtype": (
        [probe(stage="activation")],
        [probe(stage="activation", dtype="torch.bfloat16")],
        "PASS",
        None,
    ),
    "too few values": ([probe()], [probe(values=[1.0])], "BLOCKED", "damaged"),
    "null value": ([probe()], [probe(values=[1.0, None, 2.0, 4.0])], "BLOCKED", "damaged"),
    "sign flip": ([BIG], [probe(FLIPPED, small=False)], "FAIL", "out_of_tolerance"),
    "no l2 on both": ([without(BIG, "l2")], None, "BLOCKED", "damaged"),
    "no l2 on one": ([BIG], [without(BIG, "l2")], "BLOCKED", "damaged"),
    "no finite flag": ([probe()], [without(probe(), "finite")], "BLOCKED", "damaged"),
    "no shape": ([without(BIG, "layout", "global_shape")], None, "BLOCKED", "damaged"),
    "top-level shape": (
        [without(probe(), "layout")],
        [without(probe(global_shape=[2, 2]), "layout")],
        "FAIL",
        "shape_mismatch",
    ),
    "null layout and replica": ([probe()], [probe(layout=None, replica=None)], "PASS", None),
    "dtype": ([probe()], [probe(dtype="torch.bfloat16")], "FAIL", "dtype_mismatch"),
    "NaN on both": ([probe(NAN)], None, "FAIL", "non_finite"),
    "NaN behind a finite flag": ([probe()], [probe(values=list(NAN))], "FAIL", "non_finite"),
    "replicas": ([probe(replica={"replicas_equal": False})], [probe()], "FAIL", "replicas_differ"),
    "higher rank NaN": ([probe()], [probe(), probe(NAN, rank=1)], "FAIL", "non_finite"),
    "higher rank off": ([probe(), probe(FLIPPED, rank=1)], [probe()], "FAIL", "out_of_tolerance"),
    "rerun mends": ([probe()], [probe(FLIPPED), probe()], "PASS", None),
    "rerun breaks": ([probe()], [probe(), probe(FLIPPED)], "FAIL", "out_of_tolerance"),
    "one-sided tensor": ([probe()], [probe(), probe(ZERO, name="v")], "FAIL", "extra_tensor"),
    "ends early": ([probe(), probe(step=2)], [probe()], "FAIL", "missing_steps"),
    "lazy state": ([probe()], [probe(), optimizer_probe(step=1, m=summary(ZERO))], "PASS", None),
    "one-sided state": ([probe()], [probe(), optimizer_probe()], "FAIL", "extra_tensor"),
    "state drift": (
        [optimizer_probe()],
        [optimizer_probe(exp_avg=summary(FLIPPED))],
        "FAIL",
        "out_of_tolerance",
    ),
    "only empty optimizer rows": (
        [optimizer_probe() | {"optimizer_state": {}}],
        None,
        "BLOCKED",
        "nothing_compared",
    ),
}


@pytest.mark.parametrize("case", PAIRS)
def test_each_rule_on_a_pair_of_rows(tmp_path, case):
    baseline, candidate, *expected = PAIRS[case]
    assert outcome(compared(tmp_path, baseline, candidate or baseline, LOOSE)) == tuple(expected)


def test_a_failure_names_the_rank_and_the_element_and_the_bound_that_passes(tmp_path):
    rows = [probe(stage="model_before"), probe(), probe(OFF, rank=10)]
    report = compared(tmp_path, rows[:2], rows)

    [found] = report.findings
    assert (found.rank, found.stage) == (10, "backward")
    assert "element [3]  baseline 4  candidate 4.25" in found.details["first"]
    assert report.check("probes").last_agreed.probe == "model_before"
    assert "beyond both" in found.details["size"] and "--" not in found.details["passes"]

    rows[2] = probe([*OFF[:3], 4.01], rank=10)
    atol = float(compared(tmp_path, rows[:2], rows).findings[0].details["passes"].split()[1][:-1])
    assert compared(tmp_path, rows[:2], rows, atol=atol).verdict == "PASS"


def test_a_rerun_is_noted(tmp_path):
    assert "repeats 1 row" in compared(tmp_path, [probe()], [probe()] * 2).checks[0].notes[0]


@pytest.mark.parametrize(
    ("bounds", "changes", "verdict"),
    [
        (None, {}, "FAIL"),
        (None, {"layout": layout(placements=["Shard(0)"])}, "FAIL"),
        (LOOSE, {}, "PASS"),
        (None, {"ranks": 4}, "PASS"),
    ],
)
def test_a_permuted_summary_fails_only_where_hashes_can_tell(tmp_path, bounds, changes, verdict):
    report = compared(tmp_path, [BIG], [probe(PERMUTED, small=False, **changes)], bounds)

    assert report.verdict == verdict
    assert "summary-only" in report.checks[0].notes[0]


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ({"exp_avg": summary(FLIPPED)}, ("PASS", None)),
        ({"exp_avg": summary(NAN)}, ("FAIL", "non_finite")),
        ({"exp_avg": summary((1.0, 2.0))}, ("FAIL", "shape_mismatch")),
        ({"momentum": summary()}, ("FAIL", "extra_tensor")),
    ],
)
def test_across_topologies_only_the_bounds_on_states_are_waived(tmp_path, states, expected):
    sides = [probe(), optimizer_probe()], [probe(), optimizer_probe(**states)]
    assert outcome(compared(tmp_path, *sides, topology="cross")) == expected


def test_waived_states_alone_are_nothing_compared(tmp_path):
    report = compared(tmp_path, [optimizer_probe()], [optimizer_probe()], topology="cross")
    assert outcome(report) == ("BLOCKED", "nothing_compared")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ((3, 4), ("PASS", None)),
        ((2, 4), ("BLOCKED", "missing_steps")),
        ((2, 3), ("BLOCKED", "missing_steps")),
        ((4, 5), ("FAIL", "missing_steps")),
    ],
)
def test_a_resume_covers_the_rest_of_the_baseline(tmp_path, steps, expected):
    sides = ([probe(step=step) for step in side] for side in ((1, 2, 3, 4), steps))
    assert outcome(compared(tmp_path, *sides, resume=True)) == expected


@pytest.mark.parametrize(
    ("folder", "verdict"),
    [("prepare", "BLOCKED"), ("initialize", "BLOCKED"), ("cases/runtime", "PASS")],
)
def test_earlier_phases_never_stand_in_for_the_run(tmp_path, folder, verdict):
    write_probes(tmp_path / "c" / folder, [probe()])
    assert compared(tmp_path, [probe()], [], resume=True).verdict == verdict


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [
        ([probe(), probe(OFF, step=2)], "BLOCKED"),
        ([probe(OFF), probe(OFF, step=2)], "FAIL"),
        ([probe(), probe(NAN, step=2)], "FAIL"),
        ([probe(), probe((1.0, 2.0), step=2)], "FAIL"),
    ],
)
def test_other_inputs_explain_drift_from_their_step_on(tmp_path, rows, verdict):
    write_rows(tmp_path / "b/metrics.jsonl", [metric(1), metric(2)])
    write_rows(tmp_path / "c/metrics.jsonl", [metric(1), metric(2, inputs="other")])
    assert compared(tmp_path, [probe(), probe(step=2)], rows).verdict == verdict


def test_ignored_names_are_listed_and_cannot_be_all(tmp_path):
    sides = [probe(), probe(name="v")], [probe(OFF), probe(name="v"), probe(name="w2")]
    report = compared(tmp_path, *sides, ignore="w*")

    assert (report.verdict, report.checks[0].not_checked[0].name) == ("PASS", "w, w2")
    assert compared(tmp_path, *sides, ignore="*").verdict == "BLOCKED"


def test_a_cut_file_is_never_pass_and_half_a_row_is_blocked_at_its_line(tmp_path):
    rows = [probe(), optimizer_probe(), probe(step=2)]
    compared(tmp_path, rows, rows)
    file = tmp_path / "c/parameter_probes/rank0.jsonl"
    whole = file.read_bytes()
    for end in range(0, len(whole) - 1, 7):
        file.write_bytes(whole[:end])
        report = compare_probes(tmp_path / "b", tmp_path / "c")
        if end and b"\n" not in whole[end - 1 : end + 1]:
            assert (report.verdict, report.findings[0].line) == (
                "BLOCKED",
                whole[:end].count(b"\n") + 1,
            )
        assert report.verdict != "PASS"


def test_a_difference_outranks_damage(tmp_path):
    compared(tmp_path, [probe()], [probe(OFF)])
    with (tmp_path / "c/parameter_probes/rank0.jsonl").open("a") as file:
        file.write("[1]\n")
    report = compare_probes(tmp_path / "b", tmp_path / "c")
    assert [found.verdict for found in report.findings] == ["FAIL", "BLOCKED"]


tensors = st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 4)
runs = st.lists(st.tuples(tensors, tensors, st.booleans()), min_size=1, max_size=6)


def sides_of(run):
    return [
        [probe(row[side], step=i // 2, name=f"w{i % 2}", small=row[2]) for i, row in enumerate(run)]
        for side in (0, 1)
    ]


@given(run=runs)
def test_a_finite_run_equals_itself(tmp_path, run):
    rows, _ = sides_of(run)
    assert compared(tmp_path, rows, rows).verdict == "PASS"


@given(run=runs, bound=st.floats(0, 1e7), more=st.floats(0, 1e7))
def test_a_looser_bound_never_adds_a_finding(tmp_path, run, bound, more):
    failing = [
        {found.name for found in compared(tmp_path, *sides_of(run), atol=atol).findings}
        for atol in (bound, bound + more)
    ]
    assert failing[1] <= failing[0]


@given(run=runs, order=st.randoms(use_true_random=False))
def test_the_order_of_rows_changes_nothing(tmp_path, run, order):
    sides = sides_of(run)
    shuffled = [order.sample(rows, len(rows)) for rows in sides]
    one, other = (compared(tmp_path, *rows, rtol=0.5).checks[0] for rows in (sides, shuffled))
    assert (one.verdict, one.findings, one.tensors) == (
        other.verdict,
        other.findings,
        other.tensors,
    )


def test_a_continuation_with_no_shared_step_is_blocked(tmp_path):
    [found] = compared(tmp_path, [probe(step=1)], [probe(step=2)], resume=True).findings
    assert (found.verdict, found.code) == ("BLOCKED", "no_shared_step")
