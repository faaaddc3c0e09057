"""Ranks that only repeat each other are one run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest

import numpy as np
from msgspec.structs import replace

from parity_cli.model.curves import Curve, Pass
from parity_cli.readers.curves import names
from parity_cli.readers.passes import as_pass, worth_keeping

Runs = Mapping[str, list[Curve]]


def computes_no_loss(curves: list[Curve]) -> bool:
    """torchtitan prints a loss of -1 on all pipeline stages but the last."""
    return any(c.key == "loss" and len(c.values) and np.all(c.values == -1) for c in curves)


def agree(runs: Runs) -> bool:
    """Whether no two runs give a judged scalar different values at one step."""
    seen: dict[str, dict[int, str]] = {}
    lengths: dict[str, int] = {}
    for curve in (c for curves in runs.values() for c in curves if names.names_a_role(c.key)):
        values = seen.setdefault(curve.key, {})
        points = zip(curve.steps.tolist(), map(repr, curve.values.tolist()), strict=True)
        if any(values.setdefault(step, value) != value for step, value in points):
            return False
        length = len(curve.steps)
        if not curve.has_steps and lengths.setdefault(curve.key, length) != length:
            return False
    return True


def merged(runs: Runs) -> list[Curve]:
    """Each scalar with the values and the nulls of every rank."""
    by_key = defaultdict(list)
    for curves in runs.values():
        for curve in curves:
            by_key[curve.key].append(curve)
    return [_merged(curves) for curves in by_key.values()]


def _merged(curves: list[Curve]) -> Curve:
    points = [Pass(curve.steps, curve.values) for curve in curves]
    steps, values = (np.concatenate(part[::-1]) for part in zip(*points, strict=True))
    unique, last = np.unique(steps, return_index=True)
    newest_first = (c.passes[::-1] or (own,) for c, own in zip(curves, points, strict=True))
    passes = [_together(filter(None, alike)) for alike in zip_longest(*newest_first)]
    return replace(
        max(curves, key=lambda curve: len(curve.steps)),
        steps=unique,
        values=values[last],
        repeated=sum(curve.repeated for curve in curves) + len(steps) - len(unique),
        null_steps=tuple(sorted({step for curve in curves for step in curve.null_steps})),
        passes=worth_keeping(passes[::-1]),
    )


def _together(passes: Iterable[Pass]) -> Pass:
    steps, values = zip(*passes, strict=True)
    return as_pass(np.concatenate(steps), np.concatenate(values))
