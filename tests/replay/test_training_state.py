"""What only training would show: frozen weights, hooks, buffers and noise."""

import pytest
import torch
from torch import nn

from parity_cli.capture import compare_models
from tests.replay.judged import blames, passes
from tests.replay.test_replay import X, changed, net


def test_a_parameter_that_only_one_model_trains():
    frozen = net()
    frozen[1].up.bias.requires_grad_(False)
    assert "candidate only" in blames(compare_models(net(), frozen, X), "1.up").message
    assert "baseline only" in blames(compare_models(frozen, net(), X), "1.up").message
    passes(compare_models(net(), frozen, X, forward_only=True))
    passes(compare_models(net(), frozen, X, ignore="grad/1.up.bias"))
    passes(compare_models(net().requires_grad_(False), frozen, X))


def test_a_hook_on_a_parameters_gradient():
    hooked = net()
    hooked[2].down.weight.register_hook(lambda gradient: gradient * 1.001)
    blames(compare_models(net(), hooked, X), "2.down")


class Averaging(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("average", torch.zeros(16))

    def forward(self, x):
        self.average.data.lerp_(x.detach().mean((0, 1)), self.rate)
        return x.tanh()


@pytest.mark.parametrize(("wrap", "name"), [(nn.Sequential, "0"), (lambda m: m, "(output)")])
def test_a_buffer_that_is_updated_otherwise_or_not_at_all(wrap, name):
    baseline = wrap(Averaging(0.1))
    passes(compare_models(baseline, wrap(Averaging(0.1)), X))
    for rate in (0.11, 0.0):
        found = blames(compare_models(baseline, wrap(Averaging(rate)), X), name)
        assert "buffer average" in found.message


def test_noise_that_only_one_model_adds_in_training():
    def model(size):
        def noisy(module, x):
            return x + size * torch.rand_like(x) if module.training else x

        return nn.Sequential(nn.Tanh(), changed("1.act", noisy)[1].act)

    calm = nn.Sequential(nn.Tanh(), changed("1.act", lambda _, x: x)[1].act)
    blames(compare_models(calm, model(0.01), X), "1")
    passes(compare_models(calm, model(0), X))


def test_a_weight_norm_that_was_removed():
    normed = net()
    nn.utils.parametrizations.weight_norm(normed[1].up)
    passes(compare_models(normed, net(), X))
    wrong = net()
    wrong[1].up.weight.data[0, 0] += 0.01
    blames(compare_models(normed, wrong, X), "1.up")


def test_numbers_and_arrays_among_the_outputs():
    def model(factor):
        return lambda x: (x.tanh(), factor * x.sum().item(), x.detach().numpy())

    passes(compare_models(model(1), model(1), X))
    blames(compare_models(model(1), model(1.01), X), "(output)")


def test_a_parameter_that_became_a_buffer():
    fixed = net()
    fixed[0].register_buffer("bias", fixed[0]._parameters.pop("bias").detach())
    for models in ((net(), fixed), (fixed, net())):
        assert blames(compare_models(*models, X), "0").code == "frozen_differs"
