"""Values that a log holds in a way that is easy to overlook."""

import json

import pytest

import parity_cli
from tests.curves.runs import as_csv, edited, log_rows, outline, write

ROWS = log_rows()


def blocked_at(name, step):
    return ("BLOCKED", "missing_value", name, step)


def test_a_null_loss_may_be_a_nan_even_where_the_other_side_logged_nothing(curves):
    lost = edited(ROWS, 7, loss=None)
    assert outline(curves(ROWS[9::10], lost)) == [blocked_at("loss", 7)]
    assert outline(curves(ROWS, lost, steps="8:")) == []


def test_two_runs_that_end_in_null_do_not_pass(curves):
    diverged = edited(ROWS, range(21, 41), loss=None, grad_norm=None)
    assert outline(curves(diverged, diverged)) == [
        blocked_at(name, 21) for name in ("loss", "loss", "grad_norm", "grad_norm")
    ]


def test_a_null_norm_blocks_where_the_other_side_logs_one_too(curves):
    lost = edited(ROWS, 7, grad_norm=None)
    assert outline(curves(ROWS, lost)) == [blocked_at("grad_norm", 7)]
    assert curves(lost, lost).verdict == "BLOCKED"
    assert curves(ROWS[9::10], lost).verdict == "PASS"


def test_a_null_does_not_excuse_an_early_end(curves):
    assert curves(ROWS, edited(ROWS[:20], 7, loss=None)).verdict == "FAIL"


def test_a_resume_with_no_shared_step_still_shows_its_nan(curves):
    resumed = edited(log_rows(range(41, 45)), 42, loss=float("nan"))
    assert ("FAIL", "non_finite", "loss", 42) in outline(curves(ROWS, resumed, resume=True))


def test_a_null_moves_with_the_step_offset(curves):
    lost = [{**row, "step": row["step"] - 1} for row in edited(ROWS, 7, loss=None)]
    assert outline(curves(ROWS, lost, step_offset=1)) == [blocked_at("loss", 7)]


def test_the_nulls_of_a_sparse_table_are_not_lost_values(curves):
    rarely = edited(ROWS, [step for step in range(41) if step % 5], loss=None)
    evaluated = {"step": 45, "loss": None, "grad_norm": None, "val_loss": 1.0}
    assert curves(ROWS, [*rarely, evaluated]).verdict == "PASS"


def test_a_snapshot_keeps_its_nulls(tmp_path):
    run = write(tmp_path / "run.jsonl", edited(ROWS, 40, loss=None))
    golden = tmp_path / "golden.json"
    parity_cli.snapshot(run, golden)
    assert parity_cli.compare_curves(golden, golden).verdict == "BLOCKED"


def as_pandas_saves(rows):
    return as_csv(rows).replace("None", "")


EVERY_STEP = range(41)
WRITERS = pytest.mark.parametrize("saved", [list, as_pandas_saves], ids=["null", "empty"])


@WRITERS
@pytest.mark.parametrize("key", ["loss", "grad_norm"])
@pytest.mark.parametrize("steps", [[7], [1, 2], range(21, 41), EVERY_STEP])
def test_a_lost_value_blocks_wherever_it_is(curves, saved, key, steps):
    result = curves(ROWS, saved(edited(ROWS, steps, **{key: None})))
    assert outline(result) == [blocked_at(key, None if steps is EVERY_STEP else steps[0])]


@WRITERS
@pytest.mark.parametrize("steps", [range(21, 41), EVERY_STEP])
def test_another_loss_does_not_stand_in_for_a_lost_one(curves, saved, steps):
    lost = saved(edited(edited(ROWS, EVERY_STEP, kl_loss=0.5), steps, loss=None))
    assert {found.code for found in curves(lost, lost).findings} == {"missing_value"}


def test_an_auxiliary_loss_is_compared_only_when_asked_for(curves):
    rows = edited(ROWS, EVERY_STEP, loss=..., router_aux_loss=0.5)
    assert curves(rows, rows).verdict == "BLOCKED"
    assert curves(rows, rows, metric=["router_aux_loss"]).verdict == "PASS"


@WRITERS
def test_ordinary_gaps_in_a_table_pass(curves, saved):
    rows = edited(edited(ROWS, EVERY_STEP, val_loss=None), [10, 20], val_loss=1.5)
    evaluated = {"step": 41, "loss": None, "grad_norm": None, "lr": None, "val_loss": 1.0}
    sparse = edited(rows, [step for step in EVERY_STEP if step % 5], grad_norm=None)
    unnormed = saved(edited(ROWS, EVERY_STEP, grad_norm=None))
    assert curves(ROWS, saved(sparse)).verdict == "PASS"
    assert curves(ROWS, saved([{**evaluated, "step": 0}, *rows])).verdict == "PASS"
    assert curves(ROWS, as_pandas_saves([*rows, evaluated])).verdict == "PASS"
    assert curves(unnormed, unnormed).verdict == "PASS"


@WRITERS
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("bad", [0, 1])
def test_a_lost_value_does_not_hide_behind_another_ranks(curves, saved, labelled, bad):
    ranks = [edited(ROWS, EVERY_STEP, rank=rank if labelled else ...) for rank in (0, 1)]
    ranks[bad] = edited(ranks[bad], 7, loss=None)
    rows = [row for both in zip(*ranks, strict=True) for row in both]
    assert outline(curves(ROWS, saved(rows))) == [blocked_at("loss", 7)]


def test_a_rank_of_nulls_does_not_hide_behind_the_others(curves):
    rows = [*edited(ROWS, EVERY_STEP, rank=0, loss=None), *edited(ROWS, EVERY_STEP, rank=1)]
    assert outline(curves(ROWS, rows)) == [blocked_at("loss", 1)]


def test_a_restart_replaces_a_null_but_a_null_also_replaces_a_number(curves):
    lost = edited(ROWS, 7, grad_norm=None)
    assert curves(ROWS, lost[:9] + ROWS[5:]).verdict == "PASS"
    assert outline(curves(ROWS, ROWS[:9] + lost[5:])) == [blocked_at("grad_norm", 7)]


def test_a_null_blocks_in_rows_without_steps(curves):
    rows = edited(edited(ROWS, [39, 40], loss=None), EVERY_STEP, step=...)
    assert curves(rows[:38], rows[:38]).verdict == "PASS"
    assert curves(rows, rows).verdict == "BLOCKED"


def megatron(*rest):
    """Each of `rest` is (the loss field, skipped iterations, nan iterations)."""
    return "".join(
        f" iteration {step:8d}/      40 | learning rate: 1.000000E-04 |{loss} loss scale: 1.0 |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nan:3d} |\n"
        for step, (loss, skipped, nan) in enumerate([(" lm loss: 2.000000E+00 |", 0, 0), *rest], 1)
    )


@pytest.mark.parametrize(
    ("line", "found"),
    [
        (("", 0, 0), [("FAIL", "non_finite", "loss", 2)]),
        (("", 1, 1), [("FAIL", "non_finite", "loss", 2)]),
        (("", 1, 0), []),
        ((" load_balancing_loss: 1.0E+00 |", 0, 0), [("FAIL", "non_finite", "loss", 2)]),
        ((" distillation loss: 1.0E+00 |", 0, 0), [("FAIL", "non_finite", "loss", 2)]),
    ],
)
def test_megatron_leaves_a_nan_loss_out_of_its_line(curves, line, found):
    assert outline(curves(megatron(line), megatron(line))) == found


def test_megatron_must_skip_the_same_iterations(curves):
    loss = " lm loss: 2.000000E+00 |"
    steady, skipping = (megatron((loss, 0, 0), (loss, skips, 0)) for skips in (0, 1))
    assert outline(curves(steady, skipping)) == [("FAIL", "step_skipped", "grad_norm", 3)]
    assert curves(steady, skipping, steps=":2").verdict == "PASS"
    assert curves(skipping, skipping).verdict == "PASS"


@pytest.mark.parametrize(
    "rates",
    [
        lambda second: {"lr": [0.1, second]},
        lambda second: {"lr-AdamW/pg1": 0.1, "lr-AdamW/pg2": second},
    ],
)
def test_every_parameter_group_is_gated(curves, rates):
    rows = edited(edited(ROWS, range(41), lr=...), range(41), **rates(0.5))
    assert curves(rows, rows).verdict == "PASS"
    assert outline(curves(rows, edited(rows, 9, **rates(0.25)))) == [
        ("FAIL", "out_of_tolerance", "lr[1]", 9)
    ]


def test_norms_that_cannot_be_paired_ask_for_a_choice(curves):
    split = edited(ROWS, range(41), grad_norm=..., grad_norm_body=1.0, grad_norm_head=2.0)
    assert outline(curves(ROWS, split)) == [("BLOCKED", "ambiguous", "grad_norm", None)]
    assert curves(ROWS, split, metric=["grad_norm=grad_norm_body"]).verdict == "FAIL"
    assert curves(ROWS, split, ignore=["grad_norm"]).verdict == "PASS"


@pytest.mark.parametrize("key", ["l2_norm/grad/global", "grad_l2"])
def test_a_norm_under_another_name_is_gated(curves, key):
    renamed = edited(ROWS, range(41), grad_norm=..., **{key: 9.0})
    assert outline(curves(ROWS, renamed)) == [("FAIL", "out_of_tolerance", "grad_norm", 1)]


def test_the_columns_that_pandas_writes_by_default(curves):
    def saved(rows):
        return json.dumps({key: dict(enumerate(row[key] for row in rows)) for key in rows[0]})

    assert curves(ROWS, saved(ROWS)).verdict == "PASS"
    assert outline(curves(ROWS, saved(edited(ROWS, 7, loss=None)))) == [blocked_at("loss", 7)]


def test_a_no_break_space_in_a_pasted_log_is_a_space(curves):
    log = "iter 1: loss 2.5000, time 1.00ms\niter 2: loss 2.2500, time 1.00ms\n"
    assert curves(log, log.replace(" ", "\N{NO-BREAK SPACE}")).verdict == "PASS"


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama3_cuda.txt", {"loss": None}),
        ("val_loss.txt", {"val_loss": "val_loss"}),
        ("grad_norm.txt", {"grad_norm": "grad_norm"}),
    ],
)
def test_bare_columns_are_the_loss_unless_the_file_is_named_otherwise(tmp_path, name, keys):
    found = parity_cli.inspect(write(tmp_path / name, "1 2.5\n2 2.25\n"))["curves"]
    assert {name: facts["source_key"] for name, facts in found.items()} == keys


def test_inspect_shows_the_choice_and_then_its_result(tmp_path):
    export = write(tmp_path / "export.csv", "Step,a - loss,b - loss\n1,2.5,3.5\n2,2.25,3.25\n")
    assert "holds 2 runs: a, b; choose with --run" in parity_cli.inspect(export)["notes"][0]
    chosen = parity_cli.inspect(export, metric=["b - loss"])
    assert (chosen["curves"]["loss"]["source_key"], chosen["notes"]) == ("b - loss", [])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("keys", [("grad_norm", "gn"), ("gn", "grad_norm")])
@pytest.mark.parametrize("saved", [list, lambda rows: as_csv(rows).replace("None", "")])
def test_a_renamed_scalar_is_owed_and_compared(curves, order, keys, saved):
    def compared(value):
        rows = [
            saved([{"step": s, "loss": 8 - s / 4, key: norm} for s in range(1, 9)])
            for key, norm in zip(keys, (1.5, value), strict=True)
        ]
        return outline(curves(*rows[::order], rename="^gn$=grad_norm"))

    assert compared(1.5) == []
    assert compared(2.5) == [("FAIL", "out_of_tolerance", "grad_norm", 1)]
    assert compared(None) == [("BLOCKED", "missing_value", "grad_norm", None)]


def test_a_scalar_with_a_rule_cannot_hide_as_null(curves):
    sides = [[row | {"acc": value} for row in log_rows()] for value in (0.5, None)]
    policy = {"rules": [{"match": "acc", "max_abs": 0.1}]}
    assert outline(curves(*sides, policy=policy)) == [("BLOCKED", "missing_value", "acc", None)]
    assert curves(*sides).verdict == "PASS"
