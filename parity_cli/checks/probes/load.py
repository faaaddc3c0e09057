"""The `probes` check."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.probes.check import compare_probes
from parity_cli.checks.probes.scales import on_baseline_scale
from parity_cli.model.probes import (
    ACTIVATION_STAGES,
    ProbeEvidence,
    ProbeKey,
    ProbeRows,
    ProbeSet,
    RowsByStep,
    module_of,
)
from parity_cli.model.report import CheckResult
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.verdict import Verdict
from parity_cli.readers.case import PROBE_FOLDER
from parity_cli.readers.matrix import MANIFEST
from parity_cli.readers.probe_steps import Irregular, StepParser, read_by_step
from parity_cli.readers.probes import probe_files, read_probes
from parity_cli.readers.runs import case_metrics
from parity_cli.terms.coverage import Extent, with_findings
from parity_cli.terms.naming import Naming
from parity_cli.terms.options import Options


def _has_probes(side: Side) -> bool:
    if side.location.is_dir():
        return bool(side.load(probe_files))
    return side.location.parent.name == PROBE_FOLDER


def presence(job: Job) -> tuple[bool, bool]:
    return _has_probes(job.baseline), _has_probes(job.candidate)


def run(job: Job) -> Outcome:
    with suppress(Irregular):
        parser = StepParser()
        ours = read_by_step(job.baseline.location, parser) if job.terms.naming.map is None else None
        if ours and (theirs := read_by_step(job.candidate.location, parser)):
            if job.terms.noise is not None:  # it keeps what it is shown, so there is no second try
                for found in (ours, theirs):
                    _read_through(found, found.steps)
            return _compare(ours, theirs, job)
    return _compare(job.baseline.load(read_probes), job.candidate.load(read_probes), job)


def _compare(ours: ProbeSet, theirs: ProbeSet, job: Job) -> Outcome:
    timeline = job.terms.timeline
    spelling, notes = _spelling(ours, theirs, job.terms.naming)
    baseline = _viewed(ours, timeline.span, 0, {})
    candidate = _viewed(theirs, timeline.span, timeline.offset, spelling)
    if (choice := job.terms.naming.map) is not None:
        from parity_cli.checks.probes.mapping import under_map

        baseline, candidate, mapped = under_map(baseline, candidate, choice)
        notes += mapped
    candidate = on_baseline_scale(baseline, candidate)
    result = compare_probes(baseline, candidate, job.terms)
    result = replace(result, notes=[*result.notes, *timeline.notes(), *notes])
    whole = all(side.location.is_dir() for side in job.sides)
    found = (Extent(ranks=ours.ranks), Extent(ranks=theirs.ranks)) if whole else None
    uncounted = any(side.source == MANIFEST for side in job.declared)
    if found and uncounted and result.verdict is Verdict.PASS:
        result, found = _held_against_metrics(result, (ours, theirs), found, job)
    return Outcome(result, ProbeEvidence(baseline, candidate), found=found)


def _held_against_metrics(
    result: CheckResult, sides: tuple[ProbeSet, ProbeSet], found: tuple[Extent, Extent], job: Job
) -> tuple[CheckResult, tuple[Extent, Extent]]:
    """Without a recording, the metrics or else the manifest tell how far a case ran."""
    measured = any(side.load(case_metrics) for side in job.sides)
    if not measured and not any(side.last_step for side in job.declared):
        return result, found
    from parity_cli.checks.curves.load import extents
    from parity_cli.checks.probes.ending import cut_short

    rows = extents(job) if measured else (Extent(), Extent())
    lost = [
        finding
        for role, own, extent, declared in zip(SIDES, sides, rows, job.declared, strict=True)
        if own.recording is None
        for finding in cut_short(role, own, extent.steps, declared, job.terms.timeline)
    ]
    found = replace(found[0], steps=rows[0].steps), replace(found[1], steps=rows[1].steps)
    return with_findings(result, lost), found


def _read_through(found: ProbeSet, steps: Iterable[int]) -> None:
    """For the damage that those steps may hold."""
    for step in sorted(steps):
        found.at(step)


def _spelling(
    baseline: ProbeSet, candidate: ProbeSet, naming: Naming
) -> tuple[dict[str, str], list[str]]:
    """A module's name gets the dot that its tensors' names have, so that one rename serves both."""
    if not naming.renames:
        return {}, []
    ours, theirs = ({_dotted(key): None for key in side.probes} for side in (baseline, candidate))
    return naming.as_baseline(ours, theirs)


def _dotted(key: ProbeKey) -> str:
    _, stage, name = key
    module = module_of(name)
    return f"{module}.{name.removeprefix(module)}" if stage in ACTIVATION_STAGES else name


def _viewed(found: ProbeSet, span: StepRange, offset: int, spelling: dict[str, str]) -> ProbeSet:
    """The rows within `span`, under the baseline's steps and names."""
    if span == StepRange() and not offset and not spelling:
        return found

    def name_of(key: ProbeKey) -> str:
        if (new := spelling.get(_dotted(key))) is None:
            return key[2]
        return re.sub(r"\.(?=[:#]|\Z)", "", new, count=1) if key[1] in ACTIVATION_STAGES else new

    def viewed(own: ProbeRows) -> ProbeRows:
        return {
            (key[0] + offset, key[1], name_of(key)): rows
            for key, rows in own.items()
            if key[0] + offset in span
        }

    probes: ProbeRows | RowsByStep
    if isinstance(found.probes, dict):
        probes = viewed(found.probes)
    else:
        _read_through(found, [step for step in found.probes.steps if step + offset not in span])
        steps = [step + offset for step in found.probes.steps if step + offset in span]
        probes = RowsByStep(steps, lambda step: viewed(found.at(step - offset)))
    if (recording := found.recording) is not None:
        first, last = recording.first_step, recording.last_step
        last = None if last is None else last + offset
        recording = replace(recording, first_step=first + offset, last_step=last)
    return replace(found, probes=probes, recording=recording)


def describe(side: Side, options: Options) -> dict[str, Any]:
    if not _has_probes(side):
        return {}
    found = side.load(read_probes)
    steps = found.steps
    described = {
        "count": len(found.probes),
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "stages": list(dict.fromkeys(stage for _, stage, _ in found.probes)),
        "names": len({name for _, _, name in found.probes}),
        "ranks": sorted(found.ranks),
    }
    return {"probes": described, "problems": found.problems}
