"""Accepting other operators must not accept other results."""

import pytest
import torch
from torch import nn

from parity_cli import compare_ops
from parity_cli.capture import record_ops
from tests.ops.models import Net, batch, record_call, record_step


def nothing(model):
    pass


def record_gradients(run, before=nothing, after=nothing, **options):
    model = Net()
    model.norm.register_buffer("calls", torch.zeros(2))
    before(model)
    with record_ops(run, model, **options):
        model(batch()).sin().mean().backward()
        after(model)
    return run


def first_weight(model):
    return model.blocks[0].up.weight


def count_a_call(model):
    model.norm.calls = model.norm.calls + 1


def drop_a_gradient(model):
    first_weight(model).grad.norm()
    first_weight(model).grad = None


def accepted(a, b, **options):
    return compare_ops(a, b, allow_structure=True, **options)


@pytest.mark.parametrize(
    ("fault", "tensor"),
    [
        ({"before": lambda m: first_weight(m).requires_grad_(False)}, "up.weight.grad"),
        ({"before": lambda m: first_weight(m).register_hook(lambda g: g * 2)}, "up.weight.grad"),
        ({"after": lambda m: first_weight(m).grad.mul_(2)}, "up.weight.grad"),
        ({"after": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e-3)}, ".grad"),
        ({"after": drop_a_gradient}, "up.weight.grad"),
        ({"after": count_a_call}, "norm.calls"),
    ],
    ids=["frozen", "hook", "scaled", "clipped", "dropped", "buffer"],
)
def test_gradients_and_buffers_that_no_operator_reads_are_judged(tmp_path, fault, tensor):
    a, b = record_gradients(tmp_path / "a"), record_gradients(tmp_path / "b", **fault)

    for report in (accepted(a, b), accepted(b, a, rtol=1e-3)):
        assert report.verdict == "FAIL"
        assert tensor in report.findings[0].details["tensor"]


def test_a_clip_that_does_not_bite_and_ignored_or_unrecorded_state_pass(tmp_path):
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()

    a = record_gradients(tmp_path / "a")
    counted = record_gradients(tmp_path / "counted", after=count_a_call)
    narrow = record_gradients(tmp_path / "narrow", modules="blocks")

    assert accepted(a, record_gradients(tmp_path / "b", after=clip)).verdict == "PASS"
    assert accepted(a, counted, ignore=["norm.calls"]).verdict == "PASS"
    assert "norm.calls" not in (narrow / "ops/rank0.jsonl").read_text()


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        pytest.param(lambda y: y, torch.neg, "FAIL", id="sign"),
        pytest.param(lambda y: y, torch.neg_, "FAIL", id="in-place"),
        pytest.param(lambda y: y, lambda y: y.half(), "FAIL", id="cast"),
        pytest.param(torch.sum, lambda y: y.sum() / 2, "FAIL", id="scaled-loss"),
        pytest.param(torch.sum, lambda y: y.sum(0), "FAIL", id="other-reduction"),
        pytest.param(lambda y: y[0], lambda y: y[1], "FAIL", id="other-view"),
        pytest.param(lambda y: y, torch.clone, "PASS", id="copy"),
        pytest.param(torch.sum, lambda y: y.sum().item(), "PASS", id="item"),
        pytest.param(torch.sum, lambda y: (y.sum(), y.abs().max()), "PASS", id="logged"),
        pytest.param(lambda y: y * 2, lambda y: (y + y).norm(), "PASS", id="replaced-and-logged"),
    ],
)
def test_what_a_forward_pass_ends_with_is_judged(tmp_path, ours, theirs, verdict):
    a = record_call(tmp_path / "a", lambda x: ours(x.exp()), batch())
    b = record_call(tmp_path / "b", lambda x: theirs(x.exp()), batch())

    assert (accepted(a, b).verdict, accepted(b, a).verdict) == (verdict, verdict)


def test_a_view_of_other_elements_is_blamed_however_late_it_is_read(tmp_path):
    def run(x, row):
        view = x[row]
        return view + x[7].sin().cos().exp().tanh()

    a, b = (record_call(tmp_path / str(row), run, batch(), row) for row in (0, 1))

    assert accepted(a, b).first_divergence.name == "aten::select.int"


@pytest.mark.parametrize(("lr", "verdict"), [(1e-2, "PASS"), (2e-2, "BLOCKED")])
def test_controls_do_not_admit_any_result_of_unpaired_operators(tmp_path, lr, verdict):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, foreach=False)
    baseline, *controls = (record_step(tmp_path / run) for run in "abcd")

    candidate = record_step(tmp_path / "candidate", model, optimizer=optimizer)

    assert accepted(baseline, candidate, control=controls).verdict == verdict


def test_another_argument_with_the_same_result_is_a_note(tmp_path):
    a, b = (record_call(tmp_path / str(n), torch.clamp, batch(), None, n) for n in (50, 60))

    report = compare_ops(a, b)

    assert report.verdict == "PASS"
    assert "has (max=60), and had (max=50)" in report.check("ops").notes[0]


@pytest.mark.parametrize(
    ("end", "verdict"), [(lambda y: y[:-1], "FAIL"), (lambda y: y.view(-1), "PASS")]
)
def test_a_pass_may_not_end_in_a_slice_that_only_one_side_takes(tmp_path, end, verdict):
    a = record_call(tmp_path / "a", torch.sin, batch())
    b = record_call(tmp_path / "b", lambda x: end(x.sin()), batch())

    assert accepted(a, b).verdict == accepted(b, a).verdict == verdict
