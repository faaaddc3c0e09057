"""Which file of a directory is read, and which files count as curves at all."""

import json
import subprocess
import sys

import pytest

from parity_cli.model.errors import EvidenceError
from parity_cli.readers.curves import find_curves
from parity_cli.readers.stores.local import LocalLocation, MemoryLocation
from tests.formats.reading import FORMATS, points, read, write

(EVENTS,) = (file.read_bytes() for file in (FORMATS / "same/tensorboard").iterdir())
FIRST_LOSS = points(read(EVENTS))[1]
STATE = json.dumps({"log_history": [{"step": 1, "loss": FIRST_LOSS}]})
IN_ORDER = {
    "trainer_state.json": STATE,
    "metrics.csv": "step,loss\n1,2\n",
    "runs/today/events.out.tfevents.1": EVENTS,
    "wandb/run-1/run-a.wandb": (FORMATS / "same/run.wandb").read_bytes(),
    "mlruns/1/abc/metrics/loss": f"1700000000000 {FIRST_LOSS} 1\n",
    "checkpoint-10/trainer_state.json": STATE,
    "train.log": "iter 1: loss 2.0000, time 1.00ms\n",
}


@pytest.mark.parametrize("first", range(len(IN_ORDER)))
def test_the_order_of_preference(tmp_path, first):
    files = dict(list(IN_ORDER.items())[first:])
    label = read(write(tmp_path, files)).label

    assert str(tmp_path / next(iter(files))).startswith(label)
    assert label != str(tmp_path)


def test_the_newest_checkpoint_is_read_with_a_warning(tmp_path):
    write(tmp_path, {f"checkpoint-{step}/trainer_state.json": STATE for step in (9, 10)})

    assert "checkpoint-10/trainer_state.json; steps after" in read(tmp_path).notes[0]


def test_sources_of_different_kinds_in_different_folders_must_be_one_run(tmp_path):
    write(tmp_path, {"a/trainer_state.json": STATE, "b/metrics.csv": "step,loss\n1,99\n2,98\n"})

    with pytest.raises(EvidenceError, match=r"2 runs: a/trainer_state\.json, b/metrics\.csv"):
        read(tmp_path)
    assert points(read(tmp_path, run="b")) == {1: 99, 2: 98}


@pytest.mark.parametrize(("saved_at", "named"), [(1, False), (2, True)])
def test_a_checkpoint_beyond_the_state_that_was_read_is_named(tmp_path, saved_at, named):
    later = f"checkpoint-{saved_at}/trainer_state.json"
    write(tmp_path, {"trainer_state.json": STATE, later: STATE})

    assert (later in " ".join(read(tmp_path).notes)) == named


def test_several_runs_are_listed_until_one_is_chosen(tmp_path):
    write(tmp_path, {f"logs/version_{n}/metrics.csv": f"step,loss\n1,{n}\n" for n in (1, 10)})

    with pytest.raises(EvidenceError, match=r"2 runs: logs/version_1/.*version_10") as caught:
        read(tmp_path)
    assert "--run" in caught.value.next_step
    assert points(read(tmp_path, run="version_1")) == {1: 1}
    with pytest.raises(EvidenceError, match="has no run 'other'"):
        read(tmp_path, run="other")


def test_a_damaged_file_is_not_passed_over_for_the_next(tmp_path):
    write(tmp_path, {"trainer_state.json": "{", "metrics.csv": IN_ORDER["metrics.csv"]})

    with pytest.raises(EvidenceError, match="not valid JSON"):
        read(tmp_path)


def test_a_pattern_finds_its_log_in_a_directory(tmp_path):
    write(tmp_path, {"build.log": "compiling\n", "logs/train.out": "L=2.5\n"})

    assert points(read(tmp_path, pattern=r"L=(?P<loss>\S+)")) == {1: 2.5}


def test_other_evidence_is_not_taken_for_curves(tmp_path):
    files = {
        "prepare/metrics.csv": IN_ORDER["metrics.csv"],
        "performance.jsonl": '{"step": 1, "step_time_seconds": 1}\n' * 2,
        "eval/events.out.tfevents.1": EVENTS,
        "notes.txt": "the loss looked fine\n",
    }

    assert find_curves(LocalLocation(write(tmp_path, files))) == []


@pytest.mark.parametrize(
    "content",
    [
        b'{"lr": 0.1, "steps": 100, "loss": "mse"}',
        b'{\n "steps": 100,\n "loss_weights": [0.5, 0.5]\n}\n',
        b"lr: 0.1\nbetas: [0.9, 0.95]\nsteps: 100\n",
        b'[training]\nlr_groups = ["a", "b", "c"]\nshape = [1, 2, 3]\n',
        (FORMATS / "trainer/a/model.safetensors").read_bytes(),
        (FORMATS / "trainer/a/training_args.bin").read_bytes(),
        (FORMATS / "trainer/a/config.json").read_bytes(),
    ],
    ids=range(7),
)
def test_configs_and_weights_are_not_curves(content):
    assert find_curves(MemoryLocation("input", content)) == []


def test_finding_curves_imports_no_numpy():
    code = "import sys, parity_cli.readers.curves; sys.exit('numpy' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
