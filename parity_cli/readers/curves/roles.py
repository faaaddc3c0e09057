"""Which curve is the loss, the gradient norm, the learning rate, a timing or a memory figure."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from parity_cli.model.curves import Curve
from parity_cli.model.names import in_natural_order
from parity_cli.model.run_curves import (
    ALLOCATED,
    GRAD_NORM,
    LOSS,
    LR,
    RESERVED,
    SAMPLE_RATE,
    STEP_TIME,
    TOKEN_RATE,
)
from parity_cli.readers.curves import names

NAMED_ROLES = (LOSS, GRAD_NORM, LR)  # those that a scalar's name can tell
MILLISECOND, MIB, GIB = 1e-3, 2.0**20, 2.0**30

# Meanings that only the format can tell: role -> (key, factor to the role's unit).
Known = Mapping[str, tuple[str, float]]

_PER_SECOND = "(per )?(s|sec|second)"
_PERFORMANCE_NAMES = {
    STEP_TIME: "(timing )?(step|iter|iteration|batch) (time|timing|duration)( in)?"
    "|(elapsed )?time per (step|iter|iteration)|time end to end|time step|dt",
    TOKEN_RATE: f"(throughput )?(tps|wps|(tokens?|tok) {_PER_SECOND})",
    SAMPLE_RATE: f"(throughput )?(samples|examples|images) {_PER_SECOND}",
    ALLOCATED: "(mem |memory )?(max|peak) (mem |memory )?(allocated|alloc|active)|peak mem(ory)?",
    RESERVED: "(mem |memory )?(max|peak) (mem |memory )?reserved",
}
_TIME_UNITS = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": MILLISECOND}
_MEMORY_UNITS = {"bytes": 1.0, "mb": MIB, "mi b": MIB, "mib": MIB}
_MEMORY_UNITS |= {"gb": GIB, "gi b": GIB, "gib": GIB}
_UNITS = {STEP_TIME: _TIME_UNITS, ALLOCATED: _MEMORY_UNITS, RESERVED: _MEMORY_UNITS}


@dataclass
class Roles:
    taken: dict[str, str] = field(default_factory=dict)
    ambiguous: dict[str, list[str]] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)
    blank: dict[str, str] = field(default_factory=dict)


def assign_roles(
    curves: Mapping[str, Curve], blank: Iterable[str], known: Known, name_of: Callable[[str], str]
) -> Roles:
    """`name_of` gives the part of a key that names the metric. `blank` keys hold no number."""
    roles = Roles()
    averages = _run_averages(curves, name_of)
    named = {key: name_of(key) for key in curves if key not in averages}
    with_blank = named | {key: name_of(key) for key in blank}
    for role in NAMED_ROLES:
        best = _best_named(role, with_blank)
        keys = [key for key in best if key in curves]
        if best and not keys:  # a lesser name must not stand in for it
            roles.blank[role] = best[0]
        if keys and role == "lr" and _are_numbered_alike(keys):
            first, *further = sorted(keys, key=in_natural_order)
            further += [key for key in named if key.startswith(f"{first}[") and key not in further]
            roles.taken |= {f"lr[{index}]": key for index, key in enumerate(further, 1)}
            keys = [first]
        if keys and all(_same(curves[keys[0]], curves[key]) for key in keys[1:]):
            roles.taken[role] = keys[0]
        elif keys:
            roles.ambiguous[role] = keys
    for role, (key, scale) in {**_performance(named), **known}.items():
        if key in curves:
            roles.taken[role] = key
            if scale != 1:
                roles.scales[role] = scale
    return roles


def _run_averages(curves: Mapping[str, Curve], name_of: Callable[[str], str]) -> set[str]:
    """The Hugging Face Trainer ends a run with `train_loss`, the mean of all its steps."""
    keys = [key for key in curves if re.search(r"(^|[/.])train_loss$", name_of(key).lower())]
    summarised = any(key.lower().endswith(("train_runtime", "total_flos")) for key in curves)
    losses = [key for key in curves if names.role_rank("loss", name_of(key)) == 0]
    longest = max((len(curves[key].steps) for key in losses), default=0)
    return {key for key in keys if summarised or len(curves[key].steps) == 1 < longest}


def _best_named(role: str, named: Mapping[str, str]) -> list[str]:
    ranks = {key: names.role_rank(role, name) for key, name in named.items()}
    best = min((rank for rank in ranks.values() if rank is not None), default=None)
    return [key for key, rank in ranks.items() if rank is not None and rank == best]


def _are_numbered_alike(keys: list[str]) -> bool:
    return len({re.sub(r"\d+", "", key) for key in keys}) == 1


def _same(first: Curve, second: Curve) -> bool:
    return np.array_equal(first.steps, second.steps) and np.array_equal(
        first.values, second.values, equal_nan=True
    )


@cache
def _with_units() -> dict[str, re.Pattern[str]]:
    return {
        role: re.compile(f"(?:{pattern})(?: (?P<unit>.+))?")
        for role, pattern in _PERFORMANCE_NAMES.items()
    }


def names_performance(name: str) -> bool:
    return any(pattern.fullmatch(names.core(name)) for pattern in _with_units().values())


def _performance(named: Mapping[str, str]) -> dict[str, tuple[str, float]]:
    found: dict[str, tuple[str, float]] = {}
    for role, with_unit in _with_units().items():
        units = _UNITS.get(role, {"": 1.0})
        for key, name in named.items():
            match = with_unit.fullmatch(names.core(name))
            if match and (unit := match["unit"] or "") in units:
                found.setdefault(role, (key, units[unit]))
    return found
