import shutil
import subprocess
import sys

import pytest

from parity_cli import compare_ops, inspect
from tests.command import ROOT


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.ops.ranks", str(folder)]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("scenario", ["sum", "exchange", "ddp", "fsdp", "tp"])
def test_the_same_distributed_step_passes(runs, scenario):
    report = compare_ops(runs / f"{scenario}-a", runs / f"{scenario}-b")

    assert report.verdict == "PASS", report.findings


def test_a_wrong_collective_is_located_on_each_rank(runs):
    report = compare_ops(runs / "sum-a", runs / "max")

    found = [(f.rank, f.code, f.stage, f.name) for f in report.findings]
    assert found == [(rank, "output_differs", "reduction", "c10d::allreduce_") for rank in (0, 1)]
    assert report.findings[1].message.endswith("on rank 1")
    assert "reduce_op=MAX" in report.findings[0].details["call"]


def test_a_fault_on_one_rank_comes_before_the_collective_that_spreads_it(runs):
    report = compare_ops(runs / "sum-a", runs / "one-rank")

    found = [(f.rank, f.name) for f in report.findings]
    assert found == [(1, "blocks.1/aten::mul.Tensor"), (0, "c10d::allreduce_")]


def test_placements_and_redistributions_are_recorded(runs):
    tree = inspect(runs / "tp-a")["ops"][1]["tree"]

    texts = {
        kind: [line["text"] for line in tree if line["kind"] == kind]
        for kind in ("subclass", "redistribute", "collective")
    }
    assert any("float32[8,8] S(1)" in text for text in texts["subclass"])
    assert any("P(sum) -> R" in text for text in texts["redistribute"])
    assert any("all_reduce" in text for text in texts["collective"])


def test_a_missing_rank_blocks_unless_the_policy_chooses_ranks(runs, tmp_path):
    shutil.copytree(runs / "sum-b", tmp_path, dirs_exist_ok=True)
    (tmp_path / "ops/rank1.jsonl").unlink()

    for baseline in (runs / "sum-a", tmp_path):
        assert {found.code for found in compare_ops(baseline, tmp_path).findings} == {
            "missing_rank"
        }
    chosen = compare_ops(runs / "sum-a", tmp_path, policy={"ops": {"ranks": [0]}}).check("ops")
    assert (chosen.verdict, chosen.not_checked[-1].name) == ("PASS", "rank 1")
