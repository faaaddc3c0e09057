"""What equal values do not show: where dropout applies, overwritten inputs, and dtypes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from parity_cli.capture import compare_models
from tests.replay.judged import blames, passes
from tests.replay.test_replay import X, changed, net


def unchecked(report):
    return " ".join(item.name for item in report.check("models").not_checked)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.drop(x + m.down(m.act(m.up(m.norm(x))))),
        lambda m, x: x + m.down(m.drop(m.act(m.up(m.norm(x))))),
        lambda m, x: F.dropout(x, 0.1, m.training) + m.down(m.act(m.up(m.norm(x)))),
    ],
)
def test_a_dropout_that_moved(forward, training):
    candidate = changed("2", forward).train(training)
    assert (
        blames(compare_models(net().train(training), candidate, X), "2").code == "dropout_differs"
    )


def test_a_dropout_that_is_applied_twice():
    twice = changed("2", lambda m, x: x + m.drop(m.drop(m.down(m.act(m.up(m.norm(x)))))))
    blames(compare_models(net(), twice, X), "2")
    assert "place of dropout" in unchecked(compare_models(net(), twice, X, forward_only=True))


def test_a_dropout_may_pass_a_relu_a_split_and_a_boundary():
    def split(m, x):
        return x + m.down(torch.cat([m.drop(part).relu() for part in m.up(x).chunk(2, -1)], -1))

    after = changed("1", lambda m, x: x + m.down(m.drop(m.up(x).relu())))
    passes(compare_models(after, changed("1", split), X))
    inside = changed("1", lambda m, x: x + m.down(m.act(m.up(m.norm(x)))))
    inside[1].down.register_forward_hook(lambda m, _, y: F.dropout(y, 0.1))
    passes(compare_models(net(), inside, X))


def test_a_dropout_of_channels():
    layers, function = net(), net()
    layers[1].drop = nn.Dropout1d(0.1)
    del function[1].drop
    function[1].drop = lambda x: F.dropout2d(x[..., None], 0.1)[..., 0]
    blames(compare_models(net(), layers, X), "1")
    passes(compare_models(layers, function, X))


def test_a_recomputed_dropout_counts_once():
    def recomputed(m, x):
        return checkpoint(m.inner, x, use_reentrant=False)

    baseline, candidate = (changed("1", f) for f in (lambda m, x: m.inner(x), recomputed))
    for model in (baseline, candidate):
        model[1].inner = nn.Sequential(nn.Sequential(model[1].drop, model[1].up), model[1].down)
    report = compare_models(baseline, candidate, X)
    passes(report)
    assert "dropout" not in unchecked(report)


def test_dropout_in_fused_attention():
    def attention(dropped):
        def attend(_, x):
            if dropped == "fused":
                return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, scale=0.1)
            weights = (x @ x.mT * 0.1).softmax(-1)
            return (
                F.dropout(weights, 0.2) @ x if dropped == "weights" else F.dropout(weights @ x, 0.2)
            )

        return changed("1.act", attend)

    report = compare_models(attention("fused"), attention("weights"), X)
    passes(report)
    assert not unchecked(report)
    blames(compare_models(attention("fused"), attention("output"), X), "1.act")


def test_an_input_that_only_the_candidate_overwrites():
    keeping, writing = (nn.Sequential(nn.ReLU(inplace), net()) for inplace in (False, True))
    found = blames(compare_models(keeping, writing, X), "0")
    assert found.code == "input_overwritten" and "--ignore 'input.0'" in found.details["next"]
    passes(compare_models(keeping, writing, X, ignore="input.0"))
    passes(compare_models(writing, writing, X))
    assert "input[0]" in unchecked(compare_models(writing, keeping, X))
    ids = torch.arange(5)
    blames(compare_models(lambda x: x + 1, lambda x: x.data.add_(1), ids), "(output)")


def test_a_workspace_and_a_copy_in_float32_may_be_overwritten():
    inputs = {"candidate_inputs": (X, torch.zeros_like(X)), "forward_only": True}
    passes(compare_models(lambda x: x * 2, lambda x, out: out.copy_(x).mul_(2), X, **inputs))
    passes(compare_models(lambda x: x.float() * 2, lambda x: x.float().mul_(2), X.bfloat16()))


@pytest.mark.parametrize(
    ("stored", "returned"), [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)]
)
def test_an_output_of_another_dtype(stored, returned):
    baseline = net().to(stored)
    candidate = changed("3", lambda m, x: F.linear(x, m.weight, m.bias).to(returned)).to(stored)
    found = blames(compare_models(baseline, candidate, X.to(stored)), "(output)")
    assert found.code == "dtype_mismatch"
    passes(compare_models(baseline, candidate, X.to(stored), allow_cast=True))
    passes(compare_models(net(), net().double(), X))
