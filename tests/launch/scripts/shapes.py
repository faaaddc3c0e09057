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
