"""From the series of a log to its curves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import GRAD_NORM, LOSS, LR, RESERVED, STEP_TIME
from parity_cli.readers import limits
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import Tabular
from parity_cli.readers.curves.lines import CUT_SHORT, example, shortened
from parity_cli.readers.curves.logs import vocabulary
from parity_cli.readers.curves.logs.counting import Counting
from parity_cli.readers.curves.logs.layout import Shape
from parity_cli.readers.curves.logs.scan import Row, Scan, rank_of
from parity_cli.readers.curves.logs.series import Series, has_diverged, is_lesser
from parity_cli.readers.curves.logs.standing import gaps_filled, has_twin_lines, takes_turns
from parity_cli.readers.curves.logs.vocabulary import AVERAGED, EPOCH, RANK, loss_rank

_STEP = "step"
# A log is called by its writer's name where its lines have these fields.
_WRITERS = {
    "torchtitan log": {"step", "loss", "memory", "mfu"},
    "nanoGPT log": {"iter", "loss", "time", "mfu"},
    "llm.c log": {"step", "trl"},
}
_TIME_OF_STEP = re.compile(r"(per )?(step|iter|batch) time|time( per)? (step|iter)|dt|time|ms")


@dataclass
class _Records:
    """The rows of the table. Each key belongs to the first series that has it."""

    main: Series
    rows: list[tuple[int, dict[str, object]]] = field(default_factory=list)
    owners: dict[str, Series] = field(default_factory=dict)
    further_losses: list[str] = field(default_factory=list)

    def add(self, series: Series, renamed: dict[str, str], counting: Counting) -> None:
        """An empty name in `renamed` leaves a figure out."""
        places: dict[Shape, list[tuple[str, int]]] = {}
        for row in series.rows:
            if (taken := places.get(row.shape)) is None:
                taken = places[row.shape] = [
                    (name, row.shape.places[key])
                    for key in row.shape.figures
                    if (name := renamed.get(key, key))
                    and self.owners.setdefault(name, series) is series
                ]
            self.append(row, {name: row.cells[place] for name, place in taken}, counting)

    def add_beside(self, series: Series) -> None:
        """Each of these lines belongs to the main line that it stands beside."""
        for row, beside in zip(series.rows, self.main.rows, strict=True):
            keys = (k for k in row.shape.figures if self.owners.setdefault(k, series) is series)
            self.append(beside, {key: row.own(key) for key in keys}, self.main.counting)

    def append(self, row: Row, record: dict[str, object], counting: Counting) -> None:
        step = counting.step(row)
        stepped = counting.counter and (counting.length or not counting.restarts)
        if record and (step is not None or not stepped):
            for key, cell in (_STEP, step), (EPOCH, counting.epoch(row)), (RANK, rank_of(row)):
                if cell is not None:
                    record[key] = cell
            self.rows.append((row.number, record))


def read_series(reading: Tabular, scan: Scan, every: list[Series], main: Series) -> CurveSet:
    shape, counting = main.shape, main.counting
    others = [one for one in every if one is not main]
    rivals = [
        one
        for one in others
        if shape.losses and one.shape.losses == shape.losses and not is_lesser(one, main)
    ]
    records = _Records(main)
    for number, one in enumerate([main, *rivals] if rivals else [], 1):
        keys = filter(names.names_a_role, one.shape.figures)
        records.add(one, {key: f"{key} ({number})" for key in keys}, one.counting)
        line = shortened(_first_line(scan, one)[1])
        reading.notes.append(f"{shape.losses[0]} ({number}) is from lines like {line}")
    if not rivals:
        records.add(main, {}, counting)
    for one in sorted(others, key=lambda one: -len(one.rows)):
        if one not in rivals:
            _add_divergences(reading, records, one)
            if one.announced or has_twin_lines(one, main):
                _add_announced(records, one)
            else:
                _add_other(records, one)
    _drop_idle_ranks(records)
    records.rows.sort(key=itemgetter(0))
    reading.table.add_records([row for _, row in records.rows], [line for line, _ in records.rows])
    _report_damage(reading, scan, main)
    _describe(reading, main)
    found = reading.curve_set()
    first, line = _first_line(scan, main)
    taken = next(row for number, row in records.rows if number >= first.number)
    return replace(_settled(found, records), example=example(first.number, line, taken))


def _first_line(scan: Scan, series: Series) -> tuple[Row, str]:
    first = scan.rows[series.rows[0].shape][0]
    return first, scan.examples[first.shape]


def _add_announced(records: _Records, one: Series) -> None:
    """Lines like the main ones, after `Evaluating...`. The evaluation may have printed nothing."""
    main = records.main
    if one.announced:
        renamed = {key: f"eval/{key}" for row in one.rows for key in row.shape.figures}
        records.add(one, renamed, Counting())
        records.further_losses += map(renamed.__getitem__, one.shape.losses)
        return
    training, tied = gaps_filled(one, main)
    for row in training:
        cells = (row.own(key) for key in one.shape.figures)
        records.append(row, dict(zip(main.shape.figures, cells, strict=True)), main.counting)
    lines = {row.number for row in training}
    if rest := [row for row in one.rows if row.number not in lines]:
        left = Series(one.shape, rest)
        records.add(left, {}, _counting_beside(left, main.counting))
        keys = zip(one.shape.figures, main.shape.figures, strict=True)
        records.further_losses += [k for k, twin in keys if twin in main.shape.losses and not tied]


def _add_other(records: _Records, one: Series) -> None:
    main, shape = records.main, one.shape
    counting = _counting_beside(one, main.counting)
    lesser = bool(shape.losses) and (shape.loss_rank or 0) <= (main.shape.loss_rank or 0)
    lesser = lesser and is_lesser(one, main)
    if len(one.rows) < 2 and not (one.evaluates and counting.counter):
        return
    renamed = {}
    beside = takes_turns(one, main)
    stepped = counting == main.counting and counting.counter in shape.steps and not one.drawn
    for key in {key for row in one.rows for key in row.shape.figures}:
        roles = [role for role in (GRAD_NORM, LR) if names.role_rank(role, key) is not None]
        logged = (names.role_rank(r, k) is not None for r in roles for k in main.shape.figures)
        if roles and any(logged):  # a setting or a remark, beside the steps' own
            renamed[key] = "" if LR in roles or key in main.shape.figures else f"summary/{key}"
        elif roles and counting != main.counting:
            if not (beside or _is_logged_throughout(one, key, main)):
                renamed[key] = "" if LR in roles else f"summary/{key}"
        elif lesser and one.evaluates:  # both losses are estimates over other batches
            renamed[key] = f"eval/{key}"
        elif lesser and stepped and shape.losses == (key,) and not shape.aside:
            renamed[key] = names.SECOND_LOSS
        elif loss_rank(key) is not None and (lesser or main.shape.loss_rank == AVERAGED):
            renamed[key] = f"summary/{key}"
    if (
        beside
        and not renamed
        and (counting != main.counting or one.rows[0].number < main.rows[0].number)
    ):
        records.add_beside(one)
    else:
        records.add(one, renamed, counting)
    # The main lines may be those of an evaluation that does not say so.
    if len(one.rows) >= len(main.rows) and not (one.drawn or one.of_micro_batches or one.evaluates):
        losses = shape.losses or filter(vocabulary.is_loss_function, shape.figures)
        records.further_losses += [renamed.get(key, key) for key in losses]


def _is_logged_throughout(one: Series, key: str, main: Series) -> bool:
    """As opposed to a setting, or a warning of an overflow."""
    among = (row for row in one.rows if row.number > main.rows[0].number and not one.drawn)
    cells = {row.own(key) or "" for row in among}
    return sum(any(map(str.isdecimal, cell)) for cell in cells) > 1


def _counting_beside(one: Series, main: Counting) -> Counting:
    """The main series' way of counting, where it fits these lines too."""
    counted = sum(row.counter(main.counter or "") is not None for row in one.rows)
    own = one.shape.steps
    placed = own or one.counting.counter or len(one.rows) == 1
    if 2 * counted > len(one.rows) and placed and (main.counter != EPOCH or not own):
        return main
    by_step = own and vocabulary.is_step(own[0]) and main.fineness == 2 and not main.restarts
    return one.counting if by_step and not one.counting.restarts else Counting()


def _add_divergences(reading: Tabular, records: _Records, one: Series) -> None:
    """A remark such as `loss is nan at step 7` may be all that a diverged step prints."""
    main = records.main
    if not one.shape.losses or (one.shape.losses != main.shape.losses and not is_lesser(one, main)):
        return  # a part of the loss, with a curve of its own
    seen = any(map(has_diverged, main.rows))
    for row in filter(has_diverged, one.rows if main.shape.losses else []):
        if main.counting.step(row) is not None and row.own(main.counting.counter or ""):
            cell = row.own(row.shape.losses[0])
            records.append(row, {main.shape.losses[0]: cell}, main.counting)
        elif row.number > main.rows[0].number and not seen:
            problem = "this line reports a loss that is not finite, at no known step"
            next_step = "look for an overflow there, or choose the lines with --pattern"
            reading.problems.append(
                EvidenceError(reading.source, problem, next_step, line=row.number)
            )


def _drop_idle_ranks(records: _Records) -> None:
    """A number that differs from step to step, and never within one, is no rank."""
    main = records.main
    if len(set(map(rank_of, main.rows))) < 2:
        return
    steps = list(map(main.counting.step, main.rows))
    if None not in steps and len(set(steps)) == len(steps):
        for _, record in records.rows:
            record.pop(RANK, None)


def _report_damage(reading: Tabular, scan: Scan, main: Series) -> None:
    stem = main.shape.stem
    for shape, rows in scan.rows.items():
        lost = stem and shape.stem == stem and shape.counters == main.shape.counters
        if lost and main.shape.losses and not any("loss" in key.lower() for key in shape.figures):
            for row in rows:
                reading.damage("a step's record starts here, but is not whole", row.number)
    for number, other in scan.overlong:
        if stem and other == stem:
            reading.problems.append(limits.LOG_RECORD_CHARACTERS.exceeded(scan.file, number))
    if scan.cut is not None:
        reading.damage(CUT_SHORT, scan.cut)


def _describe(reading: Tabular, main: Series) -> None:
    shape = main.shape
    fields = {*shape.counters, *shape.figures}
    reading.format = next((name for name in _WRITERS if _WRITERS[name] <= fields), reading.format)
    reading.fixed_format, reading.epochs_as_steps, reading.step_key = True, False, _STEP
    known = dict(_units(main))
    if shape.loss_rank == AVERAGED and len(shape.losses) == 1:
        known[LOSS] = shape.losses[0], 1
        reading.notes.append(f"the loss is {shape.losses[0]}, since no step's own was logged")
    plain = (key for key, unit in zip(shape.figures, shape.units, strict=True) if not unit)
    if not shape.losses and len(possible := list(filter(vocabulary.may_be_loss, plain))) == 1:
        known[LOSS] = possible[0], 1
        reading.notes.append(f"the loss is {possible[0]}, since no figure is called a loss")
    reading.known = known
    reading.notes += filter(None, [main.counting.note()])


def _units(main: Series) -> Iterator[tuple[str, tuple[str, float]]]:
    for key, unit in zip(main.shape.figures, main.shape.units, strict=True):
        if unit == "ms" and _TIME_OF_STEP.fullmatch(names.plain(key)):
            yield STEP_TIME, (key, 1e-3)
        elif unit == "GiB" and key == "memory":  # torchtitan's
            yield RESERVED, (key, 2.0**30)


def _settled(found: CurveSet, records: _Records) -> CurveSet:
    """Without the epoch, which only places the rows, and with how their steps were counted."""
    counting = records.main.counting
    counted = None if counting.first_epoch is None else (counting.first_epoch, counting.length)
    curves = {
        key: replace(curve, counted_from=counted)
        for key, curve in found.curves.items()
        if key.rpartition(names.RUN_SEPARATOR)[2] != EPOCH
    }
    ranks = {rank: _settled(own, records) for rank, own in found.ranks.items()}
    return replace(found, curves=curves, ranks=ranks, further_losses=records.further_losses)
