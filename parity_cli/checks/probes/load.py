"""The `probes` check."""

from typing import Any

from msgspec import structs

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.probes import compare_probes, on_baseline_scale
from parity_cli.model.probes import ProbeEvidence, ProbeSet
from parity_cli.readers.case import PROBE_FOLDER
from parity_cli.readers.probes import probe_files, read_probes
from parity_cli.terms.options import Options


def _has_probes(side: Side) -> bool:
    if side.location.is_dir():
        return bool(side.load(probe_files))
    return side.location.parent.name == PROBE_FOLDER


def presence(job: Job) -> tuple[bool, bool]:
    return _has_probes(job.baseline), _has_probes(job.candidate)


def run(job: Job) -> Outcome:
    baseline = _chosen_steps(job.baseline, job.options)
    candidate = on_baseline_scale(baseline, _chosen_steps(job.candidate, job.options))
    result = compare_probes(baseline, candidate, job.terms)
    if job.options.steps is not None:
        note = f"only steps {job.options.steps} were compared (--steps)"
        result = structs.replace(result, notes=[*result.notes, note])
    return Outcome(result, ProbeEvidence(baseline, candidate))


def _chosen_steps(side: Side, options: Options) -> ProbeSet:
    found = side.load(read_probes)
    if options.steps is None:
        return found
    span = options.step_range
    kept = {key: ranks for key, ranks in found.probes.items() if key[0] in span}
    return structs.replace(found, probes=kept)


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
        "ranks": sorted({probe.rank for ranks in found.probes.values() for probe in ranks}),
    }
    return {"probes": described, "problems": found.problems}
