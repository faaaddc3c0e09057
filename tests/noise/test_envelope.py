"""`--envelope`: runs of different seeds."""

import math

import numpy as np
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


STEPS = np.arange(1, 2001)


def noisy_loss(seed):
    random = np.random.default_rng(seed)
    return 1 + 3 / np.sqrt(STEPS + 1.5) + 0.01 * (seed % 3) + 0.03 * random.normal(size=len(STEPS))


@pytest.fixture
def long_runs(tmp_path):
    def compare(losses, last_seed=None):
        seeds = [noisy_loss(0), noisy_loss(1), noisy_loss(2) if last_seed is None else last_seed]
        files = [tmp_path / f"{number}.csv" for number in range(4)]
        for file, values in zip(files, [losses, *seeds], strict=True):
            file.write_text("step,loss\n" + "".join(f"{n},{v}\n" for n, v in enumerate(values, 1)))
        return parity_cli.compare(files[1], files[0], control=files[2:], envelope=True)

    return compare


@pytest.mark.parametrize(
    ("first", "last", "by"),
    [
        (1700, 2000, 49),
        (1700, 2000, 0.2),
        (1995, 2000, 2),
        (2000, 2000, 9),
        (900, 1300, 1),
        (1700, 2000, -1),
    ],
)
def test_a_departure_that_the_median_cannot_see_fails(long_runs, first, last, by):
    losses = noisy_loss(4)
    losses[first - 1 : last] += by

    (finding,) = long_runs(losses).findings

    assert (finding.verdict, finding.code) == (Verdict.FAIL, "outside_envelope")
    assert abs(finding.step - first) <= 200


@pytest.mark.parametrize("seed", range(3, 9))
def test_another_seed_passes_even_with_a_spike_that_it_recovers_from(long_runs, seed):
    losses = noisy_loss(seed)
    losses[1850:1870] += 3

    assert long_runs(losses).verdict is Verdict.PASS


def test_a_blow_up_after_the_seeds_end_fails(long_runs):
    assert long_runs([*noisy_loss(4), *[50.0] * 20]).verdict is Verdict.FAIL


@pytest.mark.parametrize(
    ("seed", "verdict"),
    [
        (noisy_loss(2) + 49 * (STEPS > 1700), Verdict.FAIL),
        (noisy_loss(2) + 49 * (STEPS > 500), Verdict.BLOCKED),
        (noisy_loss(2)[:1000], Verdict.BLOCKED),
    ],
)
def test_a_seed_that_blew_up_or_stopped_does_not_excuse_the_candidate(long_runs, seed, verdict):
    assert long_runs(noisy_loss(4) + 49 * (STEPS > 1700), seed).verdict is verdict
