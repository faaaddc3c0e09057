"""From the points that a format holds to a CurveSet."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from parity_cli.model.curves import EXACT, Curve, CurveSet, Pass, Precision
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import Values
from parity_cli.model.source import Location
from parity_cli.model.wording import count, some
from parity_cli.readers.curves.names import LOG_CALLS, RUN_SEPARATOR
from parity_cli.readers.curves.precision import has_decimals, shortest_decimals
from parity_cli.readers.curves.roles import NAMED_ROLES, Known, assign_roles
from parity_cli.readers.curves.wanted import Wanted
from parity_cli.readers.damage import RESTORE
from parity_cli.readers.json_text import MAX_DAMAGED_LINES
from parity_cli.readers.passes import as_pass, pass_rows, worth_keeping

TRAINER_DECIMALS = 4
_CAPTURED = (".log", ".out", ".txt", "stdout")


def make_curve(
    key: str,
    steps: ArrayLike,
    values: ArrayLike,
    precision: Precision = EXACT,
    restarts: Sequence[int] = (),
) -> Curve:
    """A curve from points in the order they were written. For `restarts`, see `pass_rows`."""
    at, logged = np.asarray(steps, np.int64), np.asarray(values, np.float64)
    if precision.kind == "float32":  # text may hold the shortest decimal for each
        logged = logged.astype(np.float32).astype(np.float64)
    if np.all(at[1:] > at[:-1]):
        return Curve(key, at, logged, precision)
    unique, last = np.unique(at[::-1], return_index=True)
    passes = worth_keeping(as_pass(at[rows], logged[rows]) for rows in pass_rows(at, restarts))
    repeated = len(at) - len(unique)
    return Curve(key, unique, logged[::-1][last], precision, repeated=repeated, passes=passes)


@dataclass
class Reading:
    """What a reader has to say about one source, besides its points."""

    source: Location
    format: str
    run: str | None = None  # as --run names it
    problems: list[EvidenceError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    known: Known = field(default_factory=dict)
    whole: bool = False  # it holds all that the run logged, as an export need not
    wanted: Wanted = None
    empty: Sequence[str] = ()  # columns that hold no number

    def damage(self, problem: str, line: int | None = None, file: object = None) -> None:
        self.problems.append(EvidenceError(file or self.source, problem, RESTORE, line=line))

    def pass_over(self, prose: Sequence[int], last_row: int, problem: str) -> None:
        """Lines of text may close a table. Only captured output also has them among its rows."""
        captured = self.source.name.removesuffix(".gz").endswith(_CAPTURED)
        for line in prose:
            if line < last_row and not captured:
                self.damage(problem, line)
        if skipped := [line for line in prose if line > last_row or captured]:
            lines = count(len(skipped), "line")
            self.notes.append(f"passed over {lines} of other text, from line {skipped[0]}")

    def finish(self, found: Iterable[Curve], name_of: Callable[[str], str] = str) -> CurveSet:
        every = {curve.key: curve for curve in found}
        curves = {key: curve for key, curve in every.items() if len(curve.steps)}
        if not curves:
            raise next(iter(self.problems), self._empty())
        roles = assign_roles(
            curves, [key for key in every if key not in curves], self.known, name_of
        )
        loss = roles.taken.get("loss")
        if loss and _is_from_trainer({name_of(key): curve for key, curve in curves.items()}):
            curves[loss] = as_trainer_loss(_with_end(curves[loss], curves, whole=self.whole))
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
            blank=roles.blank,
            empty=[*self.empty, *(key for key in every if key not in curves)],
            problems=problems,
            notes=list(dict.fromkeys(self.notes)),
        )

    def finish_runs(self, runs: Mapping[str, Sequence[Curve]]) -> CurveSet:
        """One of several runs whose keys start with its name; or all, with no role taken."""

        def only(name: str) -> CurveSet:
            prefix = name + RUN_SEPARATOR
            return self.finish(runs[name], lambda key: key.removeprefix(prefix))

        filled = [name for name, curves in runs.items() if any(len(c.steps) for c in curves)]
        if self.run is not None and filled:
            chosen = self.chosen_run(list(runs), filled)
            return replace(only(chosen), run=chosen)
        if len(filled) == 1:
            return only(filled[0])
        each = [only(name) for name in filled]
        possible = {
            role: [key for one in each for key in one.keys_for(role)] for role in NAMED_ROLES
        }
        return replace(
            self.finish(curve for curves in runs.values() for curve in curves),
            roles={},
            scales={},
            blank={},
            ambiguous={role: keys for role, keys in possible.items() if keys},
            runs=filled,
        )

    def chosen_run(self, runs: Sequence[str], filled: Sequence[str]) -> str:
        """The one that --run names. No other stands in for a run that logged nothing."""
        matches = matching_runs(runs, self.run or "")
        if len(matches) != 1:
            raise several_runs(self.source, matches or runs, None if matches else self.run)
        if matches[0] not in filled:
            problem = f"the run {matches[0]!r} holds no scalars"
            next_step = "check that it logged a step, or choose another with --run"
            raise EvidenceError(self.source, problem, next_step, code="no_curves")
        return matches[0]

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


def several_runs(source: object, runs: Sequence[str], absent: str | None = None) -> EvidenceError:
    holds = f"has no run {absent!r}; it holds" if absent else "holds"
    return EvidenceError(
        source,
        f"{holds} {count(len(runs), 'run')}: {some(runs, 20)}",
        "choose one with --run NAME, or --run BASE=CAND"
        + ("; a name may be empty" if absent else ""),
        code="ambiguous",
    )


def _is_from_trainer(curves: Mapping[str, Curve]) -> bool:
    """Whether the Hugging Face Trainer logged these, through any of its integrations."""
    if any(name.endswith(("train_runtime", "total_flos")) for name in curves):
        return True
    epoch = curves.get("train/epoch")
    fractional = epoch is not None and not has_decimals(epoch.values, 0)
    return fractional and {"train/loss", "train/learning_rate"} <= curves.keys()


def _with_end(loss: Curve, curves: Mapping[str, Curve], *, whole: bool) -> Curve:
    """The Trainer logs its runtime at its last step. A run without one was cut off."""
    if loss.reached is not None or not loss.has_steps or loss.step_key == LOG_CALLS:
        return loss
    summaries = (c for key, c in curves.items() if key.endswith("train_runtime") and c.has_steps)
    ends = [_last_step(curve) for curve in summaries]
    return replace(loss, reached=max([_last_step(loss), *ends])) if ends or whole else loss


def _last_step(curve: Curve) -> int:
    return int((curve.passes[-1] if curve.passes else curve).steps[-1])


def as_trainer_loss(curve: Curve) -> Curve:
    """The Trainer's loss is a mean since its last log, and older versions round it."""
    curve = replace(curve, interval_mean=True)
    if curve.precision.kind in ("decimals", "significant") and not curve.precision.inferred:
        return curve

    def printed(values: Values) -> Values:
        narrow = curve.precision.kind == "float32"
        return shortest_decimals(values.astype(np.float32)) if narrow else values

    values, passes = printed(curve.values), [Pass(at, printed(v)) for at, v in curve.passes]
    if not all(has_decimals(v, TRAINER_DECIMALS) for v in (values, *(p.values for p in passes))):
        return curve
    precision = Precision("decimals", TRAINER_DECIMALS)
    return replace(curve, values=values, passes=tuple(passes), precision=precision)
