"""Compare the layouts of two checkpoint events: a save against a load, or two saves."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from parity_cli.checks.wording import one_sided_code
from parity_cli.model.finding import Finding, blocked, fail, unreadable
from parity_cli.model.layouts import Layout, LayoutEvent
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.wording import count, some
from parity_cli.terms.terms import Terms

Holders = dict[int, Layout]  # one tensor, by rank
_TOPOLOGY_FIELDS = ("mesh_dim_names", "mesh_shape", "placements", "local_shape")
_CODES = {"global_shape": "shape_mismatch", "dtype": "dtype_mismatch"}
_RECORD_AGAIN = "restore the file, or record the save or load again"
_OTHER_TOPOLOGY = "if the topology is meant to differ, add --topology cross"


class _Side:
    """One event by tensor. Pipeline stages hold different names, so these are united."""

    def __init__(self, role: str, event: LayoutEvent) -> None:
        self.role, self.event = role, event
        self.tensors: dict[str, Holders] = {}
        for rank, layouts in sorted(event.ranks.items()):
            for name, layout in layouts.items():
                self.tensors.setdefault(name, {})[rank] = layout
        meshes = (_mesh_size(holders) for holders in self.tensors.values())
        self.world = max(max(event.recorded_ranks) + 1, max(meshes, default=0))
        self.lost = self.world - len(event.ranks)

    def __str__(self) -> str:
        return f"the {self.role}'s {self.event.name}"

    def fail(self, code: str, message: str, next_step: str, **place: Any) -> Finding:
        place |= {"step": self.event.step, "stage": Stage.CHECKPOINT}
        return fail(code, message, details={"next": next_step}, **place)

    def damage(self) -> Iterator[Finding]:
        yield from map(unreadable, self.event.problems)
        if absent := self.world - len(self.event.recorded_ranks):
            ranks = (rank for rank in range(self.world) if rank not in self.event.recorded_ranks)
            first = list(islice(ranks, 5))
            message = (
                f"{self} lacks the files of {absent:,} of its {count(self.world, 'rank')} in "
                f"{self.event.folder}: rank {some(first)}{' and more' * (absent > len(first))}"
            )
            yield blocked(
                "missing_rank", message, _RECORD_AGAIN, rank=first[0], file=self.event.folder
            )

    def inconsistencies(self, name: str) -> Iterator[Finding]:
        holders = self.tensors[name]
        shape = _usual(holders, "global_shape")
        for rank, layout in holders.items():
            if layout.global_shape is None:
                message = f"{name} has no global_shape at rank {rank} of {self}"
                yield blocked("damaged", message, _RECORD_AGAIN, name=name, rank=rank)
                break
        for rank, layout in holders.items():
            if layout.global_shape not in (None, shape):
                message = (
                    f"{name} has global_shape {_shown(layout.global_shape)} at rank {rank} of "
                    f"{self}, but {_shown(shape)} at other ranks"
                )
                next_step = "check how that rank builds the model"
                yield self.fail("ranks_disagree", message, next_step, name=name, rank=rank)
                break
        if len(holders) + self.lost < (mesh := _mesh_size(holders)):
            rank = next(rank for rank in sorted(self.event.ranks) if rank not in holders)
            message = (
                f"{name} is held by {len(holders):,} of the {count(mesh, 'rank')} of its mesh in "
                f"{self}; rank {rank} lacks it"
            )
            next_step = "check that every rank saves and loads its shard"
            yield self.fail("missing_shard", message, next_step, name=name, rank=rank)


def compare_layouts(baseline: LayoutEvent, candidate: LayoutEvent, terms: Terms) -> CheckResult:
    ours, theirs = _Side("baseline", baseline), _Side("candidate", candidate)
    spelling, renamed = terms.naming.as_baseline(ours.tensors, theirs.tensors)
    theirs.tensors = {spelling.get(name, name): held for name, held in theirs.tensors.items()}
    strict = (terms.restore_topology or terms.topology) == "same"
    findings = [*ours.damage(), *theirs.damage()]
    if strict and not ours.lost and not theirs.lost and ours.world != theirs.world:
        message = f"{ours} has {count(ours.world, 'rank')} and {theirs} has {theirs.world:,}"
        findings.append(theirs.fail("rank_count", message, _OTHER_TOPOLOGY))
    compared = 0
    ignored, created = [], []
    for name in ours.tensors | theirs.tensors:
        if terms.ignores(name):
            ignored.append(name)
            continue
        holding = [side for side in (ours, theirs) if name in side.tensors]
        findings += [found for side in holding for found in side.inconsistencies(name)]
        if len(holding) == 2:
            compared += 1
            findings += islice(
                _differences(name, ours, theirs, strict, terms.tensors.allow_cast), 1
            )
        elif holding == [theirs] and name.startswith("optimizer."):
            created.append(name)
        else:
            findings += _one_sided(name, holding[0], theirs if ours in holding else ours, strict)
    notes = [f"{theirs} against {ours}", *renamed]
    if created:
        entries = count(len(created), "optimizer entry", "optimizer entries")
        notes.append(f"{entries} only in the candidate, as loading creates them: {some(created)}")
    not_checked = [NotChecked("values", "layout records hold none; --values reads checkpoints")]
    if ignored:
        not_checked.append(NotChecked(some(ignored), "ignored"))
    fields = "names, shapes, dtypes, meshes and shards" if strict else "names, shapes and dtypes"
    return conclude(
        "checkpoints",
        findings,
        compared=compared,
        unit="layouts",
        limits=[f"equal {fields}"],
        notes=notes,
        not_checked=not_checked,
        data={"baseline_event": baseline.name, "candidate_event": candidate.name},
    )


def _one_sided(name: str, holder: _Side, lacker: _Side, strict: bool) -> Iterator[Finding]:
    """A lost file may have held it, unless a rank that was read should have it too."""
    expected_at = holder.tensors[name].keys() & lacker.event.ranks.keys()
    if not lacker.lost or (strict and expected_at):
        next_step = "check what the checkpoint code leaves out, or use --ignore"
        yield lacker.fail(
            one_sided_code(lacker.role),
            f"{name} is in {holder}, not in {lacker}",
            next_step,
            name=name,
        )


def _differences(
    name: str, ours: _Side, theirs: _Side, strict: bool, allow_cast: bool
) -> Iterator[Finding]:
    mine, other = ours.tensors[name], theirs.tensors[name]
    shapes = _usual(mine, "global_shape"), _usual(other, "global_shape")
    cases: list[tuple[str, int | None, Any, Any]] = [("global_shape", None, *shapes)]
    first_ours, first_theirs = next(iter(mine.values())), next(iter(other.values()))
    for rank in sorted(mine.keys() | other.keys()):
        pair = mine.get(rank, first_ours), other.get(rank, first_theirs)
        if pair[0] != pair[1]:
            shard_fields = _TOPOLOGY_FIELDS[: None if rank in mine and rank in other else -1]
            for field in (*["dtype"] * (not allow_cast), *(shard_fields if strict else ())):
                cases.append((field, rank, getattr(pair[0], field), getattr(pair[1], field)))
    unequal = [case for case in cases if case[2] != case[3]]
    for field, at, was, now in sorted(unequal, key=lambda case: None in case[2:]):
        where = "" if at is None else f" at rank {at}"
        message = f"{name}{where}: {field} is {_shown(was)} in {ours} and {_shown(now)} in {theirs}"
        if was is not None and now is not None:
            next_step = _OTHER_TOPOLOGY if field in _TOPOLOGY_FIELDS else "compare the two configs"
            code = _CODES.get(field, "layout_mismatch")
            yield theirs.fail(code, message, next_step, name=name, rank=at)
        elif field in _TOPOLOGY_FIELDS and (was or now):
            yield blocked("damaged", message, _RECORD_AGAIN, name=name, rank=at)


def _usual(holders: Holders, field: str) -> Any:
    """What most ranks say, so that the odd one out is the one that is named."""
    votes = Counter(getattr(layout, field) for layout in holders.values())
    votes.pop(None, None)
    return votes.most_common(1)[0][0] if votes else None


def _mesh_size(holders: Holders) -> int:
    meshes = {layout.mesh_shape for layout in holders.values()}
    return min(max(math.prod(mesh or ()) for mesh in meshes), 2**62)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(str, value))}]"
    return "absent" if value is None else str(value)
