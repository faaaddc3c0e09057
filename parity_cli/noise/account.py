"""Saying what a calibrated check could and could not have seen."""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult, NotChecked, conclude, could_not_read, joined
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, round_up, some
from parity_cli.noise.judge import Judge
from parity_cli.noise.limits import NoiseLimit
from parity_cli.terms.rules import FULL_TENSOR_CHECKS

ENOUGH_CONTROLS = 3
MAKE_CONTROLS = (
    "make controls that differ from the baseline by rounding alone, and save the same evidence: "
    "rerun it with PARITY_CONTROL=1, 2 and 3, or with each weight times 1 + U(-e, e), where e is "
    "2^-23 for fp32 and 2^-8 for bf16"
)
_MAX_LISTED = 100


def with_account(result: CheckResult, judge: Judge) -> CheckResult:
    """The check's result, with what the noise had to do with it."""
    if not judge.consulted:
        return result
    if judge.changed:
        return could_not_read(result.name, _stale(judge))
    findings = list(_findings(judge))
    if findings:  # they say more than that nothing was compared
        kept = [found for found in result.findings if found.code != "nothing_compared"]
        total = result.findings_total - len(result.findings) + len(kept)
        result = msgspec.structs.replace(result, findings=kept, findings_total=total)
    sight = _sight(judge.applied.values())
    passed = result.verdict is Verdict.PASS and not findings
    account = conclude(
        result.name,
        findings,
        compared=1,
        limits=[_sight_text(sight, judge.origin)] if sight else [],
        notes=[*_notes(judge), *(_blind_spots(judge) if passed else ())],
        not_checked=list(_not_judged(judge)),
        data={"noise": {"controls": judge.calibration.usable_controls, **sight}},
    )
    whole = joined([result, msgspec.structs.replace(account, compared=0)])
    return msgspec.structs.replace(whole, unit=result.unit)


def _stale(judge: Judge) -> EvidenceError:
    return EvidenceError(
        judge.source,
        f"the noise file is stale: it was measured on {judge.calibration.baseline}, and this "
        f"baseline has other values in {some(list(dict.fromkeys(judge.changed)), 3)}",
        "run `parity calibrate` again, with controls of this baseline and under this policy",
        code="stale_noise",
    )


def _findings(judge: Judge) -> Iterator[Finding]:
    if judge.unmeasured:
        first = min(judge.unmeasured, key=lambda place: place.moment)
        names = some(list(dict.fromkeys(place.name for place in judge.unmeasured)), 3)
        why = "no control measured them there"
        if not judge.calibration.usable_controls:
            why = f"no control is usable: {some(judge.calibration.remarks, 1)}"
        yield blocked(
            "no_noise",
            f"the runs differ in {names}, but {why}",
            MAKE_CONTROLS,
            step=first.step,
            name=first.name,
        )
    elif judge.only_noise and not judge.applied:
        yield blocked(
            "too_noisy",
            "nothing could be judged: the controls have so much spread that any values would pass",
            "compare an earlier step, before the rounding errors have grown",
        )
    elif judge.sees_change and not any(judge.sees_change.values()):
        yield blocked(
            "too_noisy",
            "the noise is larger than the change from the base, so the unchanged base would pass",
            "make controls that start from the same base and differ less, or train longer",
        )


def _blind_spots(judge: Judge) -> Iterator[str]:
    """What a PASS on saved weights could not have seen."""
    if blind := [name for name, seen in judge.sees_change.items() if not seen]:
        yield f"the noise hides the change from the base in {some(blind, 3)}"
    saved = [limit for limit in judge.applied.values() if limit.noise.stage is Stage.CHECKPOINT]
    if judge.check in FULL_TENSOR_CHECKS and saved and all(s.change is None for s in saved):
        yield (
            "this cannot see changes of the weights below those limits, and a short fine-tune "
            "moves them less: add --base MODEL to judge the change from its start"
        )


def _notes(judge: Judge) -> Iterator[str]:
    yield from judge.calibration.remarks
    if 0 < (usable := judge.calibration.usable_controls) < ENOUGH_CONTROLS:
        yield f"the limits rest on {count(usable, 'control')}, so they are wider; three are better"
    if len(judge.only_noise) > len(judge.applied) > 0:
        yield "most tensors are only noise in the controls, so their agreement says little"


def _not_judged(judge: Judge) -> Iterator[NotChecked]:
    by_name: dict[str, list[NoiseLimit]] = {}
    for limit in judge.only_noise.values():
        by_name.setdefault(limit.noise.name, []).append(limit)
    for name, limits in list(by_name.items())[:_MAX_LISTED]:
        groups = list(dict.fromkeys(limit.noise.group for limit in limits if limit.noise.group))
        where = f" in {some(groups, 3)}" if groups else ""
        yield NotChecked(name, f"not judged{where}: only noise, so that even zeros would pass")
    if (more := len(by_name) - _MAX_LISTED) > 0:
        yield NotChecked(count(more, "further tensor"), "not judged: only noise")


def _sight(limits: Collection[NoiseLimit]) -> dict[str, Any]:
    """The smallest relative L2 error that would have failed, in the best, usual and worst case."""
    ordered = sorted((each for each in limits if each.error), key=lambda each: each.relative)
    if not ordered:
        return {}
    return {
        "tightest_rel_l2": ordered[0].relative,
        "median_rel_l2": ordered[len(ordered) // 2].relative,
        "loosest_rel_l2": ordered[-1].relative,
        "loosest_name": ordered[-1].noise.name,
    }


def _sight_text(sight: dict[str, Any], origin: str) -> str:
    tightest, usual, loosest = (
        round_up(sight[f"{case}_rel_l2"]) for case in ("tightest", "median", "loosest")
    )
    return (
        f"the smallest visible error is {usual} (relative L2) in a typical tensor, {tightest} at "
        f"best and {loosest} in {sight['loosest_name']} ({origin})"
    )
