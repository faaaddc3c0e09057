"""The `configs` check, and the topology that two configs tell."""

import re
from dataclasses import replace
from typing import Any

from msgspec import structs

from parity_cli.checks.configs.components import subfolder_configs
from parity_cli.checks.configs.layout import layout_changes
from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.configs import RECORDED_LAYOUT, Config, ConfigEvidence
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import unreadable
from parity_cli.model.source import Location
from parity_cli.model.wording import count, some
from parity_cli.readers.case import RESOLVED_CONFIG
from parity_cli.readers.configs import CONFIG_NAMES, find_configs, looks_like_config, read_config
from parity_cli.terms.acceptance import Topology
from parity_cli.terms.config_keys import belongs
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

Configs = dict[str, Config | EvidenceError]
_Paired = tuple[dict[str, tuple[Config, Config]], list[EvidenceError]]

_SAVED_AT = re.compile(r"(?:checkpoint-|(?:step|iter)[-_=]?)(\d{1,15})(?:\.\w+|/)?$")


def _read(location: Location) -> Configs:
    return {name: _attempt(file) for name, file in find_configs(location).items()}


def _attempt(file: Location) -> Config | EvidenceError:
    try:
        return read_config(file)
    except EvidenceError as error:
        return error


def _read_below(location: Location, paths: tuple[str, ...]) -> Configs:
    return {path: _attempt(location / path) for path in paths if (location / path).is_file()}


def _found(side: Side) -> Configs:
    """What the side holds unasked: a file may be evidence of another kind."""
    if side.location.is_dir() or side.load(looks_like_config):
        return side.load(_read)
    return {}


def _has_settings(config: Config | EvidenceError) -> bool:
    """A Recorder that was given no config writes only the layout."""
    if isinstance(config, EvidenceError) or not config.values:
        return True
    return not all(key.startswith(f"{RECORDED_LAYOUT}.") for key in config.values)


def presence(job: Job) -> tuple[bool, bool]:
    sides = (job.baseline, job.candidate)
    below = tuple(subfolder_configs(job)[0])
    ours, theirs = (
        any(map(_has_settings, (_found(side) | side.load(_read_below, below)).values()))
        for side in sides
    )
    return ours, theirs


def _paired(baseline: Side, ours: Configs, candidate: Side, theirs: Configs) -> _Paired:
    """Configs pair by name. Where each side has one, these pair whatever their names."""
    both_folders = baseline.location.is_dir() and candidate.location.is_dir()
    if len(ours) == len(theirs) == 1 and not (both_folders and RESOLVED_CONFIG in ours | theirs):
        theirs = dict(zip(ours, theirs.values(), strict=True))
    elif not both_folders and (shared := ours.keys() & theirs.keys()):
        ours, theirs = ({name: side[name] for name in shared} for side in (ours, theirs))
    return _by_name(baseline, ours, candidate, theirs)


def _by_name(baseline: Side, ours: Configs, candidate: Side, theirs: Configs) -> _Paired:
    pairs, problems = {}, []
    for name in ours | theirs:
        mine = ours.get(name) or _absent(baseline, name)
        other = theirs.get(name) or _absent(candidate, name)
        if isinstance(mine, Config) and isinstance(other, Config):
            pairs[name] = (mine, other)
        problems += [found for found in (mine, other) if isinstance(found, EvidenceError)]
    return pairs, problems


def _absent(side: Side, name: str) -> EvidenceError:
    problem = f"has no {name}, which the other side has"
    next_step = "add it, or name the two files to `parity compare-configs`"
    return EvidenceError(side.location, problem, next_step, code="missing")


def run(job: Job) -> Outcome:
    # Every comparison asks this module for the topology, and few need these.
    from parity_cli.checks.configs.check import compare_configs
    from parity_cli.checks.configs.companions import companion_paths
    from parity_cli.checks.configs.settling import settled_by

    ours, theirs = job.baseline.load(_read), job.candidate.load(_read)
    below, left_out = subfolder_configs(job)
    beside, lone = companion_paths(job, below)
    below, left_out = [*below, *beside], [*left_out, *lone]
    if not (ours or theirs or below):
        problem = f"has no config, and neither has {job.candidate.location}"
        next_step = f"name the files; a directory is searched for {some(CONFIG_NAMES, 20)}"
        raise EvidenceError(job.baseline.location, problem, next_step, code="missing")
    pairs, problems = _paired(job.baseline, ours, job.candidate, theirs)
    ours, theirs = (side.load(_read_below, tuple(below)) for side in (job.baseline, job.candidate))
    components, lacking = _by_name(job.baseline, ours, job.candidate, theirs)
    findings = list(map(unreadable, [*problems, *lacking]))
    settled = replace(settled_by(job.earlier.values()), same_release=_same_release(pairs))
    pairs = {name: _renamed(*pair, job.terms) for name, pair in (pairs | components).items()}
    result = compare_configs(pairs, job.terms, findings, settled, left_out)
    return Outcome(result, ConfigEvidence(list(pairs.values())))


def _same_release(pairs: dict[str, tuple[Config, Config]]) -> bool:
    releases = (
        {str(side.values.get("transformers_version")) for side in pair} for pair in pairs.values()
    )
    return any(len(found) == 1 and "None" not in found for found in releases)


def _renamed(baseline: Config, candidate: Config, terms: Terms) -> tuple[Config, Config]:
    spelling, _ = terms.naming.as_baseline(baseline.values, candidate.values)
    if spelling.keys() <= baseline.values.keys():  # a rename of tensors must not swap settings
        return baseline, candidate
    values = {spelling.get(key, key): value for key, value in candidate.values.items()}
    note = f"had {count(len(spelling), 'key')} renamed"
    return baseline, structs.replace(candidate, values=values, notes=[*candidate.notes, note])


def tell(job: Job) -> Terms:
    topology, source = _topology_of(job.baseline, job.candidate, job.options)
    timeline = job.terms.timeline
    if timeline.resume and timeline.restored is None:
        timeline = replace(timeline, restored=_resumed_from(job.candidate))
    return replace(job.terms, topology=topology, topology_source=source, timeline=timeline)


def _resumed_from(side: Side) -> int | None:
    """The step in the name of the checkpoint that a config says the run resumed from."""
    steps = (
        int(found[1])
        for config in _found(side).values()
        if isinstance(config, Config)
        for key, value in config.values.items()
        if isinstance(value, str) and belongs(key, "resume") and (found := _SAVED_AT.search(value))
    )
    return max(steps, default=None)


def _topology_of(baseline: Side, candidate: Side, options: Options) -> tuple[Topology, str]:
    """The tier, and where it came from."""
    if options.topology is not None:
        return options.topology, "--topology"
    try:
        pairs, _ = _paired(baseline, _found(baseline), candidate, _found(candidate))
    except EvidenceError:  # the check itself reports it
        pairs = {}
    if changes := [key for pair in pairs.values() for key in layout_changes(*pair)]:
        return "cross", f"the configs differ in {some(changes, 3)}"
    return "same", "the configs" if pairs else "default"


def describe(side: Side, options: Options) -> dict[str, Any]:
    found = _found(side)
    configs = {name: config for name, config in found.items() if isinstance(config, Config)}
    if not found:
        return {}
    return {
        "configs": {
            name: {"format": config.format, "keys": len(config.values), "case": config.is_case}
            for name, config in configs.items()
        },
        "notes": [f"{config.label} {note}" for config in configs.values() for note in config.notes],
        "problems": [error for error in found.values() if isinstance(error, EvidenceError)],
    }
