"""JSON, JSON Lines, CSV and columns of text."""

import codecs
import json
import math

import pytest

from parity_cli.model.errors import EvidenceError
from tests.formats.reading import LOSSES, curve, points, read, resolution, write

EXPECTED = dict(enumerate(LOSSES, 1))
ROWS = [{"step": step, "loss": loss} for step, loss in EXPECTED.items()]


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def lines(form, header=""):
    return header + "".join(form.format(step, loss) + "\n" for step, loss in EXPECTED.items())


CSV = lines("{},{}", "step,loss\n")
SAMPLES = {
    "csv": CSV,
    "jsonl": jsonl(*ROWS),
    "list of rows": json.dumps(ROWS, indent=1),
    "lists": json.dumps({"steps": list(EXPECTED), "train_losses": LOSSES, "val_losses": [1.5]}),
    "trainer state": json.dumps({"log_history": ROWS}, indent=2),
    "golden": json.dumps({"lm loss": {"start_step": 1, "step_interval": 1, "values": EXPECTED}}),
    "loss text": lines("{} {}"),
    "mlflow": lines("1700000000000 {1} {0}"),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_however_a_file_is_saved_it_reads_the_same(sample, saving):
    found = read(SAVINGS[saving](SAMPLES[sample]))

    assert (points(found), found.problems) == (EXPECTED, [])


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CSV.replace(",", "\t"), id="tabs"),
        pytest.param(CSV.replace(",", " "), id="spaces"),
        pytest.param(CSV.replace(",", ", "), id="padded"),
        pytest.param("sep=;\n" + CSV.replace(",", ";").replace(".", ","), id="decimal commas"),
        pytest.param(lines('{},"{}"', "step,loss\n").replace(".", ","), id="quoted commas"),
        pytest.param("Run 7,\nExported today,\n,\n" + CSV, id="title rows"),
        pytest.param(lines("{},{}", "step,loss\n-,-\n"), id="units row"),
        pytest.param(CSV.upper(), id="upper case"),
        pytest.param(CSV.replace("\n", ",,\n"), id="empty columns"),
        pytest.param(CSV + CSV, id="written twice"),
        pytest.param(lines("{} {}", "# step loss\n"), id="commented header"),
        pytest.param(lines("0,{},{}", ",step,loss\n"), id="index column"),
        pytest.param(lines("{0},lr,0.1\n{0},loss,{1}", "step,key,value\n"), id="long"),
        pytest.param(lines("{0},train,{1}\n{0},val,9", "step,split,loss\n"), id="phases"),
        pytest.param(lines('{},"tensor({}, device=cpu)"', "step,loss\n"), id="tensors"),
        pytest.param(lines('{{"meta": {{}}, "train": {{"step": {}, "loss": {}}}}}'), id="nested"),
        pytest.param(lines('{{"step": "{}", "loss": "{}"}}'), id="strings"),
        pytest.param('{"lr": 0.1}\n' + lines('{{"step": {}, "loss": {}, "lr": 1}}'), id="settings"),
    ],
)
def test_ordinary_layouts(text):
    found = read(text)

    assert (points(found), found.problems) == (EXPECTED, [])


@pytest.mark.parametrize(
    "text", ['step,loss\n"1,000",2.5\n"2,000",1.125\n', "step;loss\n1.000;2,5\n2.000;1,125\n"]
)
def test_thousands_separators(text):
    assert points(read(text)) == {1000: 2.5, 2000: 1.125}


def test_an_empty_cell_is_not_logged_but_nan_is_a_value():
    found = read("lr,step,loss\n0.1,1,\n,1,2.5\n0.1,2,\n,3,nan\n,4,-inf\n")

    assert repr(points(found)) == "{1: 2.5, 3: nan, 4: -inf}"
    assert points(found, "lr") == {1: 0.1, 2: 0.1}


def test_null_is_not_logged_and_says_so():
    found = read(jsonl(*ROWS[:2], {"step": 3, "loss": None}, {"step": 4, "loss": math.inf}))

    assert list(points(found)) == [1, 2, 4]
    assert "null or N/A in 1 cell" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (CSV + "13,oops\n", 14, "'oops', which is not a number"),
        (CSV + "Later,30\n", 14, "no whole step"),
        (CSV + "13.5,1\n", 14, "no whole step"),
        (CSV + "13,1,2\n", 14, "3 cells"),
        (lines("{},{}", "step,loss\n0\n"), 2, "1 cell "),
        (CSV + '13,"1\n', 14, "not valid CSV"),
        (CSV + "\0" * 500, 14, "ends in the middle"),
        (CSV[:-12], 13, "ends in the middle"),
        (SAMPLES["loss text"][:-12], 12, "ends in the middle"),
        (SAMPLES["loss text"] + "Killed\n", 13, "'Killed' is not a step and a loss"),
        (SAMPLES["mlflow"][:-2], 12, "ends in the middle"),
        (SAMPLES["jsonl"][:-5], 12, "not valid JSON"),
        (SAMPLES["jsonl"] + '{"loss": 1}\n', 13, "no whole step"),
        (SAMPLES["trainer state"][:-30], 49, "not valid JSON"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_bad_row_is_placed_and_the_others_are_kept(text, line, words):
    found = read(text)

    assert (found.problems[0].line, words in found.problems[0].problem) == (line, True)
    assert list(points(found).values())[:11] == LOSSES[:11]


@pytest.mark.parametrize(
    ("rows", "step_key", "steps"),
    [
        ([{"_step": 0, "iter": 5}, {"_step": 1, "iter": 10}], "iter", [5, 10]),
        ([{"step": 0, "global_step": 5}, {"step": 1, "global_step": 6}], "global_step", [5, 6]),
        ([{"_step": 0}, {"_step": 1}], "_step", [0, 1]),
        ([{"steps": 100, "iter": 7}, {"steps": 100, "iter": 8}], "iter", [7, 8]),
        ([{"epoch": 0}, {"epoch": 1}], "epoch", [0, 1]),
        ([{"epoch": 0.5}, {"epoch": 1.0}], None, [1, 2]),
        ([{"step": 0}, {"step": 0}], None, [1, 2]),
        ([{"epoch": e, "step": s} for e in (0, 1) for s in (1, 2)], None, [1, 2, 3, 4]),
    ],
)
def test_the_step_column(rows, step_key, steps):
    loss = curve(read(jsonl(*({**row, "loss": 1.5} for row in rows))))

    assert (loss.step_key, loss.steps.tolist()) == (step_key, steps)
    assert loss.has_steps == (step_key is not None)


def test_after_a_restart_the_last_value_counts_whatever_the_keys_of_its_row():
    found = read(jsonl(*ROWS, {"loss": 9, "step": 2}, {"step": 2, "loss": 7}))

    assert (points(found), curve(found).repeated) == ({**EXPECTED, 2: 7}, 2)


EXPORT = (
    '"Step","a - loss","a - loss__MIN","a - loss__MAX",'
    '"a2 - loss","a2 - loss__MIN","a2 - loss__MAX"\n'
    '"0","3","3","3","4","4","4"\n"1","2","2","2","","",""'
)


def test_an_export_of_several_runs_lists_them_until_one_is_chosen():
    found = read(EXPORT)

    assert (found.runs, found.roles) == (["a", "a2"], {})
    assert found.ambiguous == {"loss": ["a - loss", "a2 - loss"]}
    assert points(read(EXPORT, run="a")) == {0: 3, 1: 2}
    with pytest.raises(EvidenceError, match="has no run 'b'; it holds 2 runs: a, a2"):
        read(EXPORT, run="b")


def test_an_export_says_when_its_points_are_averages():
    assert not read(EXPORT, run="a").notes
    assert "averaged" in read(EXPORT.replace('"3","3","3"', '"3","2","4"'), run="a").notes[0]


def test_two_tables_side_by_side_cannot_share_a_step_column():
    assert not read("step,loss,step,lr\n1,2.5,1,0.1\n").problems
    assert "two columns named 'step'" in str(read("step,loss,step,lr\n1,2.5,5,0.1\n").problems[0])


def test_ranks_are_one_run_only_while_they_agree():
    rows = [{**row, "rank": rank, "memory": rank} for row in ROWS for rank in (0, 1)]
    assert points(read(jsonl(*rows))) == EXPECTED

    rows[4]["loss"] = 9
    assert read(jsonl(*rows)).runs == ["rank0", "rank1"]
    assert points(read(jsonl(*rows), run="rank0"))[3] == 9


def test_a_measured_rank_is_a_scalar():
    assert points(read("step,loss,rank\n1,2,7.5\n2,1,6\n"), "rank") == {1: 7.5, 2: 6}


def test_golden_values_in_the_old_layout_with_placeholders():
    values = ["nan", 10.5, math.nan]
    found = read(
        json.dumps({"lm loss": {"start_step": 0, "step_interval": 5, "values": values}, "avg": 1})
    )

    assert repr(points(found)) == "{5: 10.5, 10: nan}"
    assert resolution(found) == ("decimals", 5)


def test_a_trainer_state_with_only_a_run_average_has_no_loss():
    found = read(json.dumps({"log_history": [{"step": 9, "train_loss": 1.5, "eval_loss": 2}]}))

    assert (set(found.curves), found.roles) == ({"train_loss", "eval_loss"}, {})


def test_an_mlflow_file_keeps_the_folders_of_its_key(tmp_path):
    write(tmp_path, {"metrics/val/loss": SAMPLES["mlflow"]})
    found = read(tmp_path / "metrics/val/loss")

    assert (list(found.curves), found.roles) == (["val/loss"], {})


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (b"", "empty"),
        (b"1,2.5\n", "need a header"),
        (b"Dear reader,\n", "'Dear reader,'"),
        (bytes(64), "binary"),
        (b"{}", "'{}'"),
    ],
)
def test_an_unknown_format_says_what_was_seen_and_what_is_supported(content, seen):
    with pytest.raises(EvidenceError) as caught:
        read(content)

    assert (caught.value.code, seen in caught.value.problem) == ("unknown_format", True)
    assert "TensorBoard" in caught.value.next_step and "--pattern" in caught.value.next_step
