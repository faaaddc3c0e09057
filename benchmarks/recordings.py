"""Comparing recordings of many parameters and steps, against only parsing their rows."""

import argparse
import base64
import json
import tempfile
from pathlib import Path

import numpy as np
import orjson

from benchmarks.curves import BARE_PARSE
from benchmarks.harness import PARITY, PYTHON, measure, show

STAGE = "main_grad_before_clip"
SHAPE = [1024, 1024]
LAYOUT = {"global_shape": SHAPE, "local_shape": SHAPE, "dtype": "torch.float32", "device": "cpu"}
LAYOUT |= {"mesh_dim_names": [], "mesh_shape": [], "placements": [], "is_dtensor": False}


def probe_row(index, sketch):
    """As the Recorder writes it, but for the step."""
    return {
        "stage": STAGE,
        "name": f"model.layers.{index}.weight",
        "order": index,
        "rank": 0,
        "comparison": "numeric_global",
        "dtype": "torch.float32",
        "global_shape": SHAPE,
        "finite": True,
        "sum": float(sketch.sum()),
        "l2": float(np.linalg.norm(sketch)),
        "min": float(sketch.min()),
        "max": float(sketch.max()),
        "elements": 1 << 20,
        "zeros": 0,
        "infinities": 0,
        "precision_bits": 24,
        "checksum": sketch[:1].tobytes().hex(),
        "layout": LAYOUT,
        "replica": {"logical_shards": 1, "replicas_equal": True},
        "sketch": base64.b64encode(sketch.tobytes()).decode(),
    }


def write_recording(folder, parameters, steps, drift):
    (folder / "parameter_probes").mkdir(parents=True)
    sketches, noise = np.random.default_rng(0).normal(size=(2, parameters, 256))
    rows = [orjson.dumps(probe_row(*row))[1:] for row in enumerate(sketches + drift * noise)]
    with (folder / "parameter_probes/rank0.jsonl").open("wb") as file:
        for step in range(1, steps + 1):
            file.writelines(b'{"step":%d,%b\n' % (step, row) for row in rows)
    metrics = (
        {"step": n, "loss": 1 / n, "global_input_sha256": str(n)} for n in range(1, steps + 1)
    )
    norms = {"grad_norm_pre_clip": 1.0, "grad_norm_post_clip": 1.0, "lr": 0.1}
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps(row | norms) + "\n" for row in metrics)
    )
    recording = {"format_version": 1, "status": "complete", "first_step": 1, "last_step": steps}
    recording |= {"probe_rows": parameters * steps, "stages": [STAGE]}
    (folder / "recording.json").write_text(json.dumps(recording))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=2_000)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    parameters, steps = arguments.parameters, arguments.steps
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        baseline, same, rounded = (
            write_recording(folder / name, parameters, steps, drift)
            for name, drift in (("baseline", 0), ("same", 0), ("rounded", 1e-6))
        )
        short = [write_recording(folder / side, parameters, steps // 10, 0) for side in "bc"]
        reports = ("--json", folder / "report.json", "--html", folder / "report.html")
        tenth = measure(PARITY, "compare", *short, repeats=1)
        equal = measure(PARITY, "compare", baseline, same, repeats=2)
        passing = measure(PARITY, "compare", baseline, rounded, "--rtol", 1e-4, repeats=1)
        failing = measure(PARITY, "compare", baseline, rounded, *reports, exit_code=1, repeats=1)
        files = [side / "parameter_probes/rank0.jsonl" for side in (baseline, same)]
        peer = measure(PYTHON, "-c", BARE_PARSE, *files, repeats=2)
    show(f"equal recordings of {parameters:,} parameters and {steps} steps", equal)
    show("every probe differs by rounding", passing)
    show("every probe fails, with reports", failing)
    show("json.loads, keeping no row", peer)
    show("times faster, equal", peer.seconds / equal.seconds, at_least=1)
    show("times faster, every probe differing", peer.seconds / passing.seconds, at_least=1)
    show("failing over passing", failing.seconds / passing.seconds, at_most=2)
    show("peak MiB", max(equal.mib, passing.mib, failing.mib), at_most=200)
    show("memory at ten times the steps, as a multiple", equal.mib / tenth.mib, at_most=1.5)


if __name__ == "__main__":
    main()
