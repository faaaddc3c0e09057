"""Models that export and compile well or badly, and factories for the command line."""

import torch
from torch import nn
from torch.export import Dim


@torch.library.custom_op("parity_tests::unfaked", mutates_args=())
def unfaked(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("parity_tests::misfaked", mutates_args=())
def misfaked(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@misfaked.register_fake
def _(x):
    return x.new_empty(x.shape[0], x.shape[1] + 1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(function=torch.relu):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 2))


def example(rows=6):
    return (torch.randn(rows, 4, generator=torch.Generator().manual_seed(1)),)


def batch_is(dim):
    return ({0: dim},)


def calls_unfaked(x):
    return unfaked(x)


def calls_misfaked(x):
    return misfaked(x)


def branches_on_values(x):
    return x.sin() if x.abs().sum() > 0 else x.cos()


def narrows_the_batch(x):
    return x.sin() if x.shape[0] > 4 else x.cos()


def fixes_the_batch(x):
    return x + torch.ones(6, 4)


def goes_through_numpy(x):
    return torch.from_numpy(x.detach().numpy() + 1)


def differs_when_captured(x):
    return x * (3 if torch.compiler.is_compiling() else 2)


def relu_as_gelu(graph, inputs):
    for node in graph.graph.nodes:
        if node.target in (torch.relu, nn.functional.relu):
            node.target, node.kwargs = nn.functional.gelu, {}
    graph.recompile()
    return graph.forward


def good():
    print("this must not reach a report")
    return mlp(), example(), batch_is(Dim("batch", max=16))


def narrowing():
    return {
        "model": mlp(narrows_the_batch),
        "args": example(),
        "dynamic_shapes": batch_is(Dim("batch", max=16)),
    }


def with_keywords():
    return Apply(torch.relu), (), {"x": example()[0]}


def lone_input():
    return {"model": mlp(), "example_inputs": example()[0], "dynamic_shapes": {0: Dim("n", max=8)}}


def only_torch_modules():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), example()


def wrong_inputs():
    return mlp(), torch.ones(2, 5)


def raising():
    raise OSError("no weights")


def only_a_model():
    return mlp()
