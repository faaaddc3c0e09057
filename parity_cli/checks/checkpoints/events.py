"""The layout records of two cases: which events to pair."""

from typing import Any

from parity_cli.checks.checkpoints.layouts import compare_layouts
from parity_cli.checks.job import Job, Side
from parity_cli.model.errors import EvidenceError
from parity_cli.model.layouts import LayoutEvent
from parity_cli.model.report import CheckResult
from parity_cli.model.source import Location
from parity_cli.model.steps import with_step_moved
from parity_cli.model.wording import some
from parity_cli.readers.layouts import (
    LOAD,
    SAVE,
    EventFiles,
    event_step,
    find_events,
    find_warm_start_events,
    read_event,
)


def has_records(side: Side) -> bool:
    return bool(side.load(find_events) or side.load(find_warm_start_events))


def _events(found: dict[str, EventFiles], kind: str) -> dict[str, EventFiles]:
    return {event: files for event, files in found.items() if event.startswith(kind)}


def restored_step(side: Side) -> int | None:
    """The step of the newest checkpoint that the run loaded, where its name tells."""
    loads = list(_events(side.load(find_events), LOAD)) if side.location.is_dir() else []
    return event_step(loads[-1]) if loads and "step" in loads[-1] else None


def run(job: Job) -> CheckResult:
    saves = _events(job.baseline.load(find_events), SAVE)
    own = job.candidate.load(find_events)
    offset = job.terms.timeline.offset
    moved = {with_step_moved(event, offset): event for event in own}
    shared = [event for event in saves if event in moved]
    if shared and not job.terms.resume:
        saved, compared = shared[-1], moved[shared[-1]]
    else:
        compared = _newest_load(job, own)
        # A split at the first step restores the warm start.
        saves = _events(job.baseline.load(find_warm_start_events), SAVE) | saves
        saved = _save_of(compared, saves, job)
    baseline = job.baseline.load(_read, saved, saves[saved])
    return compare_layouts(baseline, read_event(compared, own[compared]), job.terms)


def _read(_: Location, event: str, files: EventFiles) -> LayoutEvent:
    return read_event(event, files)


def _newest_load(job: Job, events: dict[str, EventFiles]) -> str:
    if loads := list(_events(events, LOAD)):
        return loads[-1]
    problem = f"has no checkpoint/{LOAD}*_rank*.json of its own"
    if not job.terms.resume:
        problem += ", and no save that the baseline also made"
    next_step = "check that the run saved or loaded a checkpoint, and recorded its layouts"
    raise EvidenceError(job.candidate.location, problem, next_step, code="missing")


def _save_of(load: str, saves: dict[str, EventFiles], job: Job) -> str:
    wanted = SAVE + load.removeprefix(LOAD)
    if load == LOAD and saves:
        return list(saves)[-1]
    if wanted in saves:
        return wanted
    problem = (
        f"has no {wanted} for the candidate's {load}; its saves: {some(list(saves)) or 'none'}"
    )
    next_step = "compare with the run that saved this checkpoint"
    raise EvidenceError(job.baseline.location, problem, next_step, code="missing")


def describe(side: Side) -> dict[str, Any]:
    events = [read_event(*found) for found in side.load(find_events).items()]
    if not events:
        return {}
    layouts = {
        event.name: {"ranks": len(event.ranks), "tensors": len(set().union(*event.ranks.values()))}
        for event in events
    }
    return {"layouts": layouts, "problems": [error for found in events for error in found.problems]}
