"""Settings that differ and change the mathematics: config."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from parity_cli.checks.configs.harmless import harmless_group
from parity_cli.checks.configs.layout import is_layout
from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.configs import NOT_AN_INVARIANT, ConfigEvidence
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place, Stage
from parity_cli.model.recording import Recording
from parity_cli.model.report import Cause
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped
from parity_cli.terms.config_keys import belongs

# Groups of well-known keys, and the earliest stage that each can change.
_ACTS_FROM = {
    "optimizer setting": Stage.OPTIMIZER,
    "clipping setting": Stage.CLIP,
    "data setting": Stage.START,  # a seed also draws the weights
    "global batch": Stage.START,
    "model setting": Stage.START,
    "vocabulary": Stage.START,
}
# The schedule has its own curve, and the others choose an implementation.
_NOT_MATHEMATICS = ("params", "param_names", "lr", "initial_lr", "foreach", "fused", "capturable")
_GROUP_SETTING = re.compile(r"param_groups\.\d+\.(\w+)")
_MOST_SETTINGS = 3
_MOST_LETTERS = 60


@dataclass(frozen=True)
class _Setting:
    key: str
    baseline: object
    candidate: object
    acts_from: Stage | None  # None: the key is not a well-known one
    required: bool  # to be equal, by the configs check or because the optimizer really used it


def changed_settings(first: Finding | None, evidence: Evidence) -> tuple[list[Cause], list[Cause]]:
    """Those that are decisive, and the rest. `first` is the first difference that has a time."""
    settings = [*_from_configs(evidence), *_from_optimizers(evidence)]
    settings += _from_saved_optimizers(evidence)
    possible = [setting for setting in settings if _could_cause(setting, first, evidence)]
    decisive = [_cause(s, True) for s in possible if _is_decisive(s, first)][:_MOST_SETTINGS]
    others = [_cause(s, False) for s in possible if not _is_decisive(s, first)]
    return decisive, others[: _MOST_SETTINGS - len(decisive)]


def _cause(setting: _Setting, decisive: bool) -> Cause:
    effect = "changes" if setting.acts_from else "may change"
    return Cause(
        code="config",
        name=setting.key,
        message=f"{setting.key} is {_shown(setting.baseline)} in the baseline and "
        f"{_shown(setting.candidate)} in the candidate, which {effect} the mathematics",
        data={"baseline": setting.baseline, "candidate": setting.candidate, "decisive": decisive},
    )


def _shown(value: object) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return clipped(text, _MOST_LETTERS)


def _is_decisive(setting: _Setting, first: Finding | None) -> bool:
    """Whether it says more than the shape of the difference does."""
    in_its_stage = first is not None and first.stage is setting.acts_from
    return setting.acts_from is not None and (setting.required or in_its_stage)


def _could_cause(setting: _Setting, first: Finding | None, evidence: Evidence) -> bool:
    if first is None:
        return setting.acts_from is not None
    if first.stage is Stage.DATA:
        return any(belongs(setting.key, group) for group in ("data setting", "global batch"))
    if setting.acts_from is None:
        return setting.required
    starts = evidence.first_steps()
    # Where a log starts late, the setting has acted before its first row.
    before_it_acts = Place(step=min(starts[0], 1) if starts else 1, stage=setting.acts_from)
    return first.moment[:2] >= before_it_acts.moment[:2]


def _from_configs(evidence: Evidence) -> Iterator[_Setting]:
    """Cases may differ in what is not an invariant, and that can still be the cause."""
    result = evidence.result_on(ConfigEvidence)
    for item in result.differences if result else ():
        key = item.path.rpartition(": ")[2]
        required = item.verdict is Verdict.FAIL
        if not (required or item.reason == NOT_AN_INVARIANT) or is_layout(key, same_batch=True):
            continue
        if required or not harmless_group(key, item.baseline, item.candidate, resume=True):
            stages = (stage for group, stage in _ACTS_FROM.items() if belongs(key, group))
            yield _Setting(key, item.baseline, item.candidate, next(stages, None), required)


def _from_optimizers(evidence: Evidence) -> Iterator[_Setting]:
    """Compared parameter by parameter, since runs may group them differently."""
    if evidence.recordings is None:
        return
    baseline, candidate = map(_settings_by_parameter, evidence.recordings)
    changed: dict[str, _Setting] = {}
    for name in (name for name in baseline if name in candidate):
        ours, theirs = baseline[name], candidate[name]
        for key in (key for key in ours if ours[key] != theirs.get(key, ours[key])):
            label = f"the optimizer's {key} for {name}"
            changed.setdefault(key, _Setting(label, ours[key], theirs[key], Stage.OPTIMIZER, True))
    yield from changed.values()


def _from_saved_optimizers(evidence: Evidence) -> Iterable[_Setting]:
    changed: dict[str, _Setting] = {}
    for item in evidence.tensors:
        if (row := item.row).elements != 1 or row.verdict is not Verdict.FAIL:
            continue
        name = item.pair.name
        if (key := _GROUP_SETTING.search(name)) and key[1] not in _NOT_MATHEMATICS:
            values = row.worst_baseline, row.worst_candidate
            changed.setdefault(key[1], _Setting(name, *values, Stage.OPTIMIZER, True))
    return changed.values()


def _settings_by_parameter(recording: Recording) -> dict[str, dict[str, object]]:
    found: dict[str, dict[str, object]] = {}
    for optimizer in recording.optimizers:
        for group in optimizer.groups:
            settings = {key: value for key, value in group.items() if key not in _NOT_MATHEMATICS}
            settings["kind"] = optimizer.kind
            if isinstance(names := group.get("params"), list):
                found |= dict.fromkeys(map(str, names), settings)
    return found
