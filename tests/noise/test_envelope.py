"""`--envelope`: runs of different seeds."""

import math

import pytest

import parity_cli
from parity_cli import Verdict
from tests.noise.runs import codes_of


@pytest.fixture
def judge(tmp_path):
    def write(name, losses):
        rows = "".join(f"{step},{loss!r}\n" for step, loss in enumerate(losses, 1))
        (tmp_path / name).write_text("step,loss\n" + rows)
        return tmp_path / name

    def compare(losses, medians=(2.0, 2.25, 2.125), **options):
        baseline, *seeds = (write(f"{n}.csv", [9.0, m, 1.0]) for n, m in enumerate(medians))
        candidate = write("candidate.csv", losses)
        return parity_cli.compare(baseline, candidate, control=seeds, envelope=True, **options)

    return compare


@pytest.mark.parametrize(
    ("median", "verdict"),
    [
        (2.5, Verdict.PASS),
        (math.nextafter(2.5, 3), Verdict.FAIL),
        (1.75, Verdict.PASS),
        (math.nextafter(1.75, 0), Verdict.FAIL),
    ],
)
def test_the_median_may_lie_one_width_beyond_the_seeds(judge, median, verdict):
    report = judge([5.0, median, 0.5])

    assert report.verdict is verdict
    assert "probes" in [item.name for item in report.not_checked]


def test_a_value_that_is_not_finite_fails_although_the_median_agrees(judge):
    (finding,) = judge([math.inf, 2.1, 1.0]).findings

    assert (finding.verdict, finding.step) == (Verdict.FAIL, 1)


@pytest.mark.parametrize(
    ("losses", "options", "code"),
    [
        ([2.1, 2.1], {}, "missing_steps"),
        ([9.0, 2.1, 1.0], {"medians": (2.0, 2.25)}, "no_noise"),
        ([9.0, 2.0, 1.0], {"medians": (2.0, 2.0, 2.0)}, "no_noise"),
        ([9.0, 2.1, 1.0], {"policy": {"required": ["probes"]}}, "missing"),
    ],
)
def test_too_little_evidence_is_blocked(judge, losses, options, code):
    report = judge(losses, **options)

    assert (report.verdict, codes_of(report)) == (Verdict.BLOCKED, {code})


@pytest.mark.parametrize("options", [{"rtol": 0.1}, {"only": "probes"}, {"skip": "curves"}])
def test_flags_that_contradict_it_are_refused(judge, options):
    with pytest.raises(parity_cli.UsageError, match="--envelope"):
        judge([9.0, 2.1, 1.0], **options)
