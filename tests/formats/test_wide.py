"""Passing over the unneeded scalars of a wide source changes nothing that is reported."""

import json
import random

import numpy as np
import pytest

from parity_cli import compare
from parity_cli.readers.curves import read_curves
from parity_cli.readers.stores.locate import locate
from tests.formats.encoding import event, simple

METRICS = [f"layer{n}/rms" for n in range(80)]
WANTED = "layer70/rms"
CELLS = ["", "x", "-", "1.2.3", "1e", "01", "+1", "NaN", "nan", "null", '"1"', '"a', "1,2", "\0"]
CELLS += ["-Infinity", "[1]", "{}", "1 ", "é", "9" * 400, "1\r2", "true", "1e999", "-0.0E+1"]
CELLS += ["1.5x", "1.e5", "-.5", "-1.", "1.-2", "--1.5", "0.5e", "0." + "3" * 40, "1.5.", "1.5:"]


def rows(seed):
    draw = random.Random(seed)
    for step in range(1, 13):
        row = {"step": step, "when": f"t{step}", **{key: draw.gauss(0, 1) for key in METRICS}}
        yield row | {"eval/acc": 0.5 if step % 4 == 0 else None, "loss": draw.random()}


def as_csv(records):
    cells = (["" if cell is None else str(cell) for cell in row.values()] for row in records)
    return [",".join(row) for row in (records[0], *cells)]


def as_jsonl(records):
    return [json.dumps({k: v for k, v in row.items() if v is not None}) for row in records]


def as_nested(records):
    return [
        json.dumps({"step": r["step"], "m": {k: r[k] for k in METRICS}, "lr": [r["loss"], 1]})
        for r in records
    ]


def reported(found, wanted):
    read = {key: found.curves[key] for key in (wanted, *found.roles.values())}
    points = {key: (c.steps.tolist(), c.values.tobytes(), c.null_steps) for key, c in read.items()}
    ends = [(key, c.steps[0], c.steps[-1]) for key, c in found.curves.items()]
    return points, ends, found.roles, found.notes, list(map(str, found.problems))


def check(file, wanted=WANTED):
    whole, narrow = (read_curves(locate(file), wanted=names) for names in (None, (wanted,)))
    assert reported(narrow, wanted) == reported(whole, wanted)
    return sum(np.isnan(curve.values).all() for curve in narrow.curves.values())


@pytest.mark.parametrize("write", [as_csv, as_jsonl, as_nested])
def test_any_cell_and_any_cut_reads_as_in_a_full_reading(tmp_path, write):
    file = tmp_path / ("run.csv" if write is as_csv else "run.jsonl")
    wanted = f"m.{WANTED}" if write is as_nested else WANTED
    records = list(rows(0))
    text = "\n".join(write(records)) + "\n"
    for variant in (text, text.replace("\n", "\r\n"), text + text, text[:-4], text[:-900]):
        file.write_text(variant, newline="")
        assert check(file, wanted) > 70
    for cell in CELLS:
        for key in (METRICS[5], WANTED):
            file.write_text(text.replace(str(records[6][key]), cell), newline="")
            check(file, wanted)


def test_events_list_every_tag_and_still_find_damage(tmp_path):
    file = tmp_path / "events.out.tfevents.1"
    records = (event(r["step"], simple(k, r[k])) for r in rows(0) for k in (*METRICS, "loss"))
    content = b"".join(records)
    for variant in (content, content.replace(b"layer79", b"layer7x", 1)):
        file.write_bytes(variant)
        assert check(file) > 10
    assert "fails its checksum" in str(read_curves(locate(file), wanted=()).problems[0])


@pytest.mark.parametrize("write", [as_csv, as_jsonl])
def test_a_gap_fails_however_its_scalar_is_asked_for(tmp_path, write):
    def saved(name, records):
        (tmp_path / name).write_text("\n".join(write(records)) + "\n")
        return tmp_path / name

    baseline, records = saved("b", list(rows(0))), list(rows(0))
    records[6][WANTED] += 1
    candidate = saved("c", records)
    renamed = saved("r", [{k.replace(WANTED, "other"): v for k, v in r.items()} for r in records])
    unasked = compare(baseline, candidate)
    assert unasked.verdict == "PASS"
    assert METRICS[0] in [left.name for left in unasked.checks[0].not_checked]
    for side, options in (
        (candidate, {"metric": ["Layer70 RMS"]}),
        (candidate, {"policy": {"curves": {"metrics": [WANTED]}}}),
        (candidate, {"policy": {"rules": [{"match": "layer7?/rms", "rtol": 0.01}]}}),
        (renamed, {"metric": [f"{WANTED}=other"]}),
        (renamed, {"metric": [WANTED], "rename": [f"other={WANTED}"]}),
    ):
        (found,) = compare(baseline, side, **options).checks[0].findings
        assert (found.code, found.name, found.step) == ("out_of_tolerance", WANTED, 7)


def test_long_runs_of_skimmed_rows_keep_their_steps_and_their_lines(tmp_path):
    records = [next(rows(0)) | {"step": step, "loss": 1 / step} for step in range(1, 901)]
    ours, theirs = tmp_path / "a.csv", tmp_path / "b.csv"
    lines = as_csv(records)
    ours.write_text("\n".join(lines) + "\n")
    theirs.write_text("\n".join(lines) + "\n")
    assert compare(ours, theirs).passed
    records[700]["loss"] = 7.0
    theirs.write_text("\n".join(as_csv(records)) + "\n")
    report = compare(ours, theirs)
    assert (report.verdict, report.first_divergence.step) == ("FAIL", 701)
    lines[800] = lines[800][:100]
    theirs.write_text("\n".join(lines) + "\n")
    report = compare(ours, theirs)
    assert report.verdict == "BLOCKED"
    assert (report.findings[0].file, report.findings[0].line) == (str(theirs), 801)
