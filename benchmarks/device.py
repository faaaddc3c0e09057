"""What recording asks of an accelerator: launches, transfers and bytes, and with a GPU, time.

The counts need no device. The CPU passes for one, Triton's interpreter runs the kernels, and
their loads and stores are added to the inputs and outputs of the Recorder's torch operations.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import PYTHON, show
from examples.gpt import Settings, global_batch, loss_of, make_model
from parity_cli.capture import Recorder
from parity_cli.capture.recorder import activations, batches, measure
from parity_cli.capture.recorder.device import fused, transfer, trust

COUNTED = Settings(vocabulary=256, context=32, width=128, head_width=32, layers=1, batch_size=4)
BILLION = Settings(
    vocabulary=32768, context=2048, width=2048, head_width=128, layers=18, batch_size=4
)
TRITON = Path(__file__).parents[1] / ".venv-integration/triton"
_FREE = ("aten.empty", "aten.new_empty", "aten.lift_fresh", "aten._local_scalar_dense")


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of, self.paused, self.checking = Counter(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (self.paused or operator.is_view or str(operator).startswith(_FREE)):
            read, made = (
                [leaf.nbytes for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)]
                for side in (args, result)
            )
            read = made if operator is torch.ops.aten.index.Tensor else read  # a gather
            self.add(launches=1, bytes=sum(read) + sum(made))
            if operator not in (torch.ops.aten.clone.default, torch.ops.aten.cat.default):
                self.of["temporary"] = max([self.of["temporary"], *made])
        return result

    def add(self, **amounts):
        self.of.update({} if self.checking else amounts)

    def around(self, owner, name, amounts=lambda *_, **__: {}, *, pause=False, check=False):
        """Count each call. `pause` leaves out its torch operations, and `check` all of it."""
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            self.add(**amounts(*args, **kwargs))
            self.paused, self.checking = self.paused + pause, self.checking + check
            try:
                return function(*args, **kwargs)
            finally:
                self.paused, self.checking = self.paused - pause, self.checking - check

        return mock.patch.object(owner, name, counted)


def accessed(builder, pointers, *rest):
    mask = next(given.data for given in rest if given is not None and given.data.dtype == bool)
    return {"bytes": int(mask.sum()) * pointers.get_element_ty().primitive_bitwidth // 8}


def count_a_step(path, *, portable=False, **options):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    def probed(given, *_, **__):
        return {"probes": 1, "elements": getattr(given, "values", given).numel()}

    counts = Counts()
    patches = [
        mock.patch.object(transfer, "on_accelerator", lambda tensor: True),
        mock.patch.object(measure, "_disable_current_modes", lambda: counts),
        mock.patch.object(trust, "_failed", {torch.device("cpu")} if portable else set()),
        # The same programs, each as one tile, which the interpreter runs much sooner.
        mock.patch.multiple(fused, ROWS=fused.ROWS * fused.LEAST_TILES, LEAST_TILES=1),
        counts.around(GridExecutor, "__call__", lambda *_, **__: {"launches": 1}, pause=True),
        counts.around(InterpreterBuilder, "create_masked_load", accessed),
        counts.around(InterpreterBuilder, "create_masked_store", accessed),
        counts.around(transfer, "download", lambda tensor: {"transfers": 1}),
        counts.around(measure, "start_survey", probed),
        counts.around(activations, "start_survey", lambda t, *_, **__: probed(measure.Reading(t))),
        counts.around(trust, "_trusted", pause=True, check=True),
        counts.around(batches.Inputs, "add", pause=True),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        train(path, COUNTED, 1, torch.device("cpu"), **options)
    return counts.of


def train(path, settings, steps, device, **options):
    """The seconds of each step. Without a path, nothing is recorded."""
    with device:
        model = make_model(settings)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
    recorder = Recorder(path, model, optimizer, **options) if path else nullcontext(mock.Mock())
    seconds = []
    with recorder as rec:
        for step in range(1, steps + 1):
            batch = global_batch(settings, step)
            started = time.perf_counter()
            rec.batch(batch)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
                loss = loss_of(model(batch["inputs"].to(device)), batch["targets"].to(device))
            loss.backward()
            rec.before_clip()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
            optimizer.step()
            rec.step(loss=loss.detach())
            optimizer.zero_grad()
            loss.item()  # waits for the device
            seconds.append(time.perf_counter() - started)
    return seconds


def show_counts(folder):
    parameters = [tensor.numel() for tensor in make_model(COUNTED).parameters()]
    slow = count_a_step(folder / "portable", portable=True)
    fast = count_a_step(folder / "fused")
    curves = count_a_step(folder / "curves", stages=())
    show("probes", f"{fast['probes']}, of {fast['elements']:,} elements")
    show("torch operations: launches a probe", slow["launches"] / slow["probes"])
    show("torch operations: bytes an element", slow["bytes"] / slow["elements"])
    show("Triton: launches a probe", fast["launches"] / fast["probes"])
    show("Triton: bytes an element", fast["bytes"] / fast["elements"], at_most=16)
    show("Triton: transfers a step", fast["transfers"], at_most=1)
    show("Triton: largest result of a torch operation, bytes", fast["temporary"], at_most=4096)
    show("curves only: launches a step", curves["launches"])
    show("curves only: bytes a parameter", curves["bytes"] / sum(parameters), at_most=16)
    show("curves only: transfers a step", curves["transfers"], at_most=1)


def show_times(folder, settings, device):
    def median(path, **options):
        return statistics.median(train(path, settings, 12, device, **options)[4:])

    plain = median(None)
    show("a step, seconds", plain)
    show("every probe, % slower", 100 * (median(folder / "all") / plain - 1), at_most=25)
    show("curves only, % slower", 100 * (median(folder / "no", stages=()) / plain - 1), at_most=1)


def main():
    """`--count` counts even where there is a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        if os.environ.get("TRITON_INTERPRET"):
            torch.set_num_threads(1)
            warnings.filterwarnings("error", "parity's Triton")
            show_counts(Path(folder))
        elif torch.cuda.is_available() and "--count" not in sys.argv:
            show("device", torch.cuda.get_device_name())
            show_times(Path(folder), BILLION, torch.device("cuda"))
        elif importlib.util.find_spec("triton") or TRITON.exists():
            # Triton reads the variable as it is imported.
            variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(TRITON)}
            subprocess.run([PYTHON, "-m", "benchmarks.device"], env=variables, check=True)
        else:
            print("Nothing was counted: Triton is not installed. `make integration` installs it.")


if __name__ == "__main__":
    main()
