"""What recording costs: time added to a training step, and bytes on disk.

The Recorder's calls and hooks are timed inside real steps, and held against the rest of the same
steps. Two whole steps differ by more than the 2% that is to be shown.
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import show
from examples.gpt import Settings, global_batch, loss_of, make_model
from parity_cli.capture import Recorder
from parity_cli.capture.recorder.activations import ActivationProbes
from parity_cli.capture.recorder.step import Step

LARGE = Settings(vocabulary=2048, context=256, width=384, head_width=64, layers=6, batch_size=16)
SMALL = Settings(vocabulary=512, context=64, width=96, head_width=16, layers=6, batch_size=16)
STEPS = 4


class Stopwatch:
    """CPU seconds spent in the wrapped functions. A call inside another counts once."""

    def __init__(self):
        self.seconds, self._depth = 0.0, 0

    def wrap(self, owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            self._depth += 1
            started = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.process_time() - started

        return mock.patch.object(owner, name, timed)


def train(path, settings, steps, stopwatch, **options):
    """For each step after the first: its seconds, and those of them spent on recording."""
    model = make_model(settings)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    costs = []
    with Recorder(path, model, optimizer, config=settings, **options) as recorder:
        for step in range(1, steps + 1):
            batch = global_batch(settings, step)
            started, stopwatch.seconds = time.process_time(), 0.0
            recorder.batch(batch)
            loss = loss_of(model(batch["inputs"]), batch["targets"])
            loss.backward()
            recorder.before_clip()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
            optimizer.step()
            recorder.step(loss=loss)
            optimizer.zero_grad()
            costs.append((time.process_time() - started, stopwatch.seconds))
    return costs[1:]


def overhead(costs):
    return 100 * statistics.median(recording / (whole - recording) for whole, recording in costs)


def bytes_per_step(path):
    return sum(file.stat().st_size for file in path.rglob("*.jsonl")) / STEPS


def parameters(settings):
    return sum(parameter.numel() for parameter in make_model(settings).parameters())


def main():
    torch.set_num_threads(1)
    stopwatch = Stopwatch()
    entries = {
        Recorder: ("batch", "before_clip", "step"),
        Step: ("on_optimizer",),
        ActivationProbes: ("_enter", "_on_output", "_record"),
    }
    for owner, names in entries.items():
        for name in names:
            stopwatch.wrap(owner, name).start()
    show("parameters", f"{parameters(LARGE):,}")
    show("tokens a step", f"{LARGE.batch_size * LARGE.context:,}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        curves = train(folder / "curves", LARGE, STEPS, stopwatch, stages=())
        everything = train(folder / "large", LARGE, STEPS, stopwatch)
        train(folder / "small", SMALL, STEPS, stopwatch)
        show("curves only, % slower", overhead(curves), at_most=2)
        show("every probe, % slower", overhead(everything), at_most=10)
        fastest = [min(whole for whole, _ in costs) for costs in (curves, everything)]
        show("whole steps, every probe over curves only", fastest[1] / fastest[0], at_most=1.3)
        large, small = bytes_per_step(folder / "large"), bytes_per_step(folder / "small")
    show("MiB a step", large / 2**20)
    times = parameters(LARGE) / parameters(SMALL)
    show(
        f"evidence of {times:.0f} times the parameters in as many tensors",
        large / small,
        at_most=1.25,
    )


if __name__ == "__main__":
    main()
