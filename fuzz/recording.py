"""Probe rows with sketches and checksums, rescaled and compared as a Recorder's are."""

import base64
import json

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.probes.check import compare_probes
from parity_cli.checks.probes.scales import on_baseline_scale
from parity_cli.model.recording import Recording
from parity_cli.numerics.survey import survey
from parity_cli.readers.probes import read_probes
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms


def _row(stage, values, /, **fields):
    found = survey(values)
    return {
        "step": 1,
        "stage": stage,
        "name": "w",
        "order": 1,
        "global_shape": [len(values)],
        "finite": True,
        "l2": found.l2,
        "sum": found.sum,
        "min": found.min,
        "max": found.max,
        "checksum": f"{found.checksum:x}",
        "sketch": base64.b64encode(found.sketch.tobytes()).decode(),
    } | fields


def seeds():
    values = np.arange(4.0)
    made = [
        [
            _row(
                "activation_grad", scale * values, indexing="samples:0:1", scale=2, micro_batches=3
            ),
            _row("main_grad_before_clip", values, **gradient),
        ]
        for scale, gradient in [
            (1, {}),
            (4, {"sketch": None, "values": values.tolist()}),
            (-1, {"replica": {"replicas_equal": False, "ranks": [1], "rel_l2": 0.5}}),
        ]
    ]
    return ["\n".join(map(json.dumps, rows)).encode() for rows in made]


def _read(data):
    probes = read_probes(MemoryLocation("rank0.jsonl", data))
    return replace(probes, recording=Recording(status="complete", last_step=2))


def parse(data):
    given, known = _read(data), _read(_SEED)
    for baseline, candidate in ((given, known), (known, given)):
        compare_probes(baseline, on_baseline_scale(baseline, candidate), Terms())


_SEED = seeds()[0]
