"""One rank's checkpoint layouts, read and compared."""

import json

from parity_cli.checks.checkpoints.layouts import compare_layouts
from parity_cli.model.strict_json import dumps
from parity_cli.readers.layouts import read_event
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.terms import Terms
from tests.cases.evidence import layout


def seeds():
    layouts = {"model.w": layout(), "optimizer.m": layout((2, 3), 1, placements=["Replicate()"])}
    return [json.dumps({"tensor_layouts": layouts}).encode()]


def _event(*contents):
    files = tuple(enumerate(MemoryLocation("layouts.json", content) for content in contents))
    return read_event("after_load_step_1", files)


def parse(data):
    [seed] = seeds()
    dumps(compare_layouts(_event(seed, seed), _event(seed, data), Terms()))
    dumps(compare_layouts(_event(data), _event(data, data), Terms()))
