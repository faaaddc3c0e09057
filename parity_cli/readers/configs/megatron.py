"""The block of arguments that Megatron-LM prints as it starts."""

import ast
import warnings
from collections.abc import Iterator
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.wording import count, without_addresses
from parity_cli.readers import limits
from parity_cli.readers.text import decode, line_blocks, utf8_blocks

_START = lazy_regex(rb"----- arguments -----")
_END = lazy_regex(rb"----- end of arguments -----")
_COLOUR = lazy_regex(r"\x1b\[[0-9;]*m")
# Two spaces, then the name padded with dots. A name of 48 letters or more gets none.
_ARGUMENT = lazy_regex(r"(?:^ *|  )(?:(\w+) \.+|(\w{48,}) ?)(?: (.*))?$")
_LITERAL = lazy_regex(r"[\[({].*|True|False|None")


def has_arguments(file: Location) -> bool:
    """Whether a block starts among the file's first lines."""
    tail, seen = b"", 0
    for block in utf8_blocks(file):
        if _START.search(tail + block):
            return True
        tail, seen = block[-32:], seen + len(block)
        if seen > limits.CONFIG_BYTES.most:
            break
    return False


def read_arguments(file: Location) -> tuple[dict[str, Any], list[str]]:
    """The arguments of the last block, and notes on how it was read."""
    blocks = 0
    lines: list[tuple[int, str]] = []
    for lines in _blocks(file):  # noqa: B007
        blocks += 1
    arguments: dict[str, Any] = {}
    others = 0
    for number, line in lines:
        if found := _ARGUMENT.search(line):
            name, value = found[1] or found[2], _value(found[3] or "")
            if repr(arguments.setdefault(name, value)) != repr(value):
                problem = f"the argument {name!r} has two values"
                raise EvidenceError(file, problem, "keep one rank's lines", line=number)
        elif line:
            others += 1
    notes = [f"holds {blocks} argument blocks; the last counts"] if blocks > 1 else []
    if others:
        notes.append(f"{count(others, 'line')} of the argument block named no argument")
    return arguments, notes


def _blocks(file: Location) -> Iterator[list[tuple[int, str]]]:
    lines: list[tuple[int, str]] | None = None
    number = size = 0
    for block in line_blocks(file):
        if lines is None and not _START.search(block):
            number += block.count(b"\n")
            continue
        for line in block.splitlines():
            number += 1
            if _START.search(line):
                lines, size = [], 0
            elif lines is not None and _END.search(line):
                yield lines
                lines = None
            elif lines is not None:
                size += len(line)
                limits.CONFIG_BYTES.enforce(size, file, number)
                lines.append((number, _COLOUR.sub("", decode(line)).rstrip()))
    if lines is not None:
        problem = "the argument block ends before 'end of arguments'"
        raise EvidenceError(file, problem, "copy the whole log", code="truncated", line=number)


def _value(text: str) -> Any:
    """Python printed it with `str`, so only containers have quotes."""
    text = without_addresses(text.strip())
    try:
        if _LITERAL.fullmatch(text):
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        if "_" not in text:
            return int(text) if text.lstrip("-").isdigit() else float(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        pass
    return text
