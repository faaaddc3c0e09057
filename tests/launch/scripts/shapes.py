"""Loops of other shapes, chosen by the first argument."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))


def adversaries():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    makes, judges = (torch.optim.SGD(m.parameters(), 0.1) for m in (generator, critic))
    for real, _ in DataLoader(data, 4):
        fake = generator(torch.randn(4, 4))
        critic.zero_grad()
        (critic(fake.detach()) - critic(real)).mean().backward()
        judges.step()
        generator.zero_grad()
        (-critic(fake)).mean().backward()
        makes.step()


def parts():
    encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.1)
    for x, y in DataLoader(data, 4, shuffle=True, num_workers=1, multiprocessing_context="fork"):
        optimizer.zero_grad()
        (decoder(encoder(x)) - y).square().mean().backward()
        optimizer.step()


def closure():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def evaluate():
        optimizer.zero_grad()
        loss = (model.forward(data.tensors[0]) - data.tensors[1]).square().mean()
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(evaluate)


def recurrent():
    model, state = nn.GRU(4, 1, 2, batch_first=True), torch.zeros(2, 2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(data, 4):
        output, state = model(x.view(2, 2, 4), state.detach())
        optimizer.zero_grad()
        (output.flatten(0, 1) - y).square().mean().backward()
        optimizer.step()


def convolutions():
    on = set(sys.argv[2:]).__contains__
    torch.manual_seed(2)
    pooled = nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), *pooled, *head)
    if on("channels-last"):
        model.to(memory_format=torch.channels_last)
    if on("wrong-in-16-bits") and torch.ones(1).bfloat16().dtype == torch.bfloat16:
        model[-1].weight.register_hook(lambda g: g + g.roll(1, 0) / 8)
    optimizer, size = torch.optim.SGD(model.parameters(), 0.1, 0.9), 64 if on("large") else 8
    for _ in range(5):
        x, y = torch.randn(8, 3, size, size), torch.randint(5, (8,))
        with torch.autocast("cpu", enabled=on("bf16")):
            loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def twice():
    recurrent()
    recurrent()


def own_recorder():
    from parity_cli.capture import Recorder

    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.zeros(1, 4))
    with Recorder(sys.argv[2], model, optimizer) as recorder:
        for x, y in DataLoader(data, 4):
            recorder.batch({"own": x})
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
            recorder.step(loss=loss)


def idle():
    nn.Linear(4, 1)(data.tensors[0])


globals()[sys.argv[1]]()
