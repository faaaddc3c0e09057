"""A check's exhibits as terminal tables. `most` caps the rows; None shows them all."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from parity_cli.model.exhibits import ConfigDifference, Figure, OperatorContext, TensorRow
from parity_cli.model.report import Report
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count
from parity_cli.reports import phrases, selection
from parity_cli.reports.folding import Family, families
from parity_cli.reports.phrases import number, standing, times_limit, word
from parity_cli.reports.screen import Line, Span, labelled, margin, table, verdict_style


def more(total: int, shown: int, noun: str, plural: str | None = None) -> Iterator[Line]:
    if total > shown:
        rest = count(total - shown, f"more {noun}", plural and f"more {plural}")
        yield labelled("", f"and {rest}", "dim")


def tensor_table(rows: Sequence[TensorRow], most: int | None) -> Iterator[Line]:
    """One row for each family of repeated tensors, with the figures of its worst."""
    if most is not None and Verdict.FAIL not in map(attrgetter("verdict"), rows):
        return
    folded = families(rows)
    if most is not None:
        folded = [family for family in folded if family.failing]
    shown = folded[:most]
    if shown:
        header = ["failing", "rel L2", "max abs", "vs limit", "worst tensor of its kind"]
        yield from table(header, map(_family_cells, shown))
        yield from more(len(folded), len(shown), "kind of tensor", "kinds of tensor")


def _family_cells(family: Family) -> list[str | Span]:
    worst = family.rows[0]
    about = "≈" if worst.estimated else ""
    return [
        Span(f"{family.failing}/{len(family.rows)}", "red" if family.failing else ""),
        *(number(v) if v is None else about + number(v) for v in (worst.rel_l2, worst.max_abs)),
        times_limit(worst.over_limit),
        phrases.tensor_label(worst),
    ]


def config_table(differences: Sequence[ConfigDifference], most: int | None) -> Iterator[Line]:
    shown = differences[:most]
    for difference in shown:
        baseline, candidate = phrases.config_values(difference)
        verdict = None if difference.verdict is Verdict.PASS else difference.verdict
        lead = margin(verdict or "diff", verdict_style(verdict))
        change = Span(f"{difference.path}: {baseline} → {candidate}")
        yield Line([lead], [change, Span(f"  ({difference.reason})", "dim")])
    yield from more(len(differences), len(shown), "difference")


def figure_table(figures: Sequence[Figure]) -> Iterator[Line]:
    gated = any(figure.budget for figure in figures)
    rows: list[list[str | Span]] = []
    for figure in figures:
        rows.append([figure.name, *phrases.figure_cells(figure)])
        if gated:
            rows[-1].append(Span(phrases.budget(figure), verdict_style(figure.verdict)))
    if rows:
        yield from table(["", "baseline", "candidate", "change", *["budget"] * gated], rows)


def operator_table(context: OperatorContext, around: int | None) -> Iterator[Line]:
    """The operators within `around` lines of the one in focus."""
    lines = context.lines
    if around is not None:
        focus = next((index for index, line in enumerate(lines) if line.focus), 0)
        lines = lines[max(focus - around, 0) : focus + around + 1]
    yield labelled("ops", f"{context.title} (rank {context.rank})")
    rows = []
    for line in lines:
        style = "bold" if line.focus else "dim" if line.status == "same" else ""
        about = [line.module, line.outputs, line.source if line.focus or around is None else None]
        status = f"{'>' if line.focus else ' '} {line.status.replace('_', ' ')}"
        cells = [status, line.operator, "  ".join(filter(None, about))]
        rows.append([Span(cell, style) for cell in cells])
    yield from table([], rows)


def case_table(report: Report) -> Iterator[Line]:
    """A matrix's cases by its checks."""
    names, grid = selection.case_grid(report)
    rows = [
        [
            Span(case.report.verdict, verdict_style(case.report.verdict)),
            *(
                Span(word(standing(check)), verdict_style(standing(check)).removeprefix("bold "))
                if check
                else Span("-", "dim")
                for check in results
            ),
            Span(case.name),
        ]
        for case, results in zip(report.cases, grid, strict=True)
    ]
    yield from table(["verdict", *names, "case"], rows)
