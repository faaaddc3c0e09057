"""Making sure that the ranks of a run hold, between them, all of every parameter."""

import math
from collections.abc import Sequence

from torch.optim import Optimizer

from parity_cli.capture.recorder.ranks import Ranks
from parity_cli.capture.recorder.regions import Region, all_of
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.model.errors import UsageError

Holding = tuple[str, str, Region]  # what of which parameter, and which part of it


def take_census(
    watched: list[Watched], optimizers: Sequence[Optimizer], ranks: Ranks
) -> list[list[list[str]]]:
    """Refuses on every rank. The first one gets the names in each optimizer's groups."""
    holdings: list[Holding] = []
    for found in watched:
        region, master = found.weights().region, found.master()
        nothing = all_of(region.whole).stretch(0, 0)
        holdings.append(("weights", found.names[0], region))
        holdings.append(("master weights", found.names[0], master.region if master else nothing))
    places = {
        found.names[0]: (optimizers.index(found.optimizer), found.group)
        for found in watched
        if found.optimizer is not None
    }
    reports = ranks.gather((holdings, places))
    if problem := ranks.from_first(_gap([held for theirs, _ in reports for held in theirs])):
        raise UsageError(problem)
    for _, theirs in reports:  # a sharded optimizer knows only the parameters that it has a part of
        places = theirs | places
    return [
        [
            [found.names[0] for found in watched if places.get(found.names[0]) == (number, group)]
            for group in range(len(optimizer.param_groups))
        ]
        for number, optimizer in enumerate(optimizers)
    ]


def _gap(holdings: list[Holding]) -> str | None:
    parts: dict[tuple[str, str, tuple[int, ...]], set[Region]] = {}
    for what, name, region in holdings:
        parts.setdefault((what, name, region.whole), set()).add(region)
    for (what, name, whole), regions in parts.items():
        if (held := sum(region.size for region in regions)) != math.prod(whole):
            return (
                f"the ranks of this run hold {held:,} elements of the {what} of {name}, which has "
                f"{math.prod(whole):,}; create the Recorder on every rank that has a shard, with "
                "all of them in group=, and give it every optimizer"
            )
    return None
