"""The same variants, as two commands for `parity run`."""

from dataclasses import astuple

import parity_cli
from benchmarks.faults.forking import forked_commands
from benchmarks.faults.scoring import RULES, score_of


def score_commands(runs, variants):
    """A variant that is only a control of the baseline is no change to a script."""
    setting = runs.setting
    script = " ".join(["python -m benchmarks.faults.script", *map(str, astuple(setting))])
    options = {"max_steps": setting.steps, "out": runs.folder, "reuse": True, "policy": {}}
    with forked_commands("benchmarks.faults.runs"):
        for variant in variants:
            if variant.fits(setting) and not variant.trainer.control:
                report = parity_cli.run(f"{script} baseline", f"{script} {variant.name}", **options)
                yield score_of(RULES["run"], setting, variant, report)
