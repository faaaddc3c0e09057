"""A training script in the manner of nanoGPT, which knows nothing of parity."""

import argparse
import copy
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_

parser = argparse.ArgumentParser()
parser.add_argument("switches", nargs="*")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--micro", type=int, default=1)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--scale", type=float, default=1.0)
parser.add_argument("--lr", type=float, default=1e-2)
args = parser.parse_args()
on = set(args.switches).__contains__


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.qkv, self.scale = nn.Linear(16, 48, bias=False), scale / 4
        if on("keeps-mask"):
            self.register_buffer("mask", torch.ones(6, 6).tril())

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if on("counts"):
            self.mask += 1
        if on("eager"):
            future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            scores = (q @ k.mT * self.scale).masked_fill(future, -torch.inf)
            weights = (scores - scores.logsumexp(-1, keepdim=True)).exp()
            return F.dropout(weights, args.dropout, self.training) @ v
        rate = args.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, None, rate, True, scale=self.scale)
        return mixed.bfloat16() if on("stray-cast") else mixed


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(32, 16), nn.Dropout(args.dropout)
        self.layers = nn.ModuleList([Attention(1), Attention(args.scale)])
        self.later = self.drop if on("drops-branch") else lambda x: x
        self.head = nn.Linear(16, 32)

    def forward(self, tokens, labels):
        x = self.drop(self.embed(tokens))
        if on("insists"):
            x = x + torch.zeros(1, dtype=torch.bfloat16)
        for layer in self.layers:
            x = self.drop(x) + layer(x) if on("drops-x") else x + self.later(layer(x))
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())


def batches(step):
    if on("sampled"):  # as each is needed, and from the generator that dropout uses
        texts = (torch.randint(32, (8 // args.micro, 7)) for _ in range(args.micro))
        return ((text[:, :-1], text[:, 1:]) for text in texts)
    step += int(np.random.default_rng().integers(1000)) if on("unseeded") else 0
    text = torch.randint(32, (8, 7), generator=torch.Generator().manual_seed(step))
    tokens, labels = text[:, :-1], text[:, :-1] if on("unshifted") else text[:, 1:]
    if on("padded"):
        tokens, labels = F.pad(tokens, (0, 2)), F.pad(labels, (0, 2), value=-100)
    own = (field.chunk(world)[rank].chunk(args.micro) for field in (tokens, labels))
    return zip(*own, strict=True)


def train_step(tokens, labels):
    with torch.autocast("cpu", half, enabled=on("bf16") or on("fp16")):
        loss = model(tokens, labels=labels) / (1 if on("undivided") else args.micro)
    scaler.scale(loss).backward()
    return loss


rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if on("other-start"):
    torch.manual_seed(7)
model = net = Net()
half = torch.float16 if on("fp16") else torch.bfloat16
if on("cast"):
    model.to(half)
if world > 1:
    dist.init_process_group("gloo")
for parameter in model.parameters() if on("broadcast") else ():
    dist.broadcast(parameter.data, 0)
if on("ddp"):
    model = nn.parallel.DistributedDataParallel(model)
if on("fsdp"):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in (*model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(half if on("mixed") else None))
groups = [list(model.parameters())]
if on("two-optimizers"):
    groups = [groups[0][:1], groups[0][1:]]
optimizers = [] if on("by-hand") else [torch.optim.AdamW(g, args.lr, eps=1e-4) for g in groups]
schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
scaler = torch.amp.GradScaler("cpu", 2.0 ** (22 if on("overflow") else 8), enabled=on("fp16"))
if on("compile"):
    model = torch.compile(model, backend="aot_eager")
if on("compile-step"):
    train_step = torch.compile(train_step, backend="aot_eager")

for step in range(args.steps):
    if on("evaluate"):
        model.eval()
        with torch.set_grad_enabled(bool(step % 2)):  # every other time, it is forgotten
            model(*next(batches(999)))
        model.train(not (on("stays-in-eval") and step))
    if on("average"):
        average = copy.deepcopy(net)
        average(*next(batches(998)))
    loss = sum(train_step(*batch) for batch in batches(step))
    for parameter in model.parameters() if on("average-by-hand") else ():
        dist.all_reduce(parameter.grad.div_(world))
    if on("flip") and step == 1:
        net.head.weight.grad.neg_()
    if on("slips") and step == 2:
        net.head.weight.grad *= 1.002
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    if on("own-clip"):
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= min(1, 0.1 / (norm + 1e-6))
    elif not on("no-clip"):
        clip_grad_norm_(model.parameters(), 0.1)
    for optimizer, schedule in zip(optimizers, schedules, strict=True):
        scaler.step(optimizer)
        schedule.step()
    scaler.update()
    for parameter in model.parameters() if on("by-hand") else ():
        parameter.data -= args.lr * parameter.grad
    model.zero_grad()
    print(f"loss {loss.item()!r} {torch.rand(1).item() if on('draws') else ''}")
    if on("crash") or (on("needs-16-bits") and step and net.head.weight.dtype != half):
        sys.exit("out of [luck]")
    if on("hang"):
        time.sleep(600)
