"""Text as numbered lines, and the signs that its last line was cut short."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.wording import some
from parity_cli.readers.curves import names
from parity_cli.readers.text import BLOCK_BYTES, decode, line_blocks

CUT_SHORT = "the file ends in the middle of this line"
OPENING_CHARACTERS = 1 << 16
RECENT_LINES = 200  # how many lines show what a whole one looks like
_ESCAPES = lazy_regex(r"\x1b\[[0-9;?]*[A-Za-z]|\ufeff")
_START_OF_NUMBER = lazy_regex(r"[-+]?[\d.]*([eE][-+]?\d*)?")
_NUMBER = lazy_regex(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d*)?")
_ENOUGH_TO_TELL = 3
_SHOWN = 200  # characters of a line


def text_blocks(file: Location, problems: list[EvidenceError]) -> Iterator[tuple[int, str]]:
    """Yield (first line number, whole lines), as `plain_texts` has them."""
    number = 1
    for text in plain_texts(file, problems):
        yield number, text
        number += line_counter(text)(0, len(text))


def plain_texts(
    file: Location, problems: list[EvidenceError], size: int = BLOCK_BYTES
) -> Iterator[str]:
    """Blocks of whole lines, without colours and with LF for CRLF."""
    ends_with_cr = None
    try:
        for block in line_blocks(file, size):
            text = decode(block).replace("\N{NO-BREAK SPACE}", " ")
            if "\r" in text:  # one character is found far faster than two
                text = text.replace("\r\n", "\n")
            if "\x1b" in text or "\ufeff" in text:
                text = _ESCAPES.sub("", text)
            if ends_with_cr is None:
                ends_with_cr = "\n" not in text
            yield text.replace("\r", "\n") if ends_with_cr else text
    except EvidenceError as error:
        problems.append(error)


def line_counter(text: str) -> Callable[[int, int], int]:
    """Counts the line ends between two places, on long texts several times faster than `count`."""
    if len(text) < OPENING_CHARACTERS:
        return partial(text.count, "\n")
    import numpy as np

    ends = np.frombuffer(text.encode("latin-1", "replace"), np.uint8) == ord("\n")
    return lambda start, end: int(np.count_nonzero(ends[start:end]))


def opening(file: Location) -> str:
    """The first lines: enough to tell the format by."""
    text = ""
    for block in plain_texts(file, []):
        text += block
        if len(text) >= OPENING_CHARACTERS:
            break
    return text


def shortened(line: str) -> str:
    line = " ".join(line.split())
    return repr(line if len(line) <= _SHOWN else line[:_SHOWN] + "…")


def example(number: int, line: str, taken: Mapping[str, object]) -> str:
    """One line of a log, and what was taken from it."""
    keys = sorted(taken, key=lambda key: (key != "step", not names.names_a_role(key)))
    cells = some([f"{key} = {taken[key]}" for key in keys if key != "epoch"], 8)
    return f"line {number}, {shortened(line)}, was read as {cells}"


def is_cut_line(line: str, records: Sequence[str]) -> bool:
    """Whether a last line with no line end is only the beginning of one like these."""
    if "\0" in line:
        return True
    line = line.rpartition("\r")[2].partition("\x1b")[0]
    if not line.strip() or "%|" in line:
        return False
    outline = _outline(line)
    outlines = list(map(_outline, records))
    if outline not in outlines:
        return any(other.startswith(outline) for other in outlines)
    alike = [other for other, own in zip(records, outlines, strict=True) if own == outline]
    *earlier, last = (["", *_NUMBER.findall(text)][-1] for text in (*alike, line))
    return bool(last) and line.endswith(last) and looks_cut(last, earlier)


def _outline(line: str) -> str:
    return _NUMBER.sub("0", "".join(line.split()))


def looks_cut(last: str, earlier: Sequence[str]) -> bool:
    """Whether a number that ends a file, with no line end, lacks digits that all others have."""
    filled = [cell for cell in earlier if cell]
    if len(filled) < _ENOUGH_TO_TELL or not _START_OF_NUMBER.fullmatch(last):
        return False
    if not last:
        return len(filled) == len(earlier)  # a sparse column may end in an empty cell
    if all(cell.isdecimal() for cell in filled):
        widths = list(map(len, filled))
        return widths == sorted(widths) and len(last) < widths[-1]
    if "e" in last.lower() or all("e" in cell.lower() for cell in filled):
        return not re.search(r"[eE][-+]?\d", last) or bool(re.search(r"[eE][-+]0$", last))
    decimals = [len(cell.partition(".")[2]) for cell in filled if "." in cell]
    # Full values differ in length, so only a much shorter one stands out among them.
    padded = len(set(decimals)) == 1 and any(cell.endswith("0") for cell in filled)
    return len(last.partition(".")[2]) < min(decimals, default=0) - (0 if padded else 2)
