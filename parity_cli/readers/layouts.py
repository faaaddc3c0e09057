"""`checkpoint/<event>_rank<R>.json`: the layouts that each rank saved or loaded."""

import re

from msgspec import Struct, structs

from parity_cli.model.errors import EvidenceError
from parity_cli.model.layouts import Layout, LayoutEvent, plain_placement
from parity_cli.model.source import Location
from parity_cli.model.tensors import dtype_name
from parity_cli.readers.case import find_below
from parity_cli.readers.json_text import read_json

SAVE, LOAD = "before_save", "after_load"
_FOLDER = "checkpoint"
_FILE_NAME = rf"((?:{SAVE}|{LOAD}).*)_rank(\d{{1,9}})\.json"

EventFiles = tuple[tuple[int, Location], ...]  # by rank


class LayoutFile(Struct):
    """One rank's layouts at one save or load."""

    tensor_layouts: dict[str, Layout]


def find_events(case: Location) -> dict[str, EventFiles]:
    """The run's own saves and loads, from the oldest to the newest."""
    events: dict[str, list[tuple[int, Location]]] = {}
    for file in find_below(case, _FOLDER, _FILE_NAME):
        if named := re.fullmatch(_FILE_NAME, file.name):
            events.setdefault(named[1], []).append((int(named[2]), file))
    return {
        event: tuple(sorted(events[event], key=lambda item: item[0]))
        for event in sorted(events, key=_age)
    }


def find_warm_start_events(case: Location) -> dict[str, EventFiles]:
    return find_events(case / "initialize")


def event_step(event: str) -> int | None:
    number = re.search(r"\d{1,18}$", event)
    return int(number[0]) if number else None


def _age(event: str) -> tuple[int, str]:
    step = event_step(event)
    return -1 if step is None else step, event


def read_event(event: str, files: EventFiles) -> LayoutEvent:
    ranks: dict[int, dict[str, Layout]] = {}
    problems = []
    plain: dict[Layout, Layout] = {}  # most layouts repeat, over layers and over ranks
    for rank, file in files:
        try:
            layouts = read_json(file, LayoutFile).tensor_layouts
            for name, layout in layouts.items():
                layouts[name] = plain.get(layout) or plain.setdefault(layout, _plain(layout))
            if ranks.setdefault(rank, layouts) != layouts:
                problem = f"another folder holds a different {file.name}"
                raise EvidenceError(file, problem, "remove the one from another run")
        except EvidenceError as error:
            problems.append(error)
    return LayoutEvent(
        name=event,
        step=event_step(event),
        folder=str(files[0][1].parent),
        recorded_ranks=frozenset(rank for rank, _ in files),
        ranks=ranks,
        problems=problems,
    )


def _plain(layout: Layout) -> Layout:
    placements = layout.placements and tuple(map(plain_placement, layout.placements))
    return structs.replace(
        layout, dtype=layout.dtype and dtype_name(layout.dtype), placements=placements
    )
