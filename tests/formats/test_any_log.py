"""The general reader of console logs: what it reads, and what it will not guess."""

import math
import random
import re

import pytest

from parity_cli import compare, inspect
from parity_cli.model.errors import EvidenceError
from parity_cli.readers import limits, text
from parity_cli.readers.curves import lines
from tests.formats.log_styles import FURTHER, LOSSES, STYLES, TENS, Style
from tests.formats.reading import curve, points, read, resolution, write

PLAIN = STYLES["words"].log()
POINTS = dict(zip(TENS, LOSSES, strict=True))


def steps_and_losses(found):
    loss = curve(found)
    assert not found.problems
    return loss.steps.tolist() if loss.has_steps else None, loss.values.tolist()


@pytest.mark.parametrize("name", STYLES)
def test_a_style_is_read(name):
    found = read(STYLES[name].log())

    assert steps_and_losses(found) == (STYLES[name].steps, LOSSES)
    assert resolution(found) == ("decimals", 4)


@pytest.mark.parametrize("name", STYLES)
def test_a_changed_or_diverged_loss_is_seen_in_every_style(name):
    for changed in (4.0520, math.nan, math.inf):
        losses = [*LOSSES[:2], changed, *LOSSES[3:]]

        assert repr(steps_and_losses(read(STYLES[name].log(losses)))[1]) == repr(losses)


@pytest.mark.parametrize("name", STYLES)
def test_where_a_block_of_the_file_ends_makes_no_difference(name, monkeypatch):
    monkeypatch.setattr(lines, "line_blocks", lambda file, _: text.line_blocks(file, 64))

    assert steps_and_losses(read(STYLES[name].log())) == (STYLES[name].steps, LOSSES)


@pytest.mark.parametrize("name", FURTHER)
def test_a_further_style_is_read_right_or_refused(tmp_path, name):
    style = FURTHER[name]
    file = write(tmp_path, {"a.log": style.log()}) / "a.log"

    if name == "julia":
        assert compare(file, file, only=["curves"]).verdict == "BLOCKED"
    else:
        assert steps_and_losses(read(file)) == (style.steps, LOSSES)


def random_log(draw):
    """A log in a random layout, and the loss and gradient norm at each of its steps."""
    pick = draw.choice
    prefix = pick(["", "[rank0]:", "0: ", "\x1b[36m(Worker pid=41)\x1b[0m ", "node-3: "])
    prefix += pick(
        ["", "2031-03-04 10:00:{tick:02},120 ", "[03/04 10:{tick:02}:00] ", "10:{tick:02}:07 | "]
    )
    prefix += pick(["", "INFO ", "[INFO] ", "INFO:__main__:", "train.py:88 - ", "- fit - INFO - "])
    bind, join = pick([": ", "=", " ", " = ", ":"]), pick([" ", ", ", " | ", "\t", " - ", "; "])
    number = pick(["{:.4f}", "{:.6e}", "{!r}", "{:9.5f}", "\x1b[1m{:.3f}\x1b[0m"])
    count = pick(["{}", "{:,}", "{:06}", "{}/9000", "[{:5}/ 9000]"])
    step_key = pick(["step", "Step", "iter", "global_step", "Iteration", "it"])
    loss_key = pick(["loss", "Loss", "train_loss", "train/loss", "train loss", "total_loss"])
    norm_key = pick(["grad_norm", "gnorm", "grad norm"])
    extras = [("loss_scale", "1024"), ("aux_loss", "0.0123"), ("tokens", "1.2M"), ("lr", "3e-04")]
    extras += [("time", "12.5ms"), ("mem", "1,204 MiB"), ("val_loss", "9.5000"), ("epoch", "1")]
    extras = draw.sample(extras, draw.randrange(5))
    order = draw.sample(range(3 + len(extras)), 3 + len(extras))
    mean, copies, end = pick(["", " (7.1234)"]), pick([1, 1, 2]), pick(["\n", "\r\n"])
    chatter = ["", "", "", "saving to /runs/7/step_5", "loss scale: 512", "Loaded 12 of 40 shards"]
    chatter += ["eval step {step} loss 9.25", "\r 25%|██  | 1/4 [00:01<00:03, 1.0it/s]\r"]
    first, every = pick([0, 1, 995]), pick([1, 5, 100])
    log, expected = "lr = 0.1\nsteps: 9000\n", {}
    for step in range(first, first + every * draw.randrange(3, 12), every):
        values = [draw.uniform(0.01, 12), draw.uniform(0.1, 50)]
        values[0] = pick([math.nan, math.inf]) if draw.random() < 0.05 else values[0]
        loss, norm = map(number.format, values)
        fields = [
            (step_key, count.format(step)),
            (loss_key, loss + mean),
            (norm_key, norm),
            *extras,
        ]
        line = prefix.format(tick=step % 60) + join.join(bind.join(fields[i]) for i in order)
        log += (line + end) * copies + pick(chatter).format(step=step) + end
        expected[step] = [
            float(x.strip("\x1b[").removeprefix("1m").split("\x1b")[0]) for x in (loss, norm)
        ]
    return log, expected


def test_known_curves_come_back_from_random_layouts():
    for seed in range(300):
        log, expected = random_log(random.Random(seed))
        found = read(log)
        norms = points(found, "grad_norm")
        both = {step: [loss, norms[step]] for step, loss in points(found).items()}

        assert (repr(both), curve(found).has_steps) == (repr(expected), True), log
        assert not found.problems, log


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("step {s} d_loss {x} g_loss 1.{s}", ["d_loss", "g_loss"]),
        ("gen: step {s} loss {x}\ndisc: step {s} loss 1.{s}", ["loss (1)", "loss (2)"]),
        ("step {s} gen: loss {x} disc: loss 1.{s}", ["loss (1)", "loss (2)"]),
        ("step {s} loss [{x}, 1.{s}]", ["loss (1)", "loss (2)"]),
    ],
)
def test_equally_good_readings_are_named_with_the_flag_that_chooses(tmp_path, line, choices):
    log = "".join(line.format(s=s, x=x) + "\n" for s, x in POINTS.items())
    file = write(tmp_path, {"a.log": log}) / "a.log"
    (finding, *_) = compare(file, file, only=["curves"]).checks[0].findings

    assert (finding.code, "--metric" in finding.details["next"]) == ("ambiguous", True)
    assert read(log).ambiguous["loss"] == choices
    assert points(read(log), choices[0]) == POINTS


@pytest.mark.parametrize("loss", ["3,105", "3,1", "3.1/3.4", "3.13.2", "3.1NCCL", "NCCL WARN"])
def test_a_loss_in_doubt_is_reported_at_its_line(loss):
    log = "".join(f"step {s} loss: {x}\n" for s, x in POINTS.items())
    found = read(f"{log}step 90 loss: {loss}\n")

    assert (points(found), found.problems[0].line) == (POINTS, 9)


@pytest.mark.parametrize(
    "log",
    [
        "Namespace(steps=100, loss=0.5, lr=0.1)\n",
        "box_loss: 0.05\ncls_loss: 0.5\nloss: 1.5\n",
        "".join(f"step {s} loss scale: {2**s}\n" for s in range(9)),
        "".join(f"step {s} val loss {x}\n" for s, x in POINTS.items()),
        "".join(f"{s} steps {x} loss 0.001 lr\n" for s, x in POINTS.items()),
    ],
)
def test_what_holds_no_training_loss_never_passes(tmp_path, log):
    file = write(tmp_path, {"a.log": log}) / "a.log"

    assert compare(file, file, only=["curves"]).verdict == "BLOCKED"


def test_figures_of_unknown_names_are_there_for_metric_to_choose():
    found = read("".join(f"iter {s}: J={x}\n" for s, x in POINTS.items()))

    assert (found.roles, points(found, "J")) == ({}, POINTS)


def test_a_remark_on_a_diverged_step_counts():
    assert math.isnan(points(read(PLAIN + "WARNING: loss is nan at step 85, skipping\n"))[85])


def test_a_divergence_at_no_known_step_blocks():
    assert read(PLAIN + "Loss is nan, stopping training\n").problems[0].line == 15


def test_keras_diverging_within_an_epoch():
    log = STYLES["keras"].log(LOSSES[:2]) + "Epoch 3/8\n\r 7/40 [>....] - ETA: 1s - loss: nan\n"

    assert math.isnan(points(read(log))[3])


def test_a_later_stage_that_counts_otherwise_is_not_dropped():
    later = "".join(f"Epoch {epoch} loss 1.{epoch}\n" for epoch in (1, 2, 3))

    assert read(PLAIN + later).ambiguous["loss"] == ["loss (1)", "loss (2)"]


def test_in_a_folder_a_table_is_preferred_to_a_log(tmp_path):
    found = read(write(tmp_path, {"train.log": PLAIN, "losses.csv": "step,loss\n1,2.5\n"}))

    assert (points(found), "not train.log" in found.notes[0]) == ({1: 2.5}, True)


def test_ranks_with_their_own_values_are_kept_apart():
    log = "".join(
        f"Step: {s}, Rank: {r}, loss = {x + r}\n" for s, x in POINTS.items() for r in (0, 1)
    )

    assert (read(log).runs, points(read(log, run="rank0"))) == (["rank0", "rank1"], POINTS)


@pytest.mark.parametrize("name", ["two counters", "meters", "bare pair"])
def test_a_resume_in_a_later_epoch_is_counted_as_the_whole_run_is(tmp_path, name):
    style = STYLES[name]
    whole = style.log([*LOSSES, *LOSSES[:4]])
    resumed = whole[len(style.log(LOSSES[:4])) - len(style.end) :]
    wrong = resumed.replace("3.4486", "3.4487")
    write(tmp_path, {"a.log": whole, "b.log": resumed, "c.log": wrong})
    reports = [compare(tmp_path / "a.log", tmp_path / b, resume=True) for b in ("b.log", "c.log")]

    assert [report.verdict for report in reports] == ["PASS", "FAIL"]


def test_the_report_and_inspect_show_a_line_and_what_was_taken(tmp_path):
    file = write(tmp_path, {"a.log": PLAIN}) / "a.log"
    shown = (
        "line 7, 'step 10 loss 4.8123 lr 0.001', was read as step = 10, loss = 4.8123, lr = 0.001"
    )

    assert inspect(file)["notes"][0] == shown
    assert compare(file, file).checks[0].notes[0] == f"baseline: {shown}"


@pytest.mark.parametrize("name", ["LOG_RECORDS", "LOG_SHAPES"])
def test_a_log_past_a_limit_is_refused(monkeypatch, name):
    log = "".join(f"{'ab' * s}: step {s} loss 1.5\n" for s in range(1, 9))
    monkeypatch.setattr(limits, name, limits.Limit("things", 8))
    assert len(points(read(log))) == 8

    monkeypatch.setattr(limits, name, limits.Limit("things", 7))
    with pytest.raises(EvidenceError, match="over the limit on things"):
        read(log)


def test_a_record_past_the_limit_on_length_is_reported():
    long = f"step 90 loss 3.1 lr 0.001 {'x' * limits.LOG_RECORD_CHARACTERS.most}\n"

    assert read(PLAIN + long).problems[0].line == 15
    assert not read(PLAIN + "loss " * 10_000 + "1\n").problems


def test_a_row_is_never_called_a_step(tmp_path, parity):
    style = STYLES["no counter"]
    write(tmp_path, {"a.log": style.log(), "b.log": style.log().replace("4.0519", "4.0619")})
    shown = parity("compare-curves", tmp_path / "a.log", tmp_path / "b.log").out

    assert "8 rows compared" in shown
    assert "row 3, loss" in shown
    assert not re.search(r"steps? +\d|\d steps?", shown)


@pytest.mark.parametrize(
    ("start", "usual", "odd"),
    [
        ("", "epoch {} loss {}", "New best! epoch {} loss {}"),
        ("", "step {} loss {}", "Saving checkpoint...step {} loss {}"),
        ("seed: 1\nepoch  loss  acc\n", "{}  {}  0.5", "{}  **{}**  0.5 (best)"),
        ("seed: 1\nepoch  val_loss  loss\n", "{}      9.1234    {}", "{}                {}"),
    ],
)
def test_a_record_with_a_remark_or_a_blank_is_not_lost(start, usual, odd):
    records = ((usual if n % 3 else odd).format(n, loss) for n, loss in enumerate(LOSSES, 1))

    assert points(read(start + "\n".join(records) + "\n")) == dict(enumerate(LOSSES, 1))


@pytest.mark.parametrize(("second", "steps"), [(0.25, []), (0.5, [80])])
def test_a_second_sparser_loss_is_compared(tmp_path, second, steps):
    logs = {
        name: "".join(
            f"G step {step} loss {loss}\n" + {40: "D step 40 loss 0.75\n"}.get(step, "")
            for step, loss in POINTS.items()
        )
        + f"D step 80 loss {last}\n"
        for name, last in (("a.log", 0.25), ("b.log", second))
    }
    folder = write(tmp_path, logs)
    report = compare(folder / "a.log", folder / "b.log")

    assert ([found.step for found in report.findings], report.passed) == (steps, not steps)


@pytest.mark.parametrize(
    ("line", "closes", "place"),
    [
        ("loss {x}", "Evaluating...\n", 1),
        ("step {s} loss {x}", "Evaluating...", 50),
        ("step {s} avg_loss {x}", "step {s} loss 9.{e} acc 0.5\n", 50),
        ("loss {x}", "Epoch {e}: loss 9.{e} acc 0.5\n", 5),
        ("grad norm: {x}\nstep {s} loss 1.{n}", "", 50),
        ("[{s}/80] loss 1.{n}\ngrad_norm {x}", "", 50),
        ("step {s} loss 1.{n}\nEvaluating...\ngrad_norm {x}", "", 50),
        ("step {s} loss 1.{n}\niter {s} grad_norm {x}", "", 50),
        ("grad_norm {x}\ngrad_norm 0.{n}\nstep {s} loss 1.{n}", "", 9),
        ("{{'loss': 1.{n}, 'learning_rate': 0.1, 'epoch': {n}.0}}\ngrad norm: {x}", "", 5),
        ("lr {x}\nstep {s} loss 1.{n}", "", 50),
    ],
)
def test_a_figure_of_training_is_judged_wherever_it_stands(tmp_path, line, closes, place):
    log = Style(line, None, closes=closes, end="\n").log()
    write(tmp_path, {"a.log": log, "b.log": log.replace(str(LOSSES[4]), "3.7025")})

    assert compare(tmp_path / "a.log", tmp_path / "a.log").passed
    assert [f.step for f in compare(tmp_path / "a.log", tmp_path / "b.log").findings] == [place]


def test_an_epoch_that_is_taken_for_an_evaluation_is_still_judged(tmp_path):
    steps = [10, 20, 30, 5, 15, 25, 35, 45]
    records = (
        f"step {s} loss {x}\n" + "Evaluating...\n" * (s == 30)
        for s, x in zip(steps, LOSSES, strict=True)
    )
    log = "".join(records)
    write(tmp_path, {"a.log": log, "b.log": log.replace(str(LOSSES[4]), "3.7025")})

    assert compare(tmp_path / "a.log", tmp_path / "b.log").verdict == "FAIL"


@pytest.mark.parametrize("closes", ["Evaluating...\nLoss: 9.{e}1\n", "lr: 0.91\n"])
def test_an_evaluation_or_a_setting_is_not_judged_as_training(tmp_path, closes):
    log = Style("Step {s}\nLoss: {x}", None, closes=closes).log()
    write(tmp_path, {"a.log": log, "b.log": log.replace("9.11", "9.15")})

    assert compare(tmp_path / "a.log", tmp_path / "b.log").passed


@pytest.mark.parametrize(("key", "verdict"), [("nll", "FAIL"), ("cost", "PASS")])
def test_a_loss_of_another_name_counts_beside_an_unmarked_evaluation(tmp_path, key, verdict):
    def log(slip):
        lines = []
        for step in range(1, 61):
            lines.append(f"step {step} {key} {3 / step**0.3 + slip * (step == 47):.4f} lr 0.001\n")
            lines += [f"step {step} loss {40 / step:.4f} acc 0.5\n"] * (step % 10 == 0)
        return "".join(lines)

    folder = write(tmp_path, {"a.log": log(0), "b.log": log(0.5)})
    report = compare(folder / "a.log", folder / "b.log")

    assert report.verdict == verdict
    assert report.passed or report.first_divergence.step == 47
