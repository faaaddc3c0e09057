"""Lines of text, and how they reach a terminal or a pipe.

Rich colours and wraps them for a terminal. A pipe gets each line whole, so that names can be
searched for, and does not pay for importing Rich.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from parity_cli.model.verdict import Verdict
from parity_cli.reports.text import printable

_VERDICT_STYLES = {
    Verdict.PASS: "bold green",
    Verdict.FAIL: "bold red",
    Verdict.BLOCKED: "bold yellow",
}
_ASCII = str.maketrans(
    {"×": "x", "−": "-", "–": "-", "…": "...", "→": "->", "≤": "<=", "≥": ">=", "±": "+-"}
    | {"·": ".", "─": "-", "│": "|", "┤": "|", "┼": "+", "≈": "~"}
    | dict(zip("▁▂▃▄▅▆▇█", "__==####", strict=True))
)
_MARGIN = 10  # an indent, the widest verdict and a space
_NARROWEST_BODY = 16


class Span(NamedTuple):
    text: str
    style: str = ""


class Line(NamedTuple):
    """`body` wraps under itself, so `lead` stands clear in the margin."""

    lead: Sequence[Span] = ()
    body: Sequence[Span] = ()


BLANK = Line()


def verdict_style(verdict: Verdict | None) -> str:
    return "dim" if verdict is None else _VERDICT_STYLES[verdict]


def heading(word: str, verdict: Verdict | None, *body: Span) -> Line:
    """A line that starts at the left edge with a verdict, or a word that stands for one."""
    return Line([Span(word, verdict_style(verdict)), Span(" " * (_MARGIN - len(word)))], body)


def margin(label: str, style: str = "dim") -> Span:
    return Span(f"  {label:<{_MARGIN - 3}} ", style)


def labelled(label: str, text: str, style: str = "") -> Line:
    return Line([margin(label)], [Span(text, style)])


def table(header: Sequence[str], rows: Iterable[Sequence[str | Span]]) -> Iterator[Line]:
    """Aligned columns. Only the last one wraps, so it is the place for long names."""
    grid = [[Span(title, "dim") for title in header]] if header else []
    grid += [[_printable_span(cell) for cell in row] for row in rows]
    widths = [max(len(cell.text) for cell in column) for column in zip(*grid, strict=True)]
    for *cells, last in grid:
        lead = [
            Span(cell.text.ljust(width + 2), cell.style)
            for cell, width in zip(cells, widths, strict=False)
        ]
        yield Line([Span("  "), *lead], [last])


def _printable_span(cell: str | Span) -> Span:
    text, style = Span(cell) if isinstance(cell, str) else cell
    return Span(printable(text), style)


def plain(lines: Iterable[Line]) -> str:
    return "\n".join(
        printable("".join(span.text for span in (*line.lead, *line.body))).rstrip()
        for line in lines
    )


def show(lines: Iterable[Line]) -> None:
    """Write to standard output, in whatever characters and colours it can take."""
    if sys.stdout is None:
        return
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        _show_with_rich(lines)
    else:
        sys.stdout.write(_encodable(plain(lines)) + "\n")


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(_ASCII)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _show_with_rich(lines: Iterable[Line]) -> None:
    from rich.console import Console
    from rich.text import Text

    def styled(spans: Sequence[Span]) -> Text:
        return Text.assemble(*((_encodable(printable(text)), style) for text, style in spans))

    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    rows = []
    for line in lines:
        lead, body = styled(line.lead), styled(line.body)
        if console.width - lead.cell_len < _NARROWEST_BODY:
            lead, body = Text(), lead + body
        room = max(console.width - lead.cell_len, _NARROWEST_BODY)
        for part in body.wrap(console, room) if sys.stdout.isatty() else [body]:
            rows.append(lead + part)
            rows[-1].rstrip()
            lead = Text(" " * lead.cell_len)
    # Rich would answer a broken pipe with exit code 1, which is FAIL's.
    with console.capture() as captured:
        console.print(*rows, sep="\n", soft_wrap=True)
    sys.stdout.write(captured.get())
