"""Faults of the loss in real training, each beside a benign look-alike."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.causes.runs import changed, compare_rows, curves, write_configs


def train(*, parts=1, divisor="tokens", ragged=True, rate=0.05, steps=24, count=True):
    """A bigram model, whose batches are cut into `parts`."""
    random = torch.Generator().manual_seed(0)
    table = torch.randn(16, 16, generator=random, requires_grad=True)
    optimizer, rows = torch.optim.Adam([table], rate), []
    for step in range(1, steps + 1):
        inputs = torch.randint(16, (8, 24), generator=random)
        lengths = torch.randint(2 if ragged else 24, 25, (8, 1), generator=random)
        labels = torch.where(torch.arange(24) < lengths, (inputs + 1) % 16, -100)
        loss = 0
        for x, y in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
            total = cross_entropy(table[x].flatten(0, 1), y.flatten(), reduction="sum")
            by = {"tokens": lengths.sum(), "own": (y >= 0).sum() * parts, "nothing": 1}
            loss = loss + total / by[divisor]
        optimizer.zero_grad()
        loss.backward()
        if rate:
            optimizer.step()
        tokens = {"num_tokens": int(lengths.sum())} if count else {}
        rows.append({"step": step, "loss": loss.item(), **tokens})
    return rows


def codes(report):
    assert (report.verdict, report.notes) == ("FAIL", [])
    return [cause.code for cause in report.causes]


@pytest.mark.parametrize(
    ("divisor", "ragged", "dropout", "named"),
    [
        ("own", True, 0.0, True),
        ("tokens", True, 0.0, False),
        ("own", False, 0.0, False),
        ("own", True, 0.1, False),
    ],
)
def test_a_mean_of_micro_batch_means(tmp_path, divisor, ragged, dropout, named):
    configs = ({"micro_batch": 8 // n, "grad_accum": n, "dropout": dropout} for n in (1, 4))
    write_configs(tmp_path, *configs)
    candidate = train(parts=4, divisor=divisor, ragged=ragged)

    report = compare_rows(tmp_path, train(ragged=ragged), candidate)

    assert codes(report) == ["mean_of_means"] * named


@pytest.mark.parametrize(("ragged", "count"), [(True, True), (True, False), (False, True)])
def test_a_loss_that_is_summed_over_tokens(tmp_path, ragged, count):
    runs = (train(divisor=by, ragged=ragged, count=count) for by in ("tokens", "nothing"))

    assert codes(compare_rows(tmp_path, *runs)) == ["token_scaled"]


def test_a_loss_scale_is_no_count_of_tokens(tmp_path):
    scaled = changed(train(), "loss", lambda _, loss: 128 * loss)

    assert codes(compare_rows(tmp_path, train(), scaled)) == ["scaled"]


@pytest.mark.parametrize(("rate", "named"), [(0, True), (0.02, False)])
def test_a_loss_that_never_moves_and_one_that_is_slow(tmp_path, rate, named):
    report = compare_rows(tmp_path, train(), train(rate=rate))

    assert ("flat_loss" in codes(report)) == named


def test_two_converged_runs_are_not_stuck(tmp_path):
    level = changed(curves(), "loss", lambda step, _: 2 + 0.01 * (step % 3))
    other = changed(curves(), "loss", lambda step, _: 2 + 0.01 * (step % 2))

    assert codes(compare_rows(tmp_path, level, other)) == []
