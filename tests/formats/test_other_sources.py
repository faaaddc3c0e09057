"""Markdown, closing messages, summary rows, other names for the step, and MLflow's SQLite store."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from parity_cli.model.errors import EvidenceError
from tests.formats.reading import curve, points, read, write

POINTS = {1: 4.812, 2: 4.377, 3: 4.051, 4: 3.794}


def rows(form):
    return "".join(form.format(step, loss) + "\n" for step, loss in POINTS.items())


CSV = "step,loss,lr\n" + rows("{},{},0.1")
JSONL = rows('{{"step": {}, "loss": {}}}')
MARKDOWN = "| step | loss |\n|---:|:-:|\n" + rows("| {} | {} |")


@pytest.mark.parametrize(
    "text",
    [
        MARKDOWN,
        "Here is my run:\n\n" + MARKDOWN + "\nAny idea, 2 days later?\n",
        "**Step** | `loss`\n--- | ---\n" + rows("{} | **{}**"),
        "+---+---+\n| step | loss |\n+===+===+\n" + rows("| {} | {} |") + "+---+---+\n",
        "┏━━┳━━┓\n┃ step ┃ loss ┃\n┡━━╇━━┩\n" + rows("│ {} │ {} │") + "└──┴──┘\n",
        "step  loss\n----  -----\n" + rows("{}  {}") + "All done\n",
        CSV + "Training finished.\n",
        CSV + "Done, saved to out/\nBye",
        CSV + "mean,4.2585,0.1\n",
        JSONL + "Training finished.\n",
        JSONL + '{"step": "final", "loss": 4.2585}\n',
        JSONL + '{"loss": 4.2585, "total_seconds": 12}\n',
        JSONL + '{"global_step": 4, "log_history": [{"loss": 4.812, "step": 1}]}\n',
        rows('{{"global_step/max_steps": "{}/4", "loss": {}}}'),
        "train/loss,time/total_timesteps\n" + rows("{1},{0}"),
        "batch,loss\n" + rows("{},{}"),
    ],
)
def test_the_same_points_however_the_table_is_dressed(text):
    found = read(text)

    assert (points(found), curve(found).has_steps, found.problems) == (POINTS, True, [])


@pytest.mark.parametrize(
    "text",
    [
        CSV + "5,3.6",
        CSV + "5\nTraining finished.\n",
        CSV + "Killed\n5,3.602,0.1\n",
        CSV + "mean,nan,0.1\n",
        CSV + "five,3.602,0.1\n",
        "run,step,loss\n" + rows("first try,{},{}") + "first t",
        MARKDOWN + "| 5 | 3.6",
        JSONL + '{"step": 5, "loss": 3.',
        JSONL + '{"step": 5, "loss": 3.\nTraining finished.\n',
        JSONL + "602}\n",
        JSONL + '{"loss": 3.602}\n',
        JSONL + '{"loss": 3.602, "at": 5}\n{"loss": 3.448, "at": 6}\n',
        JSONL + 'Killed\n{"step": 5, "loss": 3.602}\n',
    ],
)
def test_a_cut_or_damaged_table_is_still_reported(text):
    assert read(text).problems


def test_captured_output_may_have_messages_among_its_rows(tmp_path):
    text = JSONL.replace("\n", "\nsaving\n", 1)
    found = read(write(tmp_path, {"train.log": text}) / "train.log")

    assert (points(found), found.problems) == (POINTS, [])


def test_a_batch_size_is_no_step():
    assert not curve(read("batch,loss\n" + rows("32,{1}"))).has_steps


def store(path, runs, journal="delete"):
    """With the columns that parity reads of MLflow's schema."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"PRAGMA journal_mode = {journal}")
        database.execute("CREATE TABLE runs (run_uuid, name, start_time, lifecycle_stage)")
        database.execute("CREATE TABLE metrics (key, value, timestamp, run_uuid, step, is_nan)")
        for number, (name, stage, losses) in enumerate(runs):
            uuid = f"{number:032}"
            database.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", (uuid, name, number, stage))
            for step, loss in reversed(losses.items()):
                point = (loss or 0, step, uuid, step, loss is None)
                database.execute("INSERT INTO metrics VALUES ('loss', ?, ?, ?, ?, ?)", point)
    return path


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_mlflow_store_is_read_and_left_as_it_was(tmp_path, journal):
    runs = [("old", "deleted", {1: 9.0}), ("new", "active", POINTS)]
    file = store(tmp_path / "mlflow.db", runs, journal)
    before = file.read_bytes()

    assert points(read(file)) == points(read(tmp_path)) == points(read(before)) == POINTS
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], before)


def test_mlflows_stand_ins_for_nan_and_infinity(tmp_path):
    file = store(tmp_path / "a.db", [("a", "active", {1: None, 2: sys.float_info.max})])

    assert json.dumps(points(read(file))) == '{"1": NaN, "2": Infinity}'


def test_one_of_several_mlflow_runs_must_be_chosen(tmp_path):
    runs = [("a", "active", POINTS), ("b", "active", {1: 9.0}), ("died", "active", {})]
    file = store(tmp_path / "mlflow.db", runs)

    assert points(read(file, run="a")) == points(read(file, run="0" * 32)) == POINTS
    with pytest.raises(EvidenceError, match="3 runs: a, b"):
        read(file)
    with pytest.raises(EvidenceError, match="holds no scalars"):
        read(file, run="died")


def test_a_cut_store_and_a_view_are_refused(tmp_path):
    file = store(tmp_path / "mlflow.db", [("a", "active", POINTS)])
    with pytest.raises(EvidenceError, match="not a readable MLflow store"):
        read(file.read_bytes()[:5000])

    with closing(sqlite3.connect(file)) as database:
        database.executescript("DROP TABLE metrics; CREATE VIEW metrics AS SELECT 1")
    with pytest.raises(EvidenceError, match="without MLflow's tables"):
        read(file)
