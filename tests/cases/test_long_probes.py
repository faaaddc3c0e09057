"""Reading probes step by step gives the report that reading them whole gives."""

import json

import numpy as np
import pytest

from benchmarks.recordings import probe_row, write_recording
from parity_cli import compare
from parity_cli.checks.probes import load
from parity_cli.readers import probe_steps

PARAMETERS, STEPS = 4, 6
ROW = 2 * PARAMETERS + 1  # of step 3


def changed(old, new):
    return lambda rows: [*rows[:ROW], rows[ROW].replace(old, new, 1), *rows[ROW + 1 :]]


# The candidate's rows, the verdict, and whether they can be read step by step.
EDITS = {
    "equal": (list, "PASS", True),
    "moved": (changed(b'"l2":', b'"l2":1'), "FAIL", True),
    "nan": (changed(b'"sum":', b'"sum":NaN,"was":'), "FAIL", True),
    "renamed": (changed(b".weight", b".bias"), "FAIL", True),
    "short sketch": (changed(b'"sketch":"', b'"sketch":"AAAA'), "BLOCKED", True),
    "windows": (lambda rows: [row.replace(b"\n", b"\r\n") for row in rows], "PASS", True),
    "broken": (changed(b'"finite":', b'"finite"'), "BLOCKED", False),
    "other step": (changed(b'"step":3', b'"step":5'), "BLOCKED", False),
    "blank": (lambda rows: [*rows[:ROW], b"\n", *rows[ROW:]], "PASS", False),
    "lost": (lambda rows: rows[:ROW] + rows[ROW + 1 :], "BLOCKED", False),
    "cut": (lambda rows: [*rows[:-1], rows[-1][:-9]], "BLOCKED", False),
    "doubled": (lambda rows: rows[: ROW + 1] + rows[ROW:], "PASS", False),
    "rerun": (lambda rows: rows + rows[:PARAMETERS], "BLOCKED", False),
    "reversed": (lambda rows: rows[::-1], "PASS", False),
}


@pytest.mark.parametrize("block", [5000, 1 << 18])  # under a step, and over the file
@pytest.mark.parametrize("edit", EDITS)
def test_the_report_is_the_same(tmp_path, monkeypatch, edit, block):
    change, verdict, by_step = EDITS[edit]
    sides = [write_recording(tmp_path / side, PARAMETERS, STEPS, 0) for side in "bc"]
    file = sides[1] / "parameter_probes/rank0.jsonl"
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(keepends=True))))
    choices = ({}, {"steps": "4:"}, {"steps": "3:4"})
    whole = [compare(*sides, **options) for options in choices]
    monkeypatch.setattr(probe_steps, "LONG_BYTES", 0)
    monkeypatch.setattr(probe_steps, "ROW_BLOCK_BYTES", block)
    if by_step:
        monkeypatch.delattr(load, "read_probes")
    for options, expected in zip(choices, whole, strict=True):
        report = compare(*sides, **options)
        assert report == expected
    assert whole[0].verdict == verdict


@pytest.mark.parametrize(("scale", "verdict"), [(4, "PASS"), (3, "FAIL")])
def test_a_loss_scale_is_taken_out_of_each_step(tmp_path, monkeypatch, scale, verdict):
    sides = [write_recording(tmp_path / side, 1, 2, 0) for side in "bc"]
    for side, factor in zip(sides, (1, scale), strict=True):
        sketch = np.arange(1.0, 257)
        own = probe_row(0, sketch * factor) | {"stage": "activation_grad"}, probe_row(1, sketch)
        rows = (json.dumps({"step": step} | row) + "\n" for step in (1, 2) for row in own)
        (side / "parameter_probes/rank0.jsonl").write_text("".join(rows))
    whole = compare(*sides, rtol=1e-6)
    monkeypatch.setattr(probe_steps, "LONG_BYTES", 0)
    monkeypatch.delattr(load, "read_probes")
    assert compare(*sides, rtol=1e-6) == whole
    assert whole.verdict == verdict
