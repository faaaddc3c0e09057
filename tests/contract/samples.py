"""The smallest evidence of each check. A new check adds its writer here, and gets every test."""

import base64
import hashlib
import json
import struct
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from parity_cli.testing import record_batches
from tests.cases.evidence import layout, probe, write_event, write_json, write_probes, write_rows

STEPS = range(1, 9)


@dataclass
class Run:
    """One value at each step, under one name. `numbered` is added to the steps as written."""

    steps: range | list = STEPS
    name: str = "alpha"
    scale: float = 1.0
    numbered: int = 0
    dtype: str = "float32"
    changed: dict = field(default_factory=dict)  # step -> value

    @property
    def rows(self):
        values = (self.changed.get(step, (step + 0.5) * self.scale) for step in self.steps)
        return [(s + self.numbered, value) for s, value in zip(self.steps, values, strict=True)]


def configs(folder, run):
    write_json(folder / "config.json", {run.name: [value for _, value in run.rows], "seed": 1})


def curves(folder, run):
    name = "loss" if run.name == Run.name else run.name
    write_rows(folder / "history.jsonl", [{"step": step, name: value} for step, value in run.rows])


def probes(folder, run):
    rows = [
        probe((value, 1.0), step=step, name=run.name, dtype=run.dtype, sha256=None)
        for step, value in run.rows
    ]
    write_probes(folder, rows)


def _tensor_files(folder, run, pattern):
    for step, value in run.rows:
        file = folder / pattern.format(step)
        file.parent.mkdir(exist_ok=True)
        save_file({run.name: np.array([value, 1], run.dtype)}, file)


def checkpoints(folder, run):
    _tensor_files(folder, run, "checkpoint-{}/model.safetensors")


def tensors(folder, run):
    _tensor_files(folder, run, "step{}.safetensors")


def batches(folder, run):
    record_batches(
        folder,
        [{run.name: np.array([v], run.dtype)} for _, v in run.rows],
        first_step=run.rows[0][0],
    )


def ops(folder, run):
    header = {"type": "header", "format": "parity-ops", "version": 1, "rank": 0, "world_size": 1}
    rows = [header | {"digest": "splitmix64-sum"}]
    for index, (step, value) in enumerate(run.rows):
        output = {"path": "out", "dtype": run.dtype, "shape": [1]}
        output["digest"] = hashlib.sha256(repr(value).encode()).hexdigest()[:16]
        if value == value:
            sketch = base64.b64encode(struct.pack("<16d", value, *[0] * 15)).decode()
            output["summary"] = [value, abs(value), value, value, sketch]
        else:
            output["non_finite"] = {"nan": 1, "inf": 0, "where": "0"}
        call = {"index": index, "step": step, "phase": "forward", "name": "aten::ones"}
        rows.append({"type": "entry", **call, "module": run.name, "outputs": [output]})
    footer = {"type": "footer", "entries": len(rows) - 1, "complete": True}
    write_rows(folder / "ops/rank0.jsonl", [*rows, footer])


def performance(folder, run):
    rows = [{"step": step, "step_time_seconds": value} for step, value in run.rows]
    write_rows(folder / "performance.jsonl", rows)


def logprobs(folder, run):
    rows = [{"id": step, "logprobs": [-value, -1.0]} for step, value in run.rows]
    write_rows(folder / "logprobs.jsonl", rows)


@dataclass
class Sample:
    write: object
    name: str = Run.name  # as a rule matches it
    options: dict = field(default_factory=dict)


SAMPLES = {
    "configs": Sample(configs),
    "curves": Sample(curves, "loss"),
    "probes": Sample(probes),
    "checkpoints": Sample(checkpoints, options={"values": True}),
    "tensors": Sample(tensors),
    "batches": Sample(batches),
    "ops": Sample(ops, "alpha/aten::ones"),
    "logprobs": Sample(logprobs, "logprobs"),
    "performance": Sample(
        performance, options={"policy": {"performance": {"max_step_time_ratio": 1.0}}}
    ),
}


def loaded(folder, step):
    """The record of a resumed run that says which checkpoint it loaded."""
    write_event(folder, f"after_load_global_step_{step}", [{"w": layout(ranks=1)}])


def saved(folder, step):
    write_event(folder, f"before_save_global_step_{step}", [{"w": layout(ranks=1)}])


def killed(folder):
    (folder / "recording.json").write_text(json.dumps({"format_version": 1, "status": "running"}))
