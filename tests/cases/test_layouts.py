import pytest

from parity_cli import compare, compare_checkpoints
from tests.cases.evidence import layout, without, write_case, write_event, write_json

SAVE, LOAD = "before_save_global_step_2", "after_load_global_step_2"
PLAIN = layout(ranks=1, mesh_dim_names=[], mesh_shape=[], placements=[], is_dtensor=False)


def ranks(count=2, **changes):
    return [{"model.w": layout((24,), count, **changes)} for _ in range(count)]


def with_rank(rank, count=2, **changes):
    layouts = ranks(count)
    layouts[rank] = ranks(count, **changes)[0]
    return layouts


def restored(folder, saved, loaded, **options):
    sides = write_event(folder / "b", SAVE, saved), write_event(folder / "c", LOAD, loaded)
    return compare_checkpoints(*sides, resume=True, **options)


def outcome(report):
    return report.verdict, *[(found.code, found.rank) for found in report.findings[:1]]


STAGES = [{f"model.stage{rank // 2}": layout()} for rank in range(4)]
SHAPELESS = [{"model.w": without(layout(), "global_shape")}] * 2
LOST = dict(enumerate(ranks(3)))
del LOST[1]
CASES = {
    "equal": (ranks(), ranks(), "PASS", "PASS"),
    "resharded": (ranks(2), ranks(3), "FAIL", "PASS"),
    "plain on more ranks": ([{"w": PLAIN}] * 2, [{"w": PLAIN}] * 3, "FAIL", "PASS"),
    "global shape": (ranks(), ranks(global_shape=[25]), "FAIL", "FAIL"),
    "one rank's global shape": (ranks(3), with_rank(2, 3, global_shape=[25]), "FAIL", "FAIL"),
    "local shape": (ranks(), with_rank(1, local_shape=[11]), "FAIL", "PASS"),
    "placements beyond rank 0": (ranks(), with_rank(1, placements=["Replicate()"]), "FAIL", "PASS"),
    "dtype": (ranks(), ranks(dtype="torch.bfloat16"), "FAIL", "FAIL"),
    "dtype of a new rank": (ranks(), with_rank(2, 3, dtype="torch.int8"), "FAIL", "FAIL"),
    "another spelling": (ranks(), ranks(placements=["Shard(0)"]), "PASS", "PASS"),
    "no tensors": ([{}], [{}], "BLOCKED", "BLOCKED"),
    "null tensors": ([None], [None], "BLOCKED", "BLOCKED"),
    "no global shape": (SHAPELESS, SHAPELESS, "BLOCKED", "BLOCKED"),
    "pipeline stages": (STAGES, STAGES, "PASS", "PASS"),
    "a shard is missing": (STAGES, [*STAGES[:3], {}], "FAIL", "FAIL"),
    "a stage's files are lost": (STAGES, dict(list(enumerate(STAGES))[2:]), "BLOCKED", "BLOCKED"),
    "a gap": (ranks(3), LOST, "BLOCKED", "BLOCKED"),
    "both lost the last rank": (ranks(3)[:2], ranks(3)[:2], "BLOCKED", "BLOCKED"),
    "not restored": ([{"w": PLAIN, "optimizer.m": PLAIN}], [{"w": PLAIN}], "FAIL", "FAIL"),
    "never saved": ([{"w": PLAIN}], [{"w": PLAIN, "model.v": PLAIN}], "FAIL", "FAIL"),
    "created by loading": ([{"w": PLAIN}], [{"w": PLAIN, "optimizer.m": PLAIN}], "PASS", "PASS"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_rule_on_the_same_and_across_topologies(tmp_path, case):
    saved, loaded, *verdicts = CASES[case]
    reports = (restored(tmp_path, saved, loaded, topology=tier) for tier in ("same", "cross"))
    assert [report.verdict for report in reports] == verdicts


def test_rank_ten_is_blamed_and_not_rank_two(tmp_path):
    report = restored(tmp_path, ranks(12), with_rank(10, 12, local_shape=[1]))
    assert outcome(report) == ("FAIL", ("layout_mismatch", 10))
    assert (report.findings[0].name, report.findings[0].step) == ("model.w", 2)


def test_a_lost_or_damaged_file_is_named(tmp_path):
    assert outcome(restored(tmp_path, ranks(3), LOST)) == ("BLOCKED", ("missing_rank", 1))
    damaged = tmp_path / f"c/checkpoint/{LOAD}_rank1.json"
    for content in ("", '{"tensor_layouts": {', "{}"):
        damaged.write_text(content)
        [found] = restored(tmp_path, ranks(3), LOST).findings
        assert (found.verdict, found.file) == ("BLOCKED", str(damaged))


@pytest.mark.parametrize(
    ("saves", "loads", "paired"),
    [
        (["_step_9", "_step_10", "_step_11"], ["_step_9", "_step_10"], "_step_10"),
        (["_step_9", "_step_10", "_best"], [""], "_step_10"),
        (["_step_9"], ["_step_10"], None),
        ([], [""], None),
        (["_step_9"], [], None),
    ],
)
def test_the_newest_load_pairs_with_its_save(tmp_path, saves, loads, paired):
    write_event(tmp_path / "b", "after_load_step_1", ranks())
    write_json(tmp_path / "c/checkpoint/coverage.json", {})
    for suffix in saves:
        write_event(tmp_path / "b", f"before_save{suffix}", ranks())
    for suffix in loads:
        write_event(tmp_path / "c", f"after_load{suffix}", ranks())
    [result] = compare_checkpoints(tmp_path / "b", tmp_path / "c", resume=True).checks

    expected = ("PASS", f"before_save{paired}") if paired else ("BLOCKED", None)
    assert (result.verdict, result.data.get("baseline_event")) == expected


def test_only_the_own_load_counts_and_the_save_may_be_the_warm_start(tmp_path):
    write_event(tmp_path / "b/initialize", SAVE, ranks())
    write_event(tmp_path / "c/prepare", LOAD, ranks())
    assert compare_checkpoints(tmp_path / "b", tmp_path / "c", resume=True).verdict == "BLOCKED"

    write_event(tmp_path / "c", LOAD, ranks())
    assert compare_checkpoints(tmp_path / "b", tmp_path / "c", resume=True).verdict == "PASS"


def test_without_resume_the_newest_shared_save_is_compared_or_else_the_load(tmp_path):
    restored(tmp_path, ranks(), ranks())
    assert compare_checkpoints(tmp_path / "b", tmp_path / "c").verdict == "PASS"

    write_event(tmp_path / "c", SAVE, ranks(global_shape=[25]))
    assert outcome(compare_checkpoints(tmp_path / "b", tmp_path / "c")) == (
        "FAIL",
        ("shape_mismatch", None),
    )


def test_compare_checks_and_requires_layouts_only_on_a_resume(tmp_path):
    sides = write_case(tmp_path / "b"), write_case(tmp_path / "c")
    assert compare(*sides, resume=True).check("checkpoints").verdict == "BLOCKED"

    restored(tmp_path, ranks(), ranks(global_shape=[25]))
    assert [compare(*sides, resume=resume).verdict for resume in (False, True)] == ["PASS", "FAIL"]
