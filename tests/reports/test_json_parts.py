"""The JSON report is written a few rows at a time, with the bytes of writing it whole."""

import json
import math

import numpy as np

from parity_cli.model.exhibits import TensorRow
from parity_cli.model.report import Case, Report, conclude
from parity_cli.model.strict_json import dumps
from parity_cli.model.verdict import Verdict
from parity_cli.reports.formats import render

ODD = [
    {"over_limit": math.inf},
    {"slope": math.nan, "worst_baseline": -math.inf, "worst_candidate": math.inf},
    {"worst_baseline": "1+2j", "cosine": math.nan},
    {"worst_baseline": 2**64 - 1, "mean_abs": np.float32("nan")},
    {"metrics": {"kl": math.nan}},
    {},
]


def report_of(count, name="x", **fields):
    figures = {"verdict": Verdict.PASS, "max_abs": 1e-7, "rel_l2": 0.0, "pcc": None}
    rows = [TensorRow(name=f"{name}.{at}", **figures, **ODD[at % 6]) for at in range(count)]
    checks = [conclude("tensors", [], compared=1, tensors=part) for part in (rows, [], rows[:1])]
    return Report(verdict=Verdict.PASS, checks=checks, **fields)


def test_rows_at_any_depth():
    report = report_of(600, cases=[Case(name="a", kind="run", report=report_of(256))])
    written = render(report, "json")
    assert written == dumps(report)
    assert json.loads(written)["checks"][0]["tensors"][1]["worst_baseline"] == "-inf"


def test_a_name_that_is_not_unicode():
    report = report_of(300, name="\udc80")
    assert json.loads(render(report, "json")) == json.loads(dumps(report))
