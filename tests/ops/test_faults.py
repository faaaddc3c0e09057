"""One planted fault each, recorded from a real step, must be found at its operator."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from parity_cli import compare, compare_ops
from parity_cli.capture import Recorder, record_ops
from tests.command import ROOT
from tests.ops.models import Net, batch, line_of, record_call, record_step


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return record_step(tmp_path_factory.mktemp("baseline"))


def first(report):
    found = report.findings[0]
    return found.code, found.stage, found.name


def flipped(x):
    return x * -2


def reordered(x):
    return (x * 2).flip(0)


def transposed(x):
    return (x * 2).t()


def cast(x):
    return x.half().float() * 2


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


def test_another_process_writes_the_same_trace(baseline, tmp_path):
    script = f"from tests.ops.models import record_step; record_step({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

    report = compare_ops(baseline, tmp_path)

    assert report.verdict == "PASS"
    assert report.check("ops").compared > 100


@pytest.mark.parametrize(
    ("twist", "code", "operator"),
    [
        (flipped, "output_differs", "aten::mul.Tensor"),
        (reordered, "structure_differs", "aten::flip"),
        (transposed, "structure_differs", "aten::t"),
        (cast, "structure_differs", "aten::_to_copy"),
    ],
)
def test_a_forward_fault_is_located(baseline, tmp_path, twist, code, operator):
    report = compare_ops(baseline, record_step(tmp_path, Net(twist)))

    found = report.findings[0]
    assert first(report) == (code, "forward", f"blocks.1/{operator}")
    assert (Path(found.file).name, found.line) == ("test_faults.py", line_of(twist))
    assert (report.first_divergence.step, report.first_divergence.name) == (1, found.name)
    context = report.check("ops").operators[0].lines
    assert [line.operator for line in context if line.focus] == [operator]
    assert len(context) == 7


@pytest.mark.parametrize(
    ("twist", "operator"), [(reordered, "flip"), (transposed, "t"), (cast, "_to_copy")]
)
def test_accepting_structure_still_blames_an_extra_operator_that_changes_values(
    baseline, tmp_path, twist, operator
):
    report = compare_ops(baseline, record_step(tmp_path, Net(twist)), allow_structure=True)

    assert first(report) == ("input_differs", "forward", f"blocks.1/aten::{operator}")


@pytest.mark.parametrize("bounds", [{}, {"rtol": 0.1}])
def test_a_permutation_by_the_same_operator_is_seen(tmp_path, bounds):
    a = record_call(tmp_path / "a", torch.roll, batch(), 1, 0)
    b = record_call(tmp_path / "b", torch.roll, batch(), 2, 0)

    assert first(compare_ops(a, b, **bounds)) == ("output_differs", "forward", "aten::roll")


def test_a_wrong_custom_backward_is_located(baseline, tmp_path):
    report = compare_ops(baseline, record_step(tmp_path, Net(WrongBackward.apply)))

    assert first(report) == ("output_differs", "backward", "blocks.1/aten::mul.Tensor")
    assert report.findings[0].line == line_of(WrongBackward.backward, 2)
    assert report.check("ops").last_agreed.name.startswith("blocks.1.down/")


def test_a_wrong_in_place_foreach_update_is_located(baseline, tmp_path):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.8, 0.999), foreach=True)

    report = compare_ops(baseline, record_step(tmp_path, model, optimizer=optimizer))

    assert first(report) == ("output_differs", "optimizer", "aten::_foreach_lerp_.Scalar")


def test_a_foreach_update_written_by_hand_names_its_parameter(tmp_path):
    for run, last in (("a", 0.9), ("b", 0.8)):
        model = Net()
        weights = [model.blocks[0].up.weight, model.norm.weight]
        with record_ops(tmp_path / run, model):
            model(batch()).sum().backward()
            with torch.no_grad():
                torch._foreach_mul_(weights, [0.9, last])

    report = compare_ops(tmp_path / "a", tmp_path / "b")

    name = "norm.weight/aten::_foreach_mul_.ScalarList"
    assert first(report) == ("output_differs", "optimizer", name)


def test_running_statistics_are_outputs_of_batch_norm(tmp_path):
    a = record_call(tmp_path / "a", nn.BatchNorm1d(8, momentum=0.1), batch())
    b = record_call(tmp_path / "b", nn.BatchNorm1d(8, momentum=0.2), batch())

    found = compare_ops(a, b).findings[0]

    assert found.name == "aten::native_batch_norm"
    assert found.data["candidate"]["path"] == "running_mean"


def test_other_weights_are_reported_as_an_input(baseline, tmp_path):
    model = Net()
    model.blocks[2].up.bias.data[0] += 1

    report = compare_ops(baseline, record_step(tmp_path, model))

    assert first(report) == ("input_differs", "forward", "blocks.2.up/aten::addmm")
    assert "blocks.2.up.bias" in report.findings[0].details["tensor"]


def test_a_fault_in_a_later_micro_batch_is_not_placed_before_its_cause(tmp_path):
    for run, twist in (("a", lambda x: x * 2), ("b", WrongBackward.apply)):
        model = Net(twist)
        with record_ops(tmp_path / run, model):
            model(batch()).sum().backward()
            model(batch() if run == "a" else batch().clone())

    report = compare_ops(tmp_path / "a", tmp_path / "b")

    assert [found.code for found in report.findings] == ["output_differs", "structure_differs"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param(lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True), id="shape"),
        pytest.param(lambda x: x.to(torch.int32), lambda x: x.to(torch.int64), id="dtype"),
        pytest.param(lambda x: x[0], lambda x: x[1], id="view"),
        pytest.param(lambda x: x.long() + 2**60, lambda x: x.long() + (2**60 + 1), id="int64"),
        pytest.param(lambda x: x * 1j, lambda x: x * -1j, id="complex"),
        pytest.param(lambda x: x.bfloat16() * 2, lambda x: x.bfloat16() * -2, id="bfloat16"),
        pytest.param(
            lambda x: x.masked_fill(x > 1, math.inf) * 2,
            lambda x: x.masked_fill(x > 1, math.inf) * 3,
            id="beside-an-inf",
        ),
    ],
)
@pytest.mark.parametrize("bounds", [{}, {"rtol": 0.1}])
def test_differences_that_a_norm_cannot_see(tmp_path, ours, theirs, bounds):
    a, b = record_call(tmp_path / "a", ours, batch()), record_call(tmp_path / "b", theirs, batch())

    assert compare_ops(a, b, **bounds).verdict == "FAIL"


def test_zeros_of_either_sign_and_two_spellings_of_a_view_agree(tmp_path):
    a = record_call(tmp_path / "a", lambda x: x.view(4, 16) * 0.0, batch())
    b = record_call(tmp_path / "b", lambda x: x.view(-1, 16) * -0.0, batch())

    assert compare_ops(a, b).verdict == "PASS"


def test_the_first_nan_of_one_side_is_found_behind_a_shared_mask(tmp_path):
    def run(x, shift):
        return (x.masked_fill(x > 1, -math.inf).softmax(1) + shift).log()

    a, b = (record_call(tmp_path / str(s), run, batch(), s) for s in (0.1, -0.1))

    report = compare_ops(a, b)

    named = [(found.code, found.name) for found in report.findings]
    assert named == [("output_differs", "aten::add.Tensor"), ("non_finite", "aten::log")]


def test_the_same_nan_on_both_sides_is_a_note_and_no_divergence(tmp_path):
    a, b = (record_call(tmp_path / run, lambda x: x.log() + 1, batch()) for run in "ab")

    report = compare_ops(a, b)

    assert (report.verdict, report.first_divergence) == ("PASS", None)
    assert "first NaN, on both sides: aten::log" in report.check("ops").notes[0]


@pytest.mark.parametrize(("rtol", "verdict"), [(1.9e-3, "PASS"), (0.9e-3, "FAIL")])
def test_bounds_apply_to_l2_norms(tmp_path, rtol, verdict):
    a = record_call(tmp_path / "a", torch.mul, batch(), 1.0)
    b = record_call(tmp_path / "b", torch.mul, batch(), 1.001)
    policy = {"rules": [{"match": "aten::mul*", "check": "ops", "rel_l2": rtol}]}

    assert compare_ops(a, b, rtol=rtol).verdict == verdict
    assert compare_ops(a, b, policy=policy).verdict == verdict
    policy["rules"][0]["atol"] = 1e3  # a further bound of the rule must not replace it
    assert compare_ops(a, b, policy=policy).verdict == verdict


def test_the_suggested_bound_passes(baseline, tmp_path):
    candidate = record_step(tmp_path, Net(lambda x: x * 2.001))

    words = compare_ops(baseline, candidate).findings[0].details["passes"].split()

    rtol = float(words[words.index("--rtol") + 1])
    assert compare_ops(baseline, candidate, rtol=rtol).verdict == "PASS"
    assert compare_ops(baseline, candidate, rtol=rtol / 2).verdict == "FAIL"


def test_harmless_extra_operators_fail_unless_structure_is_accepted(baseline, tmp_path):
    def logged(x):
        with torch.no_grad():
            x * 5  # the same operator as the one that follows
        return x * 2

    candidate = record_step(tmp_path, Net(logged))

    strict = compare_ops(baseline, candidate)
    assert [found.code for found in strict.findings] == ["structure_differs"]
    assert strict.findings[0].line == line_of(logged, 2)
    assert compare_ops(baseline, candidate, allow_structure=True).verdict == "PASS"


@pytest.mark.parametrize(("last", "verdict"), [(lambda x: x + x, "PASS"), (torch.sin, "FAIL")])
def test_a_replaced_last_operator_is_judged_by_its_result(tmp_path, last, verdict):
    a = record_call(tmp_path / "a", lambda x: x.exp() * 2, batch())
    b = record_call(tmp_path / "b", lambda x: last(x.exp()), batch())

    assert "in place of the baseline's aten::mul" in compare_ops(a, b).findings[0].message
    assert compare_ops(a, b, allow_structure=True).verdict == verdict


@pytest.mark.parametrize(("lr", "verdict"), [(1e-2, "PASS"), (2e-2, "FAIL")])
def test_two_implementations_of_an_optimizer_are_judged_by_the_weights(
    baseline, tmp_path, lr, verdict
):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, foreach=False)
    candidate = record_step(tmp_path, model, optimizer=optimizer)

    assert compare_ops(baseline, candidate, allow_structure=True, rtol=1e-5).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "PASS"), (0.5, "FAIL")])
def test_an_extra_last_update_is_judged_by_the_weights(tmp_path, factor, verdict):
    for run in "ab":
        model = Net()
        with record_ops(tmp_path / run, model), torch.no_grad():
            model(batch())
            if run == "b":
                model.norm.weight.mul_(factor)

    for first_side, second_side in ("ab", "ba"):
        report = compare_ops(tmp_path / first_side, tmp_path / second_side, allow_structure=True)
        assert report.verdict == verdict


def test_controls_admit_rounding_and_not_a_fault(baseline, tmp_path):
    def perturbed(seed, twist=lambda x: x * 2):
        model = Net(twist)
        generator = torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            weight.data *= 1 + (2 * torch.rand(weight.shape, generator=generator) - 1) * 2**-22
        return record_step(tmp_path / str(seed), model)

    controls = [perturbed(seed) for seed in (1, 2, 3)]

    benign = perturbed(4)
    assert compare_ops(baseline, benign).verdict == "FAIL"
    assert compare_ops(baseline, benign, control=controls).verdict == "PASS"
    faulty = compare_ops(baseline, perturbed(5, lambda x: x * 2.002), control=controls)
    assert first(faulty) == ("output_differs", "forward", "blocks.1/aten::mul.Tensor")


def test_the_recorder_traces_chosen_steps_for_compare(tmp_path):
    for run, twist in (("a", lambda x: x * 2), ("b", flipped)):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Recorder(tmp_path / run, model, optimizer, ops=[2]) as recorder:
            for step in (1, 2, 3):
                model.blocks[1].twist = twist if step > 1 else model.blocks[0].twist
                recorder.batch(data := batch(step))
                loss = model(data).sin().mean()
                loss.backward()
                optimizer.step()
                recorder.step(loss=loss)
                optimizer.zero_grad()

    report = compare(tmp_path / "a", tmp_path / "b")

    divergence = report.first_divergence
    assert (divergence.step, divergence.name) == (2, "blocks.1/aten::mul.Tensor")
