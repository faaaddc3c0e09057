"""A rounded record of a run against its full values, through the command line."""

import json

import pytest

from tests.formats.reading import LOSSES, write
from tests.formats.test_console import DIALECTS, log


def full(losses):
    return "".join(json.dumps({"step": s, "loss": x}) + "\n" for s, x in enumerate(losses, 1))


def golden(losses):
    values = {step: round(loss, 5) for step, loss in enumerate(losses, 1)}
    return json.dumps({"lm loss": {"start_step": 1, "step_interval": 1, "values": values}})


# Each source's text, and its resolution at a loss between 1 and 10.
ROUNDED = {
    "megatron": (log(DIALECTS["megatron"][0]), 1e-6),
    "torchtitan": (log(DIALECTS["torchtitan"][0]), 1e-5),
    "nanogpt": (log(DIALECTS["nanogpt"][0]), 1e-4),
    "llm.c": (log(DIALECTS["llm.c"][0]), 1e-6),
    "golden": (golden(LOSSES), 1e-5),
    "csv": ("step,loss\n" + log("{step},{loss:.3f}"), 1e-3),
    "jsonl": (full([round(loss, 4) for loss in LOSSES]), 1e-4),
}


def first_divergence(parity, folder, baseline, candidate):
    write(folder, {"a": baseline, "b": candidate})
    report = parity("compare-curves", folder / "a", folder / "b", "--json", "-").json
    return report["verdict"], (report["first_divergence"] or {}).get("step")


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_is_forgiven_and_two_units_of_it_are_not(parity, tmp_path, name):
    text, unit = ROUNDED[name]
    nudged = [loss + 2 * unit * (step == 7) for step, loss in enumerate(LOSSES, 1)]

    assert first_divergence(parity, tmp_path, text, full(LOSSES)) == ("PASS", None)
    assert first_divergence(parity, tmp_path, text, full(nudged)) == ("FAIL", 7)


@pytest.mark.parametrize(
    "short", [[8.0 - step / 2 for step in range(12)], [round(loss, 2) for loss in LOSSES]]
)
def test_short_values_do_not_hide_a_small_change_to_one_of_them(parity, tmp_path, short):
    nudged = [short[0] + 0.001, *short[1:]]

    assert first_divergence(parity, tmp_path, full(short), full(nudged)) == ("FAIL", 1)
