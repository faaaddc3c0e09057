"""Comparing each run with its baseline, and only then holding the report against the labels."""

from dataclasses import dataclass

import parity_cli
from benchmarks.faults.models import ARCHITECTURES
from benchmarks.faults.peers import PEER_RULES
from benchmarks.faults.setting import Setting
from benchmarks.faults.variants import Variant
from parity_cli import Verdict

RULES = {"recorder": "parity, Recorder", "files": "parity, plain files", "run": "parity run"}


@dataclass(frozen=True)
class Score:
    """One rule's answer on one run. A question that does not arise is None."""

    rule: str
    setting: Setting
    variant: Variant
    alarm: bool
    answer: str = ""
    right_step: bool | None = None
    right_module: bool | None = None
    right_cause: bool | None = None
    wrong_cause: bool | None = None

    @property
    def mistakes(self):
        if self.alarm == self.variant.benign:
            return ["false alarm" if self.alarm else "missed"]
        checks = {
            "wrong step": self.right_step is False,
            "wrong module": self.right_module is False,
            "wrong cause": self.wrong_cause,
            "no cause": self.right_cause is False and not self.wrong_cause,
        }
        return [mistake for mistake, made in checks.items() if made]


def score_runs(runs, variants):
    """Train what is missing, calibrate once, and yield the scores of every variant that fits."""
    baseline, noise = runs.baseline(), runs.folder / "noise.json"
    parity_cli.calibrate(baseline, runs.controls(), noise, policy={})
    for variant in (variant for variant in variants if variant.fits(runs.setting)):
        candidate = runs.candidate(variant.name)
        report = parity_cli.compare(baseline, candidate, noise=noise, policy={})
        yield score_of(RULES[runs.evidence], runs.setting, variant, report)
        if runs.evidence == "files":
            for rule, alarms in PEER_RULES.items():
                yield Score(rule, runs.setting, variant, alarms(baseline, candidate))


def score_of(rule, setting, variant, report):
    first = report.first_divergence
    step, name = (first.step, first.name) if first else (None, None)
    cause = report.causes[0].code if report.causes else None
    answer = f"{report.verdict}, step {step}, {name}, cause {cause}"
    if variant.benign:
        return Score(rule, setting, variant, report.verdict is not Verdict.PASS, answer)
    # Runs on different batches cannot be judged. To say that they saw different ones is a catch.
    other_inputs = any(found.stage == "data" for found in report.findings)
    if report.verdict is not Verdict.FAIL and not other_inputs:
        return Score(rule, setting, variant, False, answer)
    module = ARCHITECTURES[setting.architecture].sites.get(variant.site)
    return Score(
        rule,
        setting,
        variant,
        True,
        answer,
        right_step=step == variant.step,
        right_module=module and f"{(name or '').rpartition('/')[2]}.".startswith(f"{module}."),
        right_cause=cause in variant.causes if variant.causes else None,
        wrong_cause=cause is not None and cause not in variant.causes,
    )
