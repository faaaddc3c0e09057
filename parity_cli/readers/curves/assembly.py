"""From the points that a format holds to a CurveSet."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import ArrayLike

from parity_cli.model.curves import Curve, CurveSet, Precision
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.wording import count, some
from parity_cli.readers.curves.names import RUN_SEPARATOR
from parity_cli.readers.curves.precision import EXACT, has_decimals, shortest_decimals
from parity_cli.readers.curves.roles import NAMED_ROLES, Known, assign_roles
from parity_cli.readers.damage import RESTORE
from parity_cli.readers.json_text import MAX_DAMAGED_LINES

TRAINER_DECIMALS = 4


def make_curve(
    key: str, steps: ArrayLike, values: ArrayLike, precision: Precision = EXACT
) -> Curve:
    """A curve from points in the order they were written: the last of a step counts."""
    at, logged = np.asarray(steps, np.int64), np.asarray(values, np.float64)
    if precision.kind == "float32":  # text may hold the shortest decimal for each
        logged = logged.astype(np.float32).astype(np.float64)
    if np.all(at[1:] > at[:-1]):
        return Curve(key, at, logged, precision)
    unique, last = np.unique(at[::-1], return_index=True)
    return Curve(key, unique, logged[::-1][last], precision, repeated=len(at) - len(unique))


@dataclass
class Reading:
    """What a reader has to say about one source, besides its points."""

    source: Location
    format: str
    run: str | None = None  # as --run names it
    problems: list[EvidenceError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    known: Known = field(default_factory=dict)

    def damage(self, problem: str, line: int | None = None, file: object = None) -> None:
        self.problems.append(EvidenceError(file or self.source, problem, RESTORE, line=line))

    def finish(self, found: Iterable[Curve], name_of: Callable[[str], str] = str) -> CurveSet:
        curves = {curve.key: curve for curve in found if len(curve.steps)}
        if not curves:
            raise next(iter(self.problems), self._empty())
        roles = assign_roles(curves, self.known, name_of)
        loss = roles.taken.get("loss")
        if loss and _is_from_trainer({name_of(key): curve for key, curve in curves.items()}):
            curves[loss] = as_trainer_loss(curves[loss])
        problems = self.problems[:MAX_DAMAGED_LINES]
        if more := len(self.problems) - len(problems):
            total = f"{count(more, 'more place')} cannot be read"
            problems.append(EvidenceError(self.source, total, RESTORE))
        return CurveSet(
            label=str(self.source),
            format=self.format,
            curves=curves,
            roles=roles.taken,
            ambiguous=roles.ambiguous,
            scales=roles.scales,
            problems=problems,
            notes=list(dict.fromkeys(self.notes)),
        )

    def finish_runs(self, runs: Mapping[str, Sequence[Curve]]) -> CurveSet:
        """One of several runs whose keys start with its name; or all, with no role taken."""

        def only(name: str) -> CurveSet:
            prefix = name + RUN_SEPARATOR
            return self.finish(runs[name], lambda key: key.removeprefix(prefix))

        filled = [name for name, curves in runs.items() if curves]
        if len(filled) == 1:
            return only(filled[0])
        if self.run is not None and filled:
            return only(choose_run(filled, self.run, self.source))
        each = [only(name) for name in filled]
        possible = {
            role: [key for one in each for key in one.keys_for(role)] for role in NAMED_ROLES
        }
        return replace(
            self.finish(curve for curves in runs.values() for curve in curves),
            roles={},
            scales={},
            ambiguous={role: keys for role, keys in possible.items() if keys},
            runs=filled,
        )

    def _empty(self) -> EvidenceError:
        return EvidenceError(
            self.source,
            f"holds no scalars (read as {self.format})",
            "check that the run logged at least one step to this file",
            code="no_curves",
        )


def matching_runs(runs: Sequence[str], wanted: str) -> list[str]:
    """By whole name, else by whole parts of a path or a glob, else by any part of the name."""
    wanted = wanted.strip("/")
    tests: tuple[Callable[[str], bool], ...] = (
        lambda run: run == wanted,
        lambda run: f"/{wanted}/" in f"/{run}/" or fnmatchcase(run, wanted),
        lambda run: wanted.lower() in run.lower(),
    )
    return next((found for test in tests if (found := list(filter(test, runs)))), [])


def choose_run(runs: Sequence[str], wanted: str, source: object) -> str:
    matches = matching_runs(runs, wanted)
    if len(matches) != 1:
        raise several_runs(source, matches or runs, None if matches else wanted)
    return matches[0]


def several_runs(source: object, runs: Sequence[str], absent: str | None = None) -> EvidenceError:
    holds = f"has no run {absent!r}; it holds" if absent else "holds"
    return EvidenceError(
        source,
        f"{holds} {count(len(runs), 'run')}: {some(runs, 20)}",
        "choose one with --run NAME, or --run BASE=CAND",
        code="ambiguous",
    )


def _is_from_trainer(curves: Mapping[str, Curve]) -> bool:
    """Whether the Hugging Face Trainer logged these, through any of its integrations."""
    if any(name.endswith(("train_runtime", "total_flos")) for name in curves):
        return True
    epoch = curves.get("train/epoch")
    fractional = epoch is not None and not has_decimals(epoch.values, 0)
    return fractional and {"train/loss", "train/learning_rate"} <= curves.keys()


def as_trainer_loss(curve: Curve) -> Curve:
    """The Trainer's loss is a mean since its last log, and older versions round it."""
    curve = replace(curve, interval_mean=True)
    if curve.precision.kind in ("decimals", "significant") and not curve.precision.inferred:
        return curve
    values = curve.values
    if curve.precision.kind == "float32":
        values = shortest_decimals(values.astype(np.float32))
    if not has_decimals(values, TRAINER_DECIMALS):
        return curve
    return replace(curve, values=values, precision=Precision("decimals", TRAINER_DECIMALS))
