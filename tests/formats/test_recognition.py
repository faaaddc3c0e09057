"""Roles from names, and precision from columns."""

import json

import numpy as np
import pytest

from tests.formats.reading import LOSSES, curve, read, resolution


def with_keys(keys):
    rows = ({"step": s, **{key: s + i for i, key in enumerate(keys)}} for s in (1, 2))
    return read("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("role", "taken", "others"),
    [
        ("loss", "loss", ["loss_bbox", "val_loss", "lm_loss"]),
        ("loss", "Loss/train", ["Loss/test"]),
        ("loss", "TrainLoss", ["ValLoss"]),
        ("loss", "lm loss", ["lm loss vs samples", "lm loss validation", "loss-scale", "z_loss"]),
        ("loss", "loss_metrics/global_avg_loss", ["loss_metrics/global_max_loss"]),
        ("loss", "train_loss_step", ["train_loss_epoch"]),
        ("loss", "reduced_train_loss", ["running_loss"]),
        ("loss", "train/nll_loss", ["val/rmse_loss", "avg_loss"]),
        ("grad_norm", "grad-norm", ["grad-norm vs samples", "params-norm"]),
        ("grad_norm", "grad_2.0_norm_total", ["grad_2.0_norm/layer.weight"]),
        ("grad_norm", "optim/gradient_norm", ["max_grad_norm"]),
        ("lr", "lr", ["base_lr"]),
        ("lr", "lr-SGD", ["lr-SGD-momentum"]),
        ("lr", "lr-AdamW/pg2", ["lr-AdamW/pg10"]),
        ("step_time_seconds", "time_metrics/end_to_end(s)", ["time_metrics/data_loading(s)"]),
        ("tokens_per_second", "throughput(tps)", ["eval_tokens_per_second"]),
        ("peak_memory_reserved_bytes", "memory/max_reserved(GiB)", ["memory/max_reserved(%)"]),
    ],
)
def test_the_usual_names(role, taken, others):
    assert with_keys([*others, taken]).roles[role] == taken


@pytest.mark.parametrize(
    "key",
    ["eval_loss", "eval/g0/loss", "val1_loss", "avg_loss", "best_loss", "loss_scale", "gloss"],
)
def test_what_is_never_the_training_loss(key):
    found = with_keys([key])

    assert (found.roles, found.ambiguous) == ({}, {})


@pytest.mark.parametrize(
    "keys", [["disc_loss", "gen_loss"], ["loss", "train/loss"], ["value_loss", "policy_loss"]]
)
def test_equally_good_names_are_listed_and_not_guessed(keys):
    found = with_keys(keys)

    assert (found.roles, found.ambiguous) == ({}, {"loss": keys})


def column(cells):
    return read("step,loss\n" + "".join(f"{step},{cell}\n" for step, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(LOSSES, ("exact", 0), id="full"),
        pytest.param([float(np.float32(x)) for x in LOSSES], ("float32", 0), id="float32"),
        pytest.param([str(np.float32(x)) for x in LOSSES], ("float32", 0), id="short float32"),
        pytest.param([round(x, 4) for x in LOSSES], ("decimals", 4), id="rounded"),
        pytest.param(["8.0000", "7.0000", "6.5000"], ("decimals", 4), id="padded"),
        pytest.param([f"{x**9:.5g}" for x in LOSSES], ("significant", 5), id="significant"),
        pytest.param([f"{x:.6E}" for x in LOSSES], ("significant", 7), id="scientific"),
        pytest.param([8.0, 7.0, 6.0, 5.0], ("exact", 0), id="whole"),
        pytest.param([8.0, 7.5, 7.3, 6.1, 5.9], ("exact", 0), id="short"),
        pytest.param(["8.001"], ("exact", 0), id="one value"),
        pytest.param(["8.000"], ("exact", 0), id="one padded value"),
        pytest.param([1.2345] * 50, ("exact", 0), id="constant"),
        pytest.param([7.90625, 2.84375, 3.15625, 4.53125], ("exact", 0), id="bfloat16"),
        pytest.param([round(2 - i / 1000, 3) for i in range(50)], ("exact", 0), id="schedule"),
        pytest.param([round(x, 4) for x in LOSSES] + [1.000001], ("exact", 0), id="one longer"),
    ],
)
def test_precision_comes_from_the_whole_column(cells, expected):
    assert resolution(column(cells)) == expected


def test_one_full_value_among_thousands_makes_the_column_exact():
    cells = np.random.default_rng(0).uniform(1, 9, 3000).round(4).tolist()
    assert resolution(column(cells)) == ("decimals", 4)

    cells[1234] += 1e-9
    assert resolution(column(cells)) == ("exact", 0)


def test_only_a_printed_format_is_more_than_inferred():
    assert curve(column([round(x, 4) for x in LOSSES[:4]])).precision.inferred
    assert not curve(column(["1.2300", "1.2345", "1.1111"])).precision.inferred
