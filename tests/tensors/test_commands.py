"""Files and folders, through the commands."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

W = np.arange(12, dtype="f4").reshape(3, 4)


def write(root, files):
    for path, tensors in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if path.endswith(".npz"):
            np.savez(root / path, **tensors)
        else:
            save_file(tensors, root / path)


@pytest.fixture
def run(parity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(command, files, *arguments):
        write(tmp_path, files)
        return parity(command, *arguments, "--json", "-").json

    return compare


def verdicts(report):
    return {check["name"]: check["verdict"] for check in report["checks"]}


def skipped(report):
    return [item["name"] for check in report["checks"] for item in check["not_checked"]]


@pytest.mark.parametrize("command", ["compare", "compare-tensors", "compare-checkpoints"])
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_two_files_are_compared_once_by_every_command(run, command, suffix):
    changed = W.copy()
    changed[2, 1] = 10
    report = run(
        command, {"a.npz": {"w": W}, f"b.{suffix}": {"w": changed}}, "a.npz", f"b.{suffix}"
    )
    (check,) = report["checks"]
    assert (report["verdict"], report["first_divergence"]["name"]) == ("FAIL", "w")
    assert (check["tensors"][0]["max_abs"], check["tensors"][0]["worst_index"]) == (1, [2, 1])


def test_weights_pair_across_names_and_other_files_by_name(run):
    files = {
        "a/model.safetensors": {"w": W},
        "b/weights.safetensors": {"w": W},
        "a/taps.npz": {"x": W},
        "b/taps.safetensors": {"x": W + 1},
        "a/checkpoint-5/model.safetensors": {"w": W},
        "b/checkpoint-5/model.safetensors": {"w": W + 1},
    }
    report = run("compare", files, "a", "b")
    assert verdicts(report) == {"checkpoints": "PASS", "tensors": "FAIL"}
    assert skipped(report) == ["checkpoint-5"]
    assert verdicts(run("compare", {}, "a", "b", "--values"))["checkpoints"] == "FAIL"
    assert run("compare-checkpoints", {}, "a", "b")["verdict"] == "FAIL"
    assert run("compare-checkpoints", {}, "a", "b", "--ignore", "taps.*")["verdict"] == "PASS"
    against_file = run("compare", {}, "a", "b/weights.safetensors")
    assert against_file["verdict"] == "PASS" and "taps.npz" in skipped(against_file)


@pytest.mark.parametrize("command", ["compare", "compare-tensors"])
@pytest.mark.parametrize("also", [[], ["b/step1.npz"]])
def test_a_step_on_one_side_only_is_blocked(run, command, also):
    files = {name: {"w": W} for name in ("a/step1.npz", "b/step2.npz", *also)}
    assert run(command, files, "a", "b")["verdict"] == "BLOCKED"


@pytest.mark.parametrize("flags", [["--resume"], ["--steps", "2:"]])
def test_earlier_steps_can_be_left_out(run, flags):
    files = {name: {"w": W} for name in ("a/step1.npz", "a/step2.npz", "b/step2.npz")}
    report = run("compare-tensors", files, "a", "b", *flags)
    assert (report["verdict"], skipped(report)) == ("PASS", ["step1.npz"])
    later = run("compare-tensors", {"a/step3.npz": {"w": W}}, "a", "b", *flags)
    assert later["verdict"] == "BLOCKED"


def test_steps_are_in_order_of_time_and_weights_come_last(run):
    files = {}
    for side, gap in (("a", 0), ("b", 1)):
        files[f"{side}/model.safetensors"] = {"w": W + gap}
        files[f"{side}/step10.npz"] = {"act/x": W + gap, "grad/x.weight": W + gap}
        files[f"{side}/step2.npz"] = {"act/x": W, "grad/x.weight": W + gap}
    first = run("compare", files, "a", "b")["first_divergence"]
    assert (first["step"], first["stage"], first["name"]) == (2, "backward", "grad/x.weight")


def test_checkpoints_with_no_shared_name_fail_with_the_rename(run):
    files = {"a.safetensors": {"w": W}, "b.safetensors": {"model.w": W}}
    report = run("compare-checkpoints", files, *files)
    assert report["verdict"] == "FAIL"
    assert "--rename" in report["checks"][0]["findings"][0]["details"]["next"]


def test_a_lost_shard_is_blocked_and_the_rest_is_still_judged(run, tmp_path):
    write(tmp_path, {"a.npz": {"x": W, "y": W}, "b/one.safetensors": {"x": W}})
    index = {"weight_map": {"x": "one.safetensors", "y": "two.safetensors"}}
    (tmp_path / "b/model.safetensors.index.json").write_text(json.dumps(index))
    (check,) = run("compare-checkpoints", {}, "a.npz", "b")["checks"]
    assert (check["verdict"], check["compared"]) == ("BLOCKED", 1)
    assert ["two.safetensors" in found["message"] for found in check["findings"]] == [True]
    failed = run("compare-checkpoints", {"b/one.safetensors": {"x": W + 1}}, "a.npz", "b")
    assert [found["verdict"] for found in failed["checks"][0]["findings"]] == ["FAIL", "BLOCKED"]


@pytest.mark.parametrize("command", ["compare-tensors", "compare-checkpoints"])
def test_a_file_of_another_kind_is_blocked_by_name(run, tmp_path, command):
    (tmp_path / "notes.txt").write_text("not tensors")
    report = run(command, {"a.npz": {"w": W}}, "a.npz", "notes.txt")
    assert report["verdict"] == "BLOCKED"
    assert report["checks"][0]["findings"][0]["file"] == "notes.txt"


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_dropped_tied_weight_is_resolved(run, tmp_path, recorded, tied):
    import torch

    embed = torch.from_numpy(W)
    torch.save({"embed": embed, "head": embed if tied else embed + 1}, tmp_path / "a.pt")
    save_file({"embed": W}, tmp_path / "b.safetensors", {"head": "embed"} if recorded else None)
    for sides in (("a.pt", "b.safetensors"), ("b.safetensors", "a.pt")):
        (check,) = run("compare-checkpoints", {}, *sides)["checks"]
        assert check["verdict"] == ("PASS" if tied else "FAIL")
        assert "head" in (check["notes"][0] if tied else check["findings"][0]["name"])


def test_a_weight_that_both_sides_tie_is_compared_once(run, tmp_path):
    save_file({"embed": W}, tmp_path / "a.safetensors", {"head": "embed"})
    (check,) = run("compare-checkpoints", {}, "a.safetensors", "a.safetensors")["checks"]
    assert [row["name"] for row in check["tensors"]] == ["embed"]


def test_inspect_lists_tensors(run):
    found = run("inspect", {"a/model.safetensors": {"w": W}, "a/taps.npz": {"x": W}}, "a")
    described = {"shape": [3, 4], "dtype": "float32"}
    assert found["tensors"] == {"w": described, "taps.npz:x": described}


def test_comparing_imports_no_torch(tmp_path):
    write(tmp_path, {"a.safetensors": {"w": W}})
    script = (
        "import sys, parity_cli; report = parity_cli.compare('a.safetensors', 'a.safetensors');"
        "print(report.verdict, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "PASS False\n"


def both(path, gap=0):
    return {f"a/{path}": {"w": W}, f"b/{path}": {"w": W + gap}}


@pytest.mark.parametrize("command", ["compare", "compare-checkpoints"])
@pytest.mark.parametrize("part", ["2_Dense", "rank1", "unet", "text_encoder/base"])
def test_the_weights_of_a_component_or_rank_belong_to_the_model(run, command, part):
    files = both("model.safetensors") | {f"a/{part}/model.safetensors": {"w": W}}
    assert run(command, files, "a", "b")["verdict"] == "BLOCKED"
    for gap, verdict in ((0, "PASS"), (1, "FAIL")):
        files = {f"b/{part}/weights.safetensors": {"w": W + gap}}
        assert verdicts(run(command, files, "a", "b")) == {"checkpoints": verdict}
    for glob in (part, f"{part}/*"):
        assert run(command, {}, "a", "b", "--ignore", glob)["verdict"] == "PASS"


@pytest.mark.parametrize("folder", ["step_5", "epoch-1", "best_model", "final", "saves/500"])
def test_weights_of_another_time_are_listed(run, folder):
    files = both("model.safetensors") | both(f"{folder}/model.safetensors", 1)
    report = run("compare", files, "a", "b")
    assert (report["verdict"], skipped(report)) == ("PASS", [folder])


def test_folders_of_nothing_but_checkpoints_are_compared_in_order_of_time(run, tmp_path):
    files = both("iter_2/mp_rank_00/state.safetensors") | both("iter_2/mp_rank_01/s.safetensors")
    assert run("compare-checkpoints", files, "a", "b")["checks"][0]["compared"] == 2
    assert run("compare", {}, "a", "b", "--only", "checkpoints")["verdict"] == "PASS"
    files = both("iter_10/mp_rank_00/s.safetensors", 1) | both("iter_9/mp_rank_01/s.safetensors", 1)
    assert run("compare-checkpoints", files, "a", "b")["first_divergence"]["step"] == 9
    assert run("compare", {}, "a", "b")["first_divergence"]["step"] == 9
    for side in "ab":
        (tmp_path / side / "metrics.csv").write_text("step,loss\n1,2.0\n2,1.0\n")
    reasons = {item["name"]: item["reason"] for item in run("compare", {}, "a", "b")["not_checked"]}
    assert "--values" in reasons["checkpoints"] and "iter_10" in reasons["checkpoints"]


@pytest.mark.parametrize("command", ["compare", "compare-checkpoints", "compare-tensors"])
def test_values_reaches_a_checkpoint_within_a_checkpoint(run, command):
    files = both("model.safetensors") | both("checkpoint-2/model.safetensors")
    files |= both("checkpoint-2/global_step2/optim.safetensors", 1)
    assert run(command, files, "a", "b", "--values")["verdict"] == "FAIL"
    assert run(command, {}, "a", "b", "--values", "--ignore", "*/optim.*")["verdict"] == "PASS"


def test_with_values_a_checkpoint_on_one_side_only_is_blocked(run):
    files = both("checkpoint-4/model.safetensors")
    files |= {"a/checkpoint-2/model.safetensors": {"w": W}}
    files |= {"b/resume_checkpoint/model.safetensors": {"w": W}}
    command = ("compare-checkpoints", files, "a", "b", "--values")
    (finding,) = run(*command)["checks"][0]["findings"]
    assert finding["verdict"] == "BLOCKED" and "checkpoint-2" in finding["message"]
    for flags in (["--resume"], ["--steps", "4:"], ["--ignore", "checkpoint-2"]):
        report = run(*command, *flags)
        assert report["verdict"] == "PASS"
        assert sorted(skipped(report)) == ["checkpoint-2", "resume_checkpoint"]


@pytest.mark.parametrize(("first", "second"), [("state.0", "state.1"), ("optimizer", "ema")])
def test_only_a_format_suffix_may_differ_between_paired_files(run, first, second):
    files = both("model.safetensors") | {f"a/{first}": {"w": W}, f"b/{second}": {"w": W}}
    assert run("compare-checkpoints", files, "a", "b")["verdict"] == "BLOCKED"


def test_shards_may_be_counted_from_zero(run):
    files = {f"a/model-0000{n}-of-00001.safetensors": {f"w{n}": W} for n in range(2)}
    files["b.safetensors"] = {"w0": W, "w1": W}
    assert run("compare-checkpoints", files, "a", "b.safetensors")["verdict"] == "PASS"


def test_a_row_omits_what_is_not_set_but_for_the_main_figures(run, parity, tmp_path):
    files = {"a.npz": {"w": W, "shape": W, "empty": W[:0]}}
    files["b.npz"] = files["a.npz"] | {"shape": W.T}
    report = run("compare-tensors", files, *files)
    rows = report["checks"][0]["tensors"]
    assert all({"name", "max_abs", "rel_l2", "pcc"} <= set(row) for row in rows)
    nulls = [{key for key, value in row.items() if value is None} for row in rows]
    assert nulls == [set(), {"max_abs", "rel_l2", "pcc"}, {"pcc"}]
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert parity("report", "report.json", "--json", "-").json == report


def test_a_tied_name_that_only_one_side_knows_is_listed(run, tmp_path):
    save_file({"embed": W}, tmp_path / "a.safetensors", metadata={"head": "embed"})
    files = {"b.safetensors": {"embed": W}}
    report = run("compare-checkpoints", files, "a.safetensors", *files)
    assert (report["verdict"], skipped(report)) == ("PASS", ["head"])
