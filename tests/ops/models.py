"""Small models, and one recorded training step of them."""

import torch
from torch import nn

from parity_cli.capture import record_ops


class Block(nn.Module):
    """`twist` is applied between the two layers, and is where tests plant a fault."""

    def __init__(self, twist):
        super().__init__()
        self.up = nn.Linear(8, 8)
        self.twist = twist
        self.down = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.twist(self.up(x)))


def double(x):
    return x * 2


class Net(nn.Module):
    def __init__(self, twist=double):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(double), Block(twist), Block(double))
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.blocks(x))


def batch(seed=1):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))


def record_step(run, model=None, *, optimizer=None, steps=1, data=None, **options):
    model = Net() if model is None else model
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=True)
    data = batch() if data is None else data
    with record_ops(run, model, **options):
        for _ in range(steps):
            model(data).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run


def record_call(run, function, *arguments, **options):
    with record_ops(run, **options):
        function(*arguments)
    return run


def line_of(function, offset=1):
    """The number of a line in a function's body."""
    return function.__code__.co_firstlineno + offset
