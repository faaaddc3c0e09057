"""Real training that leaves only ordinary files: curves, saved state and one traced step."""

import copy

import numpy as np
import pytest

from parity_cli.numerics import samples
from tests.causes.runs import compared, found, save, write_rows

torch = pytest.importorskip("torch")
nn = torch.nn


def train(
    folder,
    prepare=lambda model: None,
    *,
    skip=None,
    slow=None,
    restart=None,
    smoothing=0.0,
    beta=0.999,
):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)]
    model = nn.Sequential(*layers)
    prepare(model)
    groups = [
        {"params": [parameter], "lr": 1e-3 if name == slow else 3e-3}
        for name, parameter in model.named_parameters()
        if name != skip
    ]
    optimizer, rows = torch.optim.Adam(groups, betas=(0.9, beta)), []
    fresh = copy.deepcopy(optimizer.state_dict())
    for step in range(1, 9):
        if step == restart:
            optimizer.load_state_dict(fresh)
        outputs = [torch.randn(64, 16)]
        for layer in model:
            outputs.append(layer(outputs[-1]))
            outputs[-1].retain_grad()
        labels = outputs[0][:, :8].argmax(1)
        loss = nn.functional.cross_entropy(outputs[-1], labels, label_smoothing=smoothing)
        loss.backward()
        if step == 1:
            save(folder, trace(model, outputs[1:]), "step1.npz")
        optimizer.step()
        model.zero_grad()
        rows.append({"step": step, "loss": loss.item()})
    write_rows(folder, rows)
    save(folder, {name: value.numpy() for name, value in model.state_dict().items()})
    return optimizer


def trace(model, outputs):
    tensors = {f"act/{n}": output for n, output in enumerate(outputs)}
    tensors |= {f"act_grad/{n}": output.grad for n, output in enumerate(outputs)}
    tensors |= {f"grad/{n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def against_baseline(folder, *arguments, **fault):
    train(folder / "a")
    train(folder / "b", *arguments, **fault)
    return compared(folder)


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "2.weight"])
def test_a_weight_that_the_optimizer_lacks_is_frozen(tmp_path, monkeypatch, name):
    monkeypatch.setattr(samples, "THOROUGH", 100)  # so that products take several boxes

    assert found(against_baseline(tmp_path, skip=name)) == [("frozen", name)]


def test_a_weight_without_a_gradient_is_frozen(tmp_path):
    report = against_baseline(tmp_path, lambda model: model[2].weight.requires_grad_(False))

    assert found(report) == [("frozen", "2.weight")]


def test_a_weight_that_only_moves_slowly_is_not_frozen(tmp_path):
    assert found(against_baseline(tmp_path, slow="2.weight")) == []


def test_a_gradient_that_was_only_not_saved_is_not_frozen(tmp_path):
    against_baseline(tmp_path)
    traced = dict(np.load(tmp_path / "b" / "step1.npz"))
    del traced["grad/2.weight"]
    save(tmp_path / "b", traced, "step1.npz")

    report = compared(tmp_path)

    assert (report.verdict, found(report)) == ("FAIL", [])


@pytest.mark.parametrize("layer", [2, 3], ids=["with parameters", "without"])
def test_a_wrong_backward_pass_is_the_suspect(tmp_path, layer):
    def halve(model):
        model[layer].register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))

    first = against_baseline(tmp_path, halve).first_divergence

    assert (first.name, first.suspect) == (f"act_grad/{layer - 1}", str(layer))
    assert f"the backward pass of {layer}," in first.message


def test_label_smoothing_is_not_a_factor(tmp_path):
    against_baseline(tmp_path, smoothing=0.1)

    report = compared(tmp_path, only="tensors")

    assert (report.first_divergence.name, found(report)) == ("act_grad/4", [])


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"restart": 5}, "state_lost", "counts 4 in the candidate and 8 in the baseline"),
        ({"beta": 0.9}, "config", "betas.1 is 0.999 in the baseline and 0.9 in the candidate"),
    ],
    ids=["restart", "setting"],
)
def test_what_a_saved_optimizer_shows(tmp_path, fault, code, words):
    for side, changes in (("a", {}), ("b", fault)):
        optimizer = train(tmp_path / side, **changes)
        torch.save(optimizer.state_dict(), tmp_path / side / "optimizer.pt")

    (cause,) = compared(tmp_path).causes

    assert cause.code == code
    assert words in cause.message
