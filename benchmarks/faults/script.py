"""One variant as an ordinary script, which records nothing."""

import sys
from contextlib import nullcontext

import torch

from benchmarks.faults.runs import VARIANTS
from benchmarks.faults.setting import Setting
from benchmarks.faults.training import Trainer


class Nobody(nullcontext):
    def batch(self, *_, **__):
        pass

    before_clip = step = batch


if __name__ == "__main__":
    torch.set_num_threads(1)
    architecture, precision, seed, steps, name = sys.argv[1:]
    trainer = Trainer if name == "baseline" else VARIANTS[name].trainer
    trainer(Setting(architecture, precision, int(seed), int(steps))).train(Nobody())
