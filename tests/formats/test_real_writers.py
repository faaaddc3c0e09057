"""One run, logged by the real writers, through the command line."""

import gzip
import itertools
import json
import shutil

import pytest

from tests.command import run_process
from tests.formats.reading import FORMATS, curve, points, read

SOURCES = ["tensorboard", "tensorboard_v2", "run.wandb", "mlflow", "lightning.csv", "rows.jsonl"]
PAIRS = list(itertools.product(SOURCES, repeat=2))
SAME, FAULTY, TRAINER = FORMATS / "same", FORMATS / "faulty", FORMATS / "trainer"


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_gives_the_values_that_were_logged(name):
    rows = [json.loads(line) for line in (SAME / "rows.jsonl").read_text().splitlines()]
    found = read(SAME / name)

    assert found.roles == {"loss": "train/loss", "grad_norm": "train/grad_norm", "lr": "lr"}
    assert points(found) == {row["step"]: row["train/loss"] for row in rows}
    assert list(points(found, "val/loss")) == [8, 16, 24]
    assert not found.problems


@pytest.mark.parametrize(("baseline", "candidate"), PAIRS)
def test_a_run_passes_against_itself_in_any_format(parity, baseline, candidate):
    report = parity("compare-curves", SAME / baseline, SAME / candidate, "--json", "-").json

    assert report["verdict"] == "PASS"
    assert report["checks"][0]["compared"] >= 24


@pytest.mark.parametrize(("baseline", "candidate"), PAIRS)
def test_a_fault_fails_at_its_step_in_any_format(parity, baseline, candidate):
    report = parity("compare-curves", SAME / baseline, FAULTY / candidate, "--json", "-").json

    assert (report["verdict"], report["first_divergence"]["step"]) == ("FAIL", 13)


@pytest.mark.parametrize("candidate", ["b", "b/runs", "b/checkpoint-12", "b.log"])
def test_a_trainer_run_passes_against_each_record_of_its_twin(parity, candidate):
    assert parity("compare-curves", TRAINER / "a", TRAINER / candidate).code == 0


@pytest.mark.parametrize("source", ["a", "a/runs", "a.log"])
def test_the_trainers_loss_is_an_interval_mean_and_never_its_run_average(source):
    found = read(TRAINER / source)

    assert (len(curve(found).steps), curve(found).interval_mean) == (6, True)
    assert not curve(found, "grad_norm").interval_mean


@pytest.mark.parametrize("name", ["tensorboard/events*", "*.wandb", "*.csv", "mlflow/*/train/loss"])
def test_gzipped_content_is_known_without_its_name(name):
    (file,) = SAME.glob(name)

    assert points(read(gzip.compress(file.read_bytes()))) == points(read(SAME / "rows.jsonl"))


@pytest.mark.parametrize("name", ["tensorboard/events*", "*.wandb", "*.csv", "*.jsonl"])
def test_a_truncated_file_is_blocked_with_the_position(parity, tmp_path, name):
    (file,) = SAME.glob(name)
    cut = shutil.copy(file, tmp_path)
    with open(cut, "r+b") as stream:
        stream.truncate(file.stat().st_size - 25)

    done = parity("compare-curves", file, cut)

    assert done.code == 3
    assert "at byte" in done.out or ", line " in done.out


def test_a_side_can_come_from_standard_input():
    with (FAULTY / "run.wandb").open("rb") as stream:
        done = run_process("compare-curves", SAME / "mlflow", "-", "--json", "-", stdin=stream)

    assert (done.code, done.json["first_divergence"]["step"]) == (1, 13)
