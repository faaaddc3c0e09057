"""Steps that were logged more than once, in every kind of source."""

import math
import random

import pytest

import parity_cli
from tests.curves.runs import as_csv, case_rows, edited, jsonl, log_rows, outline, write
from tests.formats.encoding import event, history, simple, sized, wandb_file

END = 12


def run(first=1, last=END, **changed):
    """(step, loss) points that every format stores exactly. `at7=2.0` changes one."""
    return [(s, changed.get(f"at{s}", 8 - s / 4)) for s in range(first, last + 1)]


def other(first=1, last=END):
    return [(step, loss + 1) for step, loss in run(first, last)]


def interleaved(*runs):
    return [point for points in zip(*runs, strict=True) for point in points]


def rows(points):
    return [{"step": step, "loss": loss} for step, loss in points]


def _wandb_row(call, step, loss):
    cells = {"global_step": str(step), "loss": str(loss).replace("nan", "NaN")}
    return history(call, **{key: sized(16, cell.encode()) for key, cell in cells.items()})


WRITERS = {
    "csv": lambda points: as_csv(rows(points)),
    "jsonl": rows,
    "events": lambda points: b"".join(event(s, simple("loss", loss)) for s, loss in points),
    "wandb": lambda points: wandb_file(*(_wandb_row(n, *p) for n, p in enumerate(points))),
    "mlflow": lambda points: "".join(f"1700000000000 {loss} {s}\n" for s, loss in points),
    "trainer": lambda points: jsonl([{"log_history": rows(points)}]),
    "console": lambda points: "".join(f"iter {s}: loss {v:.4f}, time 1.00ms\n" for s, v in points),
    "case": lambda points: [{**case_rows()[0], **row} for row in rows(points)],
}


@pytest.fixture(params=WRITERS)
def logged(request, curves):
    saved = WRITERS[request.param]
    return lambda baseline, candidate, **options: curves(
        saved(baseline), saved(candidate), **options
    )


@pytest.mark.parametrize(
    "candidate",
    [
        interleaved(run(), run()),
        run() + run(),
        run(1, 4) + other(5, 7) + run(5),
        run(1, 7, at7=math.nan) + run(5, 9, at9=0.5) + run(8),
        other(1, 5) + run(),
        random.Random(0).sample(run() + run(), 2 * END),
    ],
    ids=["twice", "copied", "restart", "two restarts", "second try", "shuffled"],
)
def test_ordinary_repeats_pass(logged, candidate):
    assert logged(run(), candidate).verdict == "PASS"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("value", "code"),
    [(9.0, "out_of_tolerance"), (1.0, "out_of_tolerance"), (math.nan, "non_finite")],
)
def test_each_value_of_a_step_is_judged(logged, order, value, code):
    both = interleaved(*[run(), run(at7=value)][::order])
    assert outline(logged(run(), both)) == [("FAIL", code, "loss", 7)]
    assert outline(logged(both, run())) == [("FAIL", code, "loss", 7)]


def test_values_that_both_sides_have_are_paired_in_any_order(logged):
    baseline = interleaved(run(), other())
    assert logged(baseline, interleaved(other(), run())).verdict == "PASS"
    moved = interleaved(run(at4=7.25), other())
    assert outline(logged(baseline, moved, atol=0.24)) == [("FAIL", "out_of_tolerance", "loss", 4)]
    assert logged(baseline, moved, atol=0.25).verdict == "PASS"
    assert logged(baseline, moved, steps="5:").verdict == "PASS"


def test_passes_that_both_sides_have_are_paired(logged):
    baseline = run() + other(1, 8)
    assert logged(baseline, baseline).verdict == "PASS"
    for value in (9.0, math.nan):
        (found,) = logged(baseline, run(at11=value) + other(1, 8)).findings
        assert (found.name, found.step) == ("loss", 11)
    later = [(step + 1, loss) for step, loss in baseline]
    assert logged(baseline, later, step_offset=-1).verdict == "PASS"


@pytest.mark.parametrize("name", ["csv", "events", "console"])
def test_a_finished_pass_on_one_side_is_held_against_the_other(curves, name):
    once = WRITERS[name](run())
    for earlier in (run(at7=6.5), [(1, 7.75), (7, 6.5), (END + 1, 4.0)]):
        twice = WRITERS[name](earlier + run())
        for sides in ((once, twice), (twice, once)):
            assert outline(curves(*sides, atol=0.24)) == [("BLOCKED", "repeated_steps", "loss", 7)]
            assert curves(*sides, atol=0.25).verdict == "PASS"


def test_ranks_that_share_a_loss_are_paired_in_other_scalars(curves):
    def ranked(swapped_at=None, order=(0, 1)):
        return [
            {**row, "rank": rank, "acc": 0.25 + (rank ^ (row["step"] == swapped_at)) / 2}
            for row in rows(run())
            for rank in order
        ]

    assert curves(ranked(), ranked(order=(1, 0)), metric="acc").verdict == "PASS"
    assert outline(curves(ranked(), ranked(7), metric="acc")) == [
        ("FAIL", "out_of_tolerance", f"rank{rank} - acc", 7) for rank in (0, 1)
    ]
    assert curves(ranked(), ranked(7)).verdict == curves(ranked(), rows(run())).verdict == "PASS"


def test_an_old_run_does_not_fill_in_for_a_new_one_that_died(logged):
    assert outline(logged(run(), run() + run(1, 2))) == [("FAIL", "missing_steps", None, 3)]
    assert outline(logged(run(), run() + run(5, 6))) == [("FAIL", "missing_steps", None, 7)]


def test_a_whole_pass_is_not_taken_for_a_restart_where_that_is_in_doubt(curves):
    doubt = [("BLOCKED", "repeated_steps", "loss", None)]
    assert outline(curves(rows(run()), rows(run(at7=math.nan) + run()))) == doubt
    assert outline(curves(rows(other() + other() + run()), rows(other() + run()))) == doubt
    assert outline(curves(rows(other() + run()), rows(other(1, 5) + run()))) == doubt
    assert curves(rows(run(1, 3) + run()), rows(run(1, 5) + run())).verdict == "PASS"


def test_each_batch_of_a_step_in_a_case_is_judged(curves):
    whole = case_rows()
    twice = [*edited(whole[:3], 3, global_input_sha256="0" * 64), *whole[2:]]
    assert outline(curves(whole, twice)) == [("BLOCKED", "inputs_differ", "inputs", 3)]
    twice = [*edited(whole[:3], 3, loss=None), *whole[2:]]
    assert outline(curves(whole, twice)) == [("BLOCKED", "missing_value", "loss", 3)]


def test_a_snapshot_keeps_every_value(tmp_path):
    log = write(tmp_path / "run.jsonl", rows(other() + interleaved(run(), other())))
    changed = write(tmp_path / "changed.jsonl", rows(run() + interleaved(run(), other())))
    parity_cli.snapshot(log, golden := tmp_path / "golden.json")
    assert parity_cli.compare_curves(golden, log).verdict == "PASS"
    assert parity_cli.compare_curves(golden, changed).verdict == "FAIL"


def test_ranks_that_both_sides_have_are_paired(curves):
    def ranked(*runs):
        return [{**row, "rank": rank} for rank, points in enumerate(runs) for row in rows(points)]

    baseline = ranked(other(), run())
    assert curves(baseline, baseline).verdict == "PASS"
    assert outline(curves(baseline, ranked(other(), run(at7=1.0)))) == [
        ("FAIL", "out_of_tolerance", "rank1 - loss", 7)
    ]
    assert curves(baseline, ranked(other(), run(), run())).verdict == "BLOCKED"
    restarted = run(1, 4) + other(5, 7) + run(5)
    assert curves(rows(run()), ranked(restarted, restarted)).verdict == "PASS"


@pytest.fixture
def folder(tmp_path):
    """The outline for TensorBoard files of (the time of the first point, points, purge_step)."""
    from torch.utils.tensorboard import SummaryWriter

    def compare(*files):
        for number, (time, points, purge_step) in enumerate(files):
            with SummaryWriter(tmp_path / "new", purge_step=purge_step) as writer:
                for index, (step, loss) in enumerate(points):
                    writer.add_scalar("loss", loss, step, walltime=time + index)
            for file in (tmp_path / "new").iterdir():
                name = f"events.out.tfevents.{time}.host.{number}"
                write(tmp_path / "candidate" / name, file.read_bytes())
                file.unlink()
        baseline = write(tmp_path / "baseline.jsonl", rows(run()))
        return outline(parity_cli.compare_curves(baseline, tmp_path / "candidate").check("curves"))

    return compare


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ([(10, run(at7=1.0), None), (11, run(), None)], [("FAIL", "out_of_tolerance", "loss", 7)]),
        ([(10, run(), None), (11, run(1, 9), None)], []),
        ([(10, other(), None), (50, run(), None)], [("BLOCKED", "repeated_steps", "loss", 1)]),
        ([(10, run(1, 5, at5=math.nan), None), (50, run(5), None)], []),
        ([(10, run(at9=math.nan), None), (50, run(), 0)], []),
        ([(10, run(), None), (50, [], 5)], [("FAIL", "missing_steps", None, 5)]),
        ([(10, run(), None), (50, run(7), 5)], [("BLOCKED", "missing_steps", None, 5)]),
    ],
    ids=["ranks", "equal ranks", "rerun", "restart", "purged", "purged and dead", "purged hole"],
)
def test_the_event_files_of_a_folder(folder, files, found):
    assert folder(*files) == found


def test_a_difference_in_any_value_that_stands_is_found(curves):
    rng = random.Random(1)
    for _ in range(25):
        baseline = []
        for _ in range(rng.randint(1, 3)):
            width = rng.randint(1, 3)
            baseline += [{**r, "loss": rng.random()} for r in log_rows(range(1, 7)) * width]
            baseline[-6 * width :] = sorted(baseline[-6 * width :], key=lambda row: row["step"])
        candidate = [dict(row) for row in baseline]
        assert curves(baseline, candidate).verdict == "PASS"
        rng.choice(candidate)["loss"] = rng.choice([rng.random(), math.nan, -math.inf, None])
        assert curves(baseline, candidate).verdict != "PASS"


def test_a_rank_without_a_loss_on_both_sides_owes_none(curves):
    def stages(norm=1.5, loss=None):
        first = [{"step": step, "rank": 0, "grad_norm": norm} for step, _ in run()]
        last = [{**row, "rank": 1, "grad_norm": 2.5} for row in rows(run())]
        return [row | (loss or {}) for row in first] + last

    assert curves(stages(), stages()).verdict == "PASS"
    assert outline(curves(stages(), stages(1.75))) == [
        ("FAIL", "out_of_tolerance", "rank0 - grad_norm", 1)
    ]
    assert curves(stages(loss={"loss": 1.0}), stages()).verdict == "BLOCKED"
    assert curves(*[stages(loss={"loss": None})] * 2).verdict == "BLOCKED"
