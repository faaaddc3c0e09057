"""Console logs. Each line is built with its tool's own format string."""

import pytest

from parity_cli.model.errors import EvidenceError, UsageError
from tests.formats.reading import LOSSES, curve, points, read, resolution

MEGATRON = (
    " [2025-01-01 10:00:00] iteration {step:8d}/{total:8d} | consumed samples: {step:12d} |"
    " elapsed time per iteration (ms): 250.0 | learning rate: 1.000000E-04 |"
    " lm loss: {loss:.6E} | load_balancing_loss: 1.000000E+00 | loss scale: 1.0 |"
    " grad norm: 1.500 | number of nan iterations:   0 |"
)
TORCHTITAN = (
    "[titan] 2025-01-01 10:00:00,000 - root - INFO - \x1b[31mstep: {step:2}"
    "  \x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  1.5000"
    "  memory:  2.00GiB(5.66%)  tps: 12,345  mfu: N/A\x1b[39m"
)
NANOGPT = "iter {step}: loss {loss:.4f}, time 250.00ms, mfu -100.00%"
LLMC = (
    "step {step:4d}/{total} | loss {loss:7.6f} (+nanz)| norm 1.5000 (+nanz)| lr 1.00e-04 |"
    " 250.00 ms | 40.0% bf16 MFU | 12345 tok/s"
)
# The line of a step, the line of an evaluation, and the resolution of the loss.
DIALECTS = {
    "megatron": (
        MEGATRON,
        " validation loss at iteration 2 | lm loss value: 9.000000E+00 | lm loss PPL: 8.1E+03 |",
        ("significant", 7),
    ),
    "torchtitan": (TORCHTITAN, "INFO - validate step:  2  loss:  9.0000", ("decimals", 5)),
    "nanogpt": (NANOGPT, "step 2: train loss 9.0000, val loss 9.0000", ("decimals", 4)),
    "llm.c file": (
        "s:{step} trl:{loss:.4f} lr:0.000100 norm:1.500",
        "s:2 tel:9.0",
        ("decimals", 4),
    ),
    "llm.c": (LLMC, "val loss 9.000000", ("decimals", 6)),
    "trainer": (
        "\r 50%|█████ | 6/12 [00:01<00:01]\r{{'loss': {rounded}, 'epoch': 0.{step:02}}}",
        "{'eval_loss': 9.0, 'eval_runtime': 0.1, 'epoch': 0.02}",
        ("decimals", 4),
    ),
}


def log(form, losses=LOSSES):
    steps = enumerate(losses, 1)
    return "".join(
        form.format(step=s, total=12, loss=x, rounded=round(x, 4)) + "\n" for s, x in steps
    )


@pytest.mark.parametrize("name", DIALECTS)
def test_the_training_loss_among_other_output(name):
    form, evaluation, expected = DIALECTS[name]
    noise = "{'loss': 'focal', 'eval_steps': 5}\nloading step: 3, loss function ready\n"
    found = read(noise + log(form) + evaluation + "\ndone\n")

    assert points(found) == pytest.approx(dict(enumerate(LOSSES, 1)), abs=5e-5)
    assert (resolution(found), found.problems) == (expected, [])
    assert curve(found).interval_mean == (name in ("megatron", "trainer"))
    assert curve(found).has_steps == (name != "trainer")


@pytest.mark.parametrize("name", DIALECTS)
def test_a_diverged_loss_is_kept(name):
    found = read(log(DIALECTS[name][0], [*LOSSES[:3], float("inf"), float("nan")]))

    assert repr(list(points(found).values())[3:]) == "[inf, nan]"


@pytest.mark.parametrize("name", DIALECTS)
def test_lines_that_were_printed_twice_count_once(name):
    text = log(DIALECTS[name][0])
    twice = "".join(f"{line}\n{line}\n" for line in text.split("\n")[:-1])

    assert points(read(twice)) == points(read(text))


@pytest.mark.parametrize("name", DIALECTS)
def test_a_log_cut_anywhere_in_its_last_line_never_gives_a_wrong_loss(name):
    text = log(DIALECTS[name][0])
    whole = points(read(text))
    assert not read(text[:-1]).problems

    for end in range(text.rindex("\n", 0, -1) + 1, len(text), 2):
        found = read(text[:end])
        assert points(found).items() <= whole.items()
    assert read(text[: text.rindex(f"{LOSSES[-1]:.2f}"[:3]) + 3]).problems[0].line == 12


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (MEGATRON, {"grad_norm": 1.5, "lr": 1e-4, "step_time_seconds": 0.25}),
        (TORCHTITAN, {"tokens_per_second": 12345, "peak_memory_reserved_bytes": 2**31}),
        (NANOGPT, {"step_time_seconds": 0.25}),
        (LLMC, {"grad_norm": 1.5, "step_time_seconds": 0.25, "tokens_per_second": 12345}),
    ],
    ids=["megatron", "torchtitan", "nanogpt", "llm.c"],
)
def test_other_figures_come_in_their_units(form, expected):
    found = read(log(form))

    assert {r: points(found, r)[1] * found.scales.get(r, 1) for r in expected} == expected


def test_a_short_value_in_a_log_is_not_taken_as_rounded():
    found = read(log("iteration {step}/12 | lr: 0.0001 | reduced_train_loss: {loss:.4g}"))

    assert resolution(found, "lr") == ("exact", 0)


@pytest.mark.parametrize("tail", ["iter 13: loss 4.1NCCL WARN\n", "\0" * 40])
def test_a_garbled_line_is_placed(tail):
    assert read(log(NANOGPT) + tail).problems[0].line == 13


def test_pipeline_stages_without_a_loss_are_left_out():
    last, first = log("[rank1]:" + TORCHTITAN), log("[rank0]:" + TORCHTITAN, [-1] * 12)

    assert points(read(last + first)) == points(read(last))


def test_ranks_with_their_own_losses_must_be_chosen():
    first, second = log("[rank0]:" + NANOGPT), log("[rank1]:" + NANOGPT, LOSSES[::-1])

    assert read(first + second).runs == ["rank0", "rank1"]
    assert points(read(first + second, run="rank0")) == points(read(first))


def test_two_records_on_one_line():
    assert points(read(log(NANOGPT).replace("\n", "", 1))) == points(read(log(NANOGPT)))


def test_a_pattern_reads_any_log_and_misses_neither_nan_nor_an_exponent():
    text = "start\nit=1 L=2.5 acc=0.1\nit=2 L=nan acc=0.2\nit=3 L=1.5e-05 acc=0.3\n"
    found = read(text, pattern=r"it=(?P<step>\d+) L=(?P<loss>[\d.]+)(?: acc=(?P<acc>\S+))?")

    assert repr(points(found)) == "{1: 2.5, 2: nan, 3: 1.5e-05}"
    assert points(found, "acc")[1] == 0.1


def test_a_side_that_the_pattern_does_not_fit_is_read_by_its_format():
    assert points(read("step,loss\n1,2.5\n", pattern=r"L=(?P<loss>\S+)")) == {1: 2.5}
    with pytest.raises(EvidenceError, match="no line matches"):
        read("nothing here\n", pattern=r"L=(?P<loss>\S+)")


@pytest.mark.parametrize("pattern", ["(", r"loss (\S+)", r"(?P<step>\d+)"])
def test_a_useless_pattern_is_a_usage_error(pattern):
    with pytest.raises(UsageError, match="Example"):
        read("loss 1\n", pattern=pattern)
