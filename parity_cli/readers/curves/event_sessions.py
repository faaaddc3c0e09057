"""The event files of one folder as one run: written side by side, or one after another."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from parity_cli.model.curves import EXACT, Curve, Precision
from parity_cli.model.source import Location
from parity_cli.readers.curves.assembly import Reading, make_curve
from parity_cli.readers.curves.event_records import scalars_of
from parity_cli.readers.curves.event_scalars import PURGE, Points


@dataclass
class _Session:
    """What one launch wrote: a file, or one for each rank."""

    opened: list[str]  # the second in its name
    first_step: int | None = None
    began: float = math.inf
    ended: float = -math.inf
    files: list[dict[str, Points]] = field(default_factory=list)
    purges_from: float = math.inf

    def ran_beside(self, later: "_Session") -> bool:
        at_once = later.began == self.ended and later.opened == self.opened
        return later.first_step == self.first_step and (later.began < self.ended or at_once)


def read_event_files(files: list[Location], reading: Reading) -> list[Curve]:
    """`files` are in the order in which they were opened."""
    sessions: list[_Session] = []
    for file in files:
        own = _session_of(file, reading)
        if sessions and (last := sessions[-1]).ran_beside(own):
            last.files += own.files
            last.ended = max(last.ended, own.ended)
            last.purges_from = min(last.purges_from, own.purges_from)
        elif own.first_step is not None or own.purges_from < math.inf:
            sessions.append(own)
    tags = dict.fromkeys(tag for session in sessions for file in session.files for tag in file)
    return [_curve(tag, sessions, reading) for tag in tags]


def _session_of(file: Location, reading: Reading) -> _Session:
    scalars = scalars_of(file, reading)
    session = _Session(re.findall(r"tfevents\.(\d+)", file.name), files=[scalars])
    if scalars.keys() - {PURGE}:
        logged = [points for tag, points in scalars.items() if tag != PURGE]
        session.first_step = min(int(points.steps[0]) for points in logged)
        session.began = min(points.times[0] for points in logged)
        session.ended = max(points.times[1] for points in logged)
    if purges := scalars.pop(PURGE, None):
        session.purges_from = int(purges.steps.min())
        # For each place in the file, the lowest step that a later restart in it went back to.
        limits = np.minimum.accumulate(np.append(purges.steps, np.inf)[::-1])[::-1]
        for tag, points in scalars.items():
            kept = points.steps < limits[purges.events.searchsorted(points.events)]
            scalars[tag] = points._replace(steps=points.steps[kept], values=points.values[kept])
    return session


def _curve(tag: str, sessions: list[_Session], reading: Reading) -> Curve:
    steps, values = list[np.ndarray](), list[np.ndarray]()
    limit, float32 = math.inf, True
    for session in reversed(sessions):
        if parts := [file[tag] for file in session.files if tag in file]:
            float32 &= all(part.float32 for part in parts)
            at = np.concatenate([part.steps for part in parts])
            rows = np.argsort(at, kind="stable") if len(parts) > 1 else np.arange(len(at))
            if not (kept := at[rows] < limit).all():
                reading.notes.append(f"a restart purged what was logged from step {limit} on")
            steps.insert(0, at[rows[kept]])
            values.insert(0, np.concatenate([part.values for part in parts])[rows[kept]])
        limit = min(limit, session.purges_from)
    restarts = np.cumsum([len(part) for part in steps]).tolist()
    precision = Precision("float32") if float32 else EXACT
    return make_curve(tag, np.concatenate(steps), np.concatenate(values), precision, restarts)
