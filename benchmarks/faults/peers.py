"""Four rules that people use today, applied to the plain files. Each says whether it alarms."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.faults.plain_files import FIRST_STEP, METRICS, WEIGHTS


def _loss_rule(rtol):
    def alarms(*runs):
        baseline, candidate = (
            [json.loads(row)["loss"] for row in (run / METRICS).read_text().splitlines()]
            for run in runs
        )
        return not np.allclose(candidate, baseline, rtol=rtol, atol=0)

    return alarms


def _correlation_rule(baseline, candidate):
    """Key biases are left out, as those who use this rule learn to do."""
    with np.load(baseline / FIRST_STEP) as first, np.load(candidate / FIRST_STEP) as second:
        shared = [name for name in first if name in second and not name.endswith(".k.bias")]
        pairs = ((first[name].ravel(), second[name].ravel()) for name in shared)
        with np.errstate(all="ignore"):
            return not all(np.array_equal(*p) or np.corrcoef(*p)[0, 1] >= 0.999 for p in pairs)


def _assert_close_rule(baseline, candidate):
    try:
        torch.testing.assert_close(load_file(candidate / WEIGHTS), load_file(baseline / WEIGHTS))
    except AssertionError:
        return True
    return False


PEER_RULES = {
    "loss within 5%": _loss_rule(0.05),
    "loss within 1e-3": _loss_rule(1e-3),
    "PCC >= 0.999, first step": _correlation_rule,
    "assert_close, final weights": _assert_close_rule,
}
