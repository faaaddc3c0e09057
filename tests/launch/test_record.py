"""What `parity record` finds in a script, and what it says where it cannot tell."""

import json

import pytest

import parity_cli
from parity_cli import EvidenceError
from tests.launch.commands import LOOP, SHAPES, codes, place

pytestmark = pytest.mark.usefixtures("forked")


@pytest.fixture
def record(tmp_path):
    def record(command, name="run", **options):
        return parity_cli.record(tmp_path / name, command, **{"max_steps": 3, "seed": 0} | options)

    return record


def metrics(recorded):
    return [json.loads(row) for row in (recorded.path / "metrics.jsonl").read_text().splitlines()]


def test_it_finds_the_parts_of_a_loop(record):
    recorded = record(f"{LOOP} fp16 evaluate two-optimizers --micro 2")

    assert recorded.found == {
        "model": "model (Net)",
        "optimizer": "AdamW, AdamW",
        "data parallel": "one process",
        "batch": "tokens, labels",
        "loss scale": "GradScaler",
        "clipping": "clip_grad_norm_",
        "loss": "what backward is called on",
        "accumulation": "2 micro-batches",
    }
    for row, rate in zip(metrics(recorded), [0.01, 0.01, 0.005], strict=True):
        assert (row["lr"], row["input_identity"]["samples"]) == (rate, 8)
        assert 3 < row["loss"] < 4.5
        assert row["grad_norm_pre_clip"] > row["grad_norm_post_clip"] == pytest.approx(0.1, 1e-4)


def test_a_step_that_overflowed_counts(record):
    rows = metrics(record(f"{LOOP} fp16 overflow", max_steps=8))

    assert [bool(row.get("step_skipped")) for row in (rows[0], rows[-1])] == [True, False]


@pytest.mark.parametrize(
    ("command", "options", "found"),
    [
        (f"{SHAPES} parts", {}, "encoder (Linear), decoder (Linear)"),
        (f"{SHAPES} closure", {}, "model (Sequential)"),
        (f"{SHAPES} adversaries", {"model": "critic"}, "critic (Linear)"),
        (f"{SHAPES} adversaries", {"model": ["generator", "critic"]}, "generator (Linear), critic"),
        (f"{LOOP} by-hand --micro 2", {"accumulation": 2}, "model (Net)"),
    ],
    ids=["parts", "closure", "one of two", "two", "by hand"],
)
def test_loops_of_other_shapes(record, command, options, found):
    recorded = record(command, **options)
    report = parity_cli.compare(recorded.path, recorded.path)
    rows = map(
        json.loads, (recorded.path / "parameter_probes/rank0.jsonl").read_text().splitlines()
    )

    assert recorded.found["model"].startswith(found)
    assert (report.verdict, report.check("curves").compared) == ("PASS", 3)
    assert {row["step"] for row in rows if row["stage"] == "update" and row["l2"]} == {1, 2, 3}


def test_a_recurrent_state_is_not_data(record):
    runs = [record(f"{SHAPES} recurrent", str(n), control=n, max_steps=None) for n in (0, 1)]

    assert runs[0].steps == 6
    assert parity_cli.compare(*(run.path for run in runs), rtol=1e-3, atol=1e-5).verdict == "PASS"


@pytest.mark.parametrize(
    ("command", "options", "saw", "advice"),
    [
        (f"{SHAPES} adversaries", {}, "generator (Linear), critic (Linear)", "--model generator"),
        (f"{SHAPES} adversaries", {"model": "critik"}, "0 modules", "'critic'"),
        (f"{LOOP} by-hand", {}, "no torch optimizer", "--accumulation"),
        (f"{LOOP} by-hand --steps 2", {}, "no torch optimizer", "--accumulation"),
        (f"{SHAPES} twice", {"max_steps": 9}, "a second SGD", "--model"),
        (f"{SHAPES} idle", {}, "never trained", "Recorder"),
    ],
    ids=["two models", "misspelt", "no optimizer", "none at the end", "twice", "idle"],
)
def test_it_says_what_it_saw_and_what_settles_it(record, command, options, saw, advice):
    with pytest.raises(EvidenceError) as refusal:
        record(command, **options)

    assert saw in refusal.value.problem
    assert advice in refusal.value.next_step


def test_a_crashed_run_never_passes(record, tmp_path):
    with pytest.raises(EvidenceError, match="exit code 1 after 1 step"):
        record(f"{LOOP} crash")

    assert parity_cli.compare(tmp_path / "run", tmp_path / "run").verdict == "BLOCKED"


def test_it_defers_to_the_scripts_own_recorder(record, tmp_path):
    recorded = record(f"{SHAPES} own_recorder {tmp_path / 'own'}")

    assert [list(row["input_identity"]["fields"]) for row in metrics(recorded)] == [["own"]] * 3
    assert parity_cli.compare(recorded.path, tmp_path / "own").verdict == "PASS"


def test_other_masks_block_stored_recordings(record):
    whole = record(f"{LOOP} --dropout 0.1", "whole").path
    split = record(f"{LOOP} --dropout 0.1 --micro 2", "split", control=0).path
    other_rate = record(f"{LOOP} --dropout 0.3", "rate").path
    other_schedule = record(f"{LOOP} --dropout 0.1 --micro 2 --lr 0.1", "schedule").path
    report = parity_cli.compare(whole, split, rtol=1e-4, atol=1e-6)

    assert (report.verdict, codes(report)) == ("BLOCKED", {"masks_differ"})
    assert report.causes[0].code == "random_masks"
    assert place(parity_cli.compare(whole, other_rate)) == ("FAIL", 1, "forward", "drop")
    assert parity_cli.compare(whole, other_schedule).verdict == "FAIL"


def test_the_recorders_options_are_flags(parity, tmp_path):
    flags = ["--max-steps", 3, "--steps", "2:3", "--stages", "update", "--names", "head.*"]
    done = parity("record", tmp_path, *flags, "--", LOOP)
    rows = map(json.loads, (tmp_path / "parameter_probes/rank0.jsonl").read_text().splitlines())

    assert (done.code, done.err.splitlines()[-1]) == (
        0,
        f"parity: recorded 3 steps into {tmp_path}",
    )
    assert {(row["step"], row["stage"], row["name"][:4]) for row in rows} == {
        (2, "update", "head"),
        (3, "update", "head"),
    }
    assert parity("record", tmp_path, "--", LOOP).code == 2
    assert parity("record", tmp_path, "--overwrite", "--max-steps", 1, "--", LOOP).code == 0
    assert parity("record", tmp_path / "new", "--steps", "3:1", "--", LOOP).code == 2
