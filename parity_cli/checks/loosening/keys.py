"""The policy's keys that can be judged one by one. A change to an unknown key is a loosening."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from parity_cli.checks.loosening.limits import Loosening, is_about_limits
from parity_cli.checks.loosening.names import at_stage
from parity_cli.model.probes import PROBE_STAGES
from parity_cli.model.strict_json import to_strict
from parity_cli.terms.logprobs import LogprobPolicy
from parity_cli.terms.policy import Policy
from parity_cli.terms.strictness import glob_covers

IsLooser = Callable[[Any, Any], bool]  # of an old value and a different new one


def _never(old: object, new: object) -> bool:
    return False


def _always(old: object, new: object) -> bool:
    return True


def _switched_on(old: bool, new: bool) -> bool:
    return new


def _ceiling_raised(old: float | None, new: float | None) -> bool:
    return old is not None and (new is None or new > old)


def _floor_lowered(old: float | None, new: float | None) -> bool:
    return old is not None and (new is None or new < old)


def _more_skipped(old: int | None, new: int | None) -> bool:
    return new is not None and (old is None or new > old)


def _item_dropped(old: Sequence[object], new: Sequence[object]) -> bool:
    return not set(old) <= set(new)


def _more_ignored(old: Sequence[str], new: Sequence[str]) -> bool:
    return not all(any(glob_covers(wide, glob) for wide in old) for glob in new)


def _more_ignored_at_a_stage(old: Sequence[str], new: Sequence[str]) -> bool:
    """`up*` seems to cover `update/*`, but only the second is about a stage."""

    def at(stage: str, globs: Sequence[str]) -> list[str]:
        return [found for glob in globs if (found := at_stage(glob, stage)) is not None]

    return any(_more_ignored(at(stage, old), at(stage, new)) for stage in PROBE_STAGES)


def _more_rewritten(old: Sequence[object], new: Sequence[object]) -> bool:
    """Each rename or transform acts on the result of the one before, so order counts."""
    remaining = iter(old)
    return not all(step in remaining for step in new)


def _above(least: float) -> IsLooser:
    """For a key whose default follows from the noise, and so may be anything above `least`."""
    return lambda old, new: new != least and (old is None or new is None or new > old)


IS_LOOSER: dict[str, IsLooser] = {
    "version": _never,
    "required": _item_dropped,
    "ignore": lambda old, new: _more_ignored(old, new) or _more_ignored_at_a_stage(old, new),
    "renames": _more_rewritten,
    "transforms": _more_rewritten,
    "configs.invariants": _item_dropped,
    "configs.ignore": _more_ignored,
    "configs.default_ignores": _switched_on,
    # The first chosen metric makes the loss optional.
    "curves.metrics": lambda old, new: not old or _item_dropped(old, new),
    "curves.warmup_steps": _more_skipped,
    # Smaller windows are stricter only where they divide the larger ones.
    "curves.window": lambda old, new: bool(old % new),
    "curves.bias_max_abs": _ceiling_raised,
    "curves.bias_max_rel": _ceiling_raised,
    "curves.final_max_abs": _ceiling_raised,
    "curves.final_max_rel": _ceiling_raised,
    "tensors.allow_cast": _switched_on,
    "tensors.equal_nan": _switched_on,
    "ops.allow_structure": _switched_on,
    "ops.ignore_views": _switched_on,
    "ops.allow_cast": _switched_on,
    "ops.trust_hashes": _switched_on,
    "ops.ranks": lambda old, new: bool(new) and (not old or _item_dropped(old, new)),
    "ops.context": _never,
    "module_replay.max_precision_ratio": _ceiling_raised,
    "performance.warmup_steps": _more_skipped,
    "performance.max_step_time_ratio": _ceiling_raised,
    "performance.max_step_time_p90_ratio": _ceiling_raised,
    "performance.min_throughput_ratio": _floor_lowered,
    "performance.max_memory_ratio": _ceiling_raised,
    # A first bound replaces exact equality.
    **dict.fromkeys(
        (f"logprobs.{key}" for key in LogprobPolicy.__struct_fields__),
        lambda old, new: old is None or _ceiling_raised(old, new),
    ),
    "noise.multiplier": _above(1),
    "noise.floor": _above(0),
}


def flattened(table: Struct, prefix: str = "") -> dict[str, Any]:
    """Each key under its dotted path."""
    values: dict[str, Any] = {}
    for key in table.__struct_fields__:
        value = getattr(table, key)
        if isinstance(value, Struct):
            values |= flattened(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def loosened_keys(old: Policy, new: Policy) -> Iterator[Loosening]:
    olds, news = flattened(old), flattened(new)
    for key in olds | news:
        before, after = olds.get(key), news.get(key)
        if before == after or is_about_limits(key):
            continue
        if IS_LOOSER.get(key, _always)(before, after):
            doubt = "" if key in IS_LOOSER else ", which is not known to be as strict"
            yield Loosening(key, f"was {_shown(before)}, and is now {_shown(after)}{doubt}")


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(to_strict(value), ensure_ascii=False)
