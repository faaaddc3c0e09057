"""A run owes all of itself, whichever command reads it and however its files are laid out."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import parity_cli
from tests.cases.evidence import metric, probe, write_json, write_probes, write_rows

STEPS = range(1, 21)


def table(file, header, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows), ""]))
    return file


def log(file, steps):
    return table(file, "step,loss", [(step, 1 / (step + 3)) for step in steps])


def rerun(folder, seed, steps=STEPS, status="complete"):
    rows = [metric(s) | {"loss": 2 + 1e-5 * seed * math.cos(s * (seed + 1))} for s in steps]
    write_rows(folder / "metrics.jsonl", rows)
    write_json(folder / "recording.json", {"format_version": 1, "status": status, "last_step": 20})
    return folder


@pytest.mark.parametrize("fault", [{"status": "running"}, {"steps": STEPS[:15]}])
def test_a_run_that_is_not_whole_is_no_control_seed_or_snapshot(tmp_path, fault):
    a, b, c, d = (rerun(tmp_path / str(seed), seed) for seed in range(4))
    broken = rerun(tmp_path / "broken", 4, **fault)
    controls = parity_cli.calibrate(a, [c, broken]).controls
    assert [bool(control.rejected) for control in controls] == [False, True]
    assert parity_cli.compare(a, b, envelope=True, control=[c, d]).passed
    assert parity_cli.compare(a, b, envelope=True, control=[c, broken]).verdict == "BLOCKED"
    with pytest.raises(parity_cli.EvidenceError):
        parity_cli.snapshot(broken)


def test_demands_hold_under_an_envelope(tmp_path):
    a, b, *seeds = (rerun(tmp_path / str(seed), seed) for seed in range(4))
    policies = {"curves": {"metrics": ["acc"]}}, {"configs": {"invariants": ["seed"]}}
    for demand in ({"run": "other"}, *({"policy": policy} for policy in policies)):
        assert parity_cli.compare(a, b, envelope=True, control=seeds, **demand).verdict == "BLOCKED"
    with pytest.raises(parity_cli.UsageError, match="--gates"):
        parity_cli.compare(a, b, envelope=True, control=seeds, gates="gates.json")


@pytest.mark.parametrize("in_folders", [False, True])
def test_ranks_pair_under_a_rename_and_an_offset(tmp_path, in_folders):
    def ranks(side, key, first):
        rows = [(s + first, rank, rank + 1 / s, rank + s) for s in STEPS for rank in (0, 1)]
        if not in_folders:
            return table(tmp_path / f"{side}.csv", f"step,rank,loss,{key}", rows)
        for rank in (0, 1):
            own = [(row[0], *row[2:]) for row in rows if row[1] == rank]
            table(tmp_path / side / f"rank{rank}/metrics.csv", f"step,loss,{key}", own)
        return tmp_path / side

    a, options = ranks("a", "acc", 1), {"rename": "top1=acc", "metric": "acc", "step_offset": 1}
    assert parity_cli.compare_curves(a, ranks("b", "top1", 0), **options).passed
    assert parity_cli.compare_curves(a, ranks("c", "top1", 1), **options).verdict == "FAIL"


@pytest.mark.parametrize("offset", [2, -2])
def test_an_offset_crosses_the_padding_of_file_names(tmp_path, offset):
    for side, moved in (("a", 0), ("b", offset)):
        (tmp_path / side).mkdir()
        for step in range(997, 1003):
            save_file(
                {"x": np.array([step])}, tmp_path / side / f"step_{step - moved:04}.safetensors"
            )
    assert parity_cli.compare_tensors(tmp_path / "a", tmp_path / "b", step_offset=offset).passed


@pytest.mark.parametrize(
    ("steps", "verdict"), [([1, 100], "BLOCKED"), (range(20, 101, 20), "PASS")]
)
def test_a_few_values_do_not_vouch_for_a_long_log(tmp_path, steps, verdict):
    sides = log(tmp_path / "a.csv", range(1, 101)), log(tmp_path / "b.csv", steps)
    assert parity_cli.compare_curves(*sides).verdict == verdict


@pytest.mark.parametrize(("reached", "verdict"), [(103, "BLOCKED"), (109, "PASS")])
def test_a_trainer_that_stopped_does_not_pass_against_a_finished_log(tmp_path, reached, verdict):
    steps = range(10, 101, 10)
    history = [{"step": step, "loss": 1 / (step + 3)} for step in steps]
    state = {"global_step": reached, "max_steps": 109, "log_history": history}
    sides = log(tmp_path / "a.csv", steps), write_json(tmp_path / "trainer_state.json", state)
    assert parity_cli.compare_curves(*sides).verdict == verdict


@pytest.mark.parametrize(("logged", "verdict"), [(STEPS[:15], "BLOCKED"), (STEPS[4::5], "PASS")])
def test_an_empty_cell_of_a_chosen_scalar_may_be_nan(tmp_path, logged, verdict):
    rows = [(step, 1 / step, 0.5 if step in logged else "") for step in STEPS]
    sides = [table(tmp_path / name, "step,loss,acc", rows) for name in ("a.csv", "b.csv")]
    assert parity_cli.compare_curves(*sides, metric="acc").verdict == verdict


@pytest.mark.parametrize(("first", "verdict"), [("a", "PASS"), ("c", "BLOCKED")])
def test_every_input_hash_of_a_step_counts_in_a_csv(tmp_path, first, verdict):
    header = "step,loss,grad_norm_pre_clip,lr,global_input_sha256"
    sides = [
        table(tmp_path / f"{n}.csv", header, [(s, 2, 1, 1, h * 64) for s in STEPS for h in hashes])
        for n, hashes in enumerate(("ab", first + "b"))
    ]
    assert parity_cli.compare_curves(*sides).verdict == verdict


@pytest.mark.parametrize(("again", "verdict"), [([1], "BLOCKED"), ([2, 3], "PASS")])
def test_old_probes_do_not_fill_in_for_a_rerun_that_died(tmp_path, again, verdict):
    for side, more in (("a", []), ("b", again)):
        write_probes(tmp_path / side, [probe(step=step) for step in (1, 2, 3, *more)])
    assert parity_cli.compare_probes(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize(("ranks", "verdict"), [((0, 1, 3), "BLOCKED"), ((0, 2), "PASS")])
def test_a_rank_that_both_sides_lost_leaves_a_gap(tmp_path, ranks, verdict):
    for side in "ab":
        write_probes(tmp_path / side, [probe(rank=rank) for rank in ranks])
    assert parity_cli.compare_probes(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize(("first", "verdict"), [(11, "PASS"), (13, "BLOCKED")])
def test_a_config_tells_which_steps_a_resumed_run_owes(tmp_path, first, verdict):
    for side, start, loaded in (("a", 1, None), ("b", first, "a/checkpoint-10")):
        log(tmp_path / side / "metrics.csv", range(start, 21))
        write_json(tmp_path / side / "config.json", {"lr": 1, "resume_from_checkpoint": loaded})
    assert parity_cli.compare(tmp_path / "a", tmp_path / "b", resume=True).verdict == verdict
