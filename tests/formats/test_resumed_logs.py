"""A correct resume passes, and a wrong one fails at its place, whatever the log counts."""

import json
from statistics import fmean

import pytest

from parity_cli import compare
from tests.formats.reading import LOSSES, write
from tests.formats.test_console import MEGATRON

TRUE = dict(enumerate(LOSSES, 1))


@pytest.fixture
def judged(tmp_path):
    def run(baseline, candidate, **options):
        write(tmp_path, {"a.log": baseline, "b.log": candidate})
        report = compare(tmp_path / "a.log", tmp_path / "b.log", only=["curves"], **options)
        failed = [f.step for f in report.checks[0].findings if f.verdict == "FAIL"]
        return report.verdict, *failed[:1]

    return run


def off(step):
    return TRUE | {step: TRUE[step] + 0.01}


def megatron(losses, first=1, interval=1, prints_first=True):
    """As `training_log` sums and resets."""
    text, sums = "", []
    for step in range(first, 13):
        sums.append(losses[step])
        extra = prints_first and step == first
        if step % interval == 0 or extra:
            text += MEGATRON.format(step=step, total=12, loss=fmean(sums)) + "\n"
            sums = sums if extra else []
    return text


@pytest.mark.parametrize(
    ("first", "interval", "prints_first", "wrong", "seen"),
    [
        (4, 1, True, 4, 4),
        (4, 1, True, 5, 5),
        (4, 1, False, 5, 5),
        (7, 3, True, 8, 9),
        (7, 3, False, 8, 9),
        (5, 3, True, 8, 9),
    ],
)
def test_megatron_after_a_load(judged, first, interval, prints_first, wrong, seen):
    whole = megatron(TRUE, 1, interval, prints_first)
    right, bad = (megatron(x, first, interval, prints_first) for x in (TRUE, off(wrong)))

    assert judged(whole, right, resume=True) == ("PASS",)
    assert judged(whole, bad, resume=True) == ("FAIL", seen)


@pytest.mark.parametrize("interval", [1, 3])
def test_megatrons_first_lines_against_every_step(judged, interval):
    table = "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in TRUE.items())

    assert judged(table, megatron(TRUE, 1, interval)) == ("PASS",)
    assert judged(table, megatron(off(1), 1, interval)) == ("FAIL", 1)
    assert judged(table, megatron(off(2), 1, interval)) == ("FAIL", max(interval, 2))


def trainer(losses, steps, per_epoch):
    rows = ({"loss": round(losses[s], 4), "epoch": round(s / per_epoch, 2)} for s in steps)
    return "".join(f"{row}\n" for row in rows)


@pytest.mark.parametrize("per_epoch", [7, 300], ids=["distinct epochs", "shared epochs"])
def test_rows_with_only_an_epoch(judged, per_epoch):
    whole, died = (trainer(TRUE, range(1, end), per_epoch) for end in (13, 9))
    right, bad = (trainer(losses, range(6, 13), per_epoch) for losses in (TRUE, off(7)))
    history = [{"loss": round(x, 4), "epoch": s / per_epoch, "step": s} for s, x in TRUE.items()]

    assert judged(whole, right, resume=True) == ("PASS",)
    assert judged(json.dumps({"log_history": history}), right, resume=True) == ("PASS",)
    assert judged(whole, bad, resume=True) == ("FAIL", 7)
    assert judged(whole, right) == ("BLOCKED",)
    assert judged(whole, died) == ("FAIL", 9)
