import hashlib
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from parity_cli.capture import Recorder
from tests.causes.runs import compared, found, noisy, place, weights, write_rows

SQUARE = "2.weight"


def train(folder, *, prepare=None, backward=None, before_step=None, bf16=False, **recorder):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with torch.no_grad():
        prepare and prepare(model, optimizer)
    with Recorder(folder, model, optimizer, **recorder) as record:
        for step in range(1, 4):
            before_step and before_step(step, optimizer)
            batch = torch.randn(16, 16, generator=torch.Generator().manual_seed(step))
            record.batch(batch)
            with torch.autocast("cpu") if bf16 else nullcontext():
                loss = model(batch).float().square().mean()
            loss.backward()
            backward and backward(model)
            optimizer.step()
            record.step(loss=loss)
            optimizer.zero_grad()


def weight(change):
    return {
        "prepare": lambda model, _: model[2].weight.copy_(change(model[2].weight.clone(), model))
    }


def doubled(model):
    for parameter in model.parameters():
        parameter.grad *= 2


FAULTS = {
    "transposed": (weight(lambda w, _: w.T), (1, "start", SQUARE)),
    "permuted": (weight(lambda w, _: w.roll(16, 0)), (1, "start", SQUARE)),
    "swapped": (weight(lambda _, model: model[4].weight), (1, "start", SQUARE)),
    "zeroed": (weight(lambda w, _: w.index_fill(0, torch.arange(16), 0)), (1, "start", SQUARE)),
    "cast": (weight(lambda w, _: w.bfloat16()), (1, "start", SQUARE)),
    "localized": (weight(lambda w, _: w.index_fill(0, torch.tensor(3), 1)), (1, "start", SQUARE)),
    "offset": (weight(lambda w, _: w + 0.01), (1, "start", SQUARE)),
    "scaled": ({"backward": doubled}, (1, "backward", "4.bias")),
    "frozen": (
        {"prepare": lambda model, _: model[2].weight.requires_grad_(False)},
        (1, "backward", SQUARE),
    ),
    "state_lost": (
        {"before_step": lambda step, optimizer: step == 3 and optimizer.state.clear()},
        (3, "optimizer", "0.weight"),
    ),
    "config": (
        {"prepare": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0.5)},
        (2, "optimizer", "0.weight"),
    ),
    "replica_drift": (
        {"prepare": lambda model, _: setattr(model[4], "weight", model[2].weight)},
        (1, "start", "4.weight"),
    ),
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_recorded_fault_is_placed_and_named(tmp_path, code):
    fault, first = FAULTS[code]
    train(tmp_path / "a")
    train(tmp_path / "b", **fault)

    report = compared(tmp_path)

    assert (place(report.first_divergence), report.causes[0].code) == (first, code)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("backward", "codes"), [(doubled, ["scaled"]), (None, [])])
def test_recorded_noise_hides_no_factor_and_makes_none(tmp_path, bf16, backward, codes):
    train(tmp_path / "a", bf16=bf16)
    precision = "bfloat16" if bf16 else "float32"
    train(tmp_path / "b", bf16=bf16, backward=backward, control=1, control_precision=precision)

    report = compared(tmp_path)

    assert (report.verdict, [cause.code for cause in report.causes]) == ("FAIL", codes)


def test_an_operator_is_finer_than_its_module_and_shows_its_factor(tmp_path):
    for side, factor in (("a", 1.0), ("b", 0.5)):
        scale = torch.tensor(factor)

        def scaled(model, _, scale=scale):
            model[1].forward = lambda x: x * scale

        train(tmp_path / side, prepare=scaled, ops=[1])

    report = compared(tmp_path)

    assert place(report.first_divergence) == (1, "forward", "1/aten::mul.Tensor")
    assert (report.causes[0].code, report.causes[0].data["factor"]) == ("scaled", 0.5)


def summaries(tensors, stage, step=1, replicas_equal=True):
    """Rows of case evidence, which has no sketches."""
    return [
        {"step": step, "stage": stage, "name": name, "rank": 0, "finite": True}
        | {"global_shape": list(tensor.shape), "dtype": "float32"}
        | {"l2": float(np.linalg.norm(wide := tensor.astype(float))), "sum": float(wide.sum())}
        | {"min": float(wide.min()), "max": float(wide.max())}
        | {"sha256": hashlib.sha256(tensor.tobytes()).hexdigest(), "comparison": "numeric_global"}
        | {"replica": {"replicas_equal": replicas_equal}}
        for name, tensor in tensors.items()
    ]


def compare_summaries(folder, baseline, candidate):
    for side, rows in (("a", baseline), ("b", candidate)):
        write_rows(folder / side, rows, "parameter_probes/rank0.jsonl")
    return compared(folder)


Q = "layers.1.attn.q.weight"


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("scaled", lambda w: w[Q] * 8),
        ("scaled", lambda w: noisy(w, 1e-3)[Q] * -1),
        ("offset", lambda w: w[Q] + 0.25),
        ("zeroed", lambda w: w[Q] * 0),
        ("swapped", lambda w: w["layers.2.attn.q.weight"]),
        ("permuted", lambda w: w[Q][::-1]),
        (None, lambda w: noisy(w, 1e-2)[Q]),
        (None, lambda _: weights(seed=4)[Q]),
    ],
)
def test_what_summaries_alone_show(tmp_path, code, change):
    sides = weights(), weights() | {Q: change(weights())}

    report = compare_summaries(tmp_path, *(summaries(s, "main_grad_before_clip") for s in sides))

    assert (report.verdict, found(report)) == ("FAIL", [(code, Q)] if code else [])


def test_replicas_that_part_are_a_fault_of_the_reduction(tmp_path):
    sides = (
        summaries({Q: weights()[Q]}, "main_grad_before_clip", 1, same) for same in (True, False)
    )

    report = compare_summaries(tmp_path, *sides)

    assert place(report.first_divergence) == (1, "reduction", Q)
    assert found(report) == [("replica_drift", Q)]


def test_a_summary_that_stays_through_a_step_is_frozen(tmp_path):
    start, trained = weights(), noisy(weights(), 0.1)
    sides = (
        summaries(start, "model_before") + summaries(after, "main_after_optimizer")
        for after in (trained, trained | {Q: start[Q]})
    )

    assert found(compare_summaries(tmp_path, *sides)) == [("frozen", Q)]


def test_activations_that_do_not_line_up_are_not_said_to_agree(tmp_path):
    for side, shift in (("a", 0), ("b", 1)):
        torch.manual_seed(0)
        model, inputs, labels = nn.Linear(4, 4), torch.randn(8, 4), torch.randn(8, 4).roll(shift, 0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Recorder(tmp_path / side, model, optimizer) as record:
            record.batch({"inputs": inputs, "labels": labels})
            loss = (model(inputs) - labels).square().mean()
            loss.backward()
            optimizer.step()
            record.step(loss=loss)

    first = compared(tmp_path).first_divergence

    assert (first.stage, first.last_agreed.stage) == ("loss", "start")
    assert "agree" not in first.record_next
