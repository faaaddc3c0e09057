"""JSON Lines or JSON: a row for each sequence, columns of ragged lists, or servers' responses."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.logprobs import Scored
from parity_cli.model.source import Location
from parity_cli.readers.json_text import parse_json, read_rows
from parity_cli.readers.logprobs.fields import (
    MASK_KEYS,
    TOKEN_KEYS,
    Fields,
    is_gathered,
    ungathered,
    value_keys,
)
from parity_cli.readers.logprobs.responses import response_rows
from parity_cli.readers.text import decode, line_blocks, read_text


def read_json_sequences(file: Location, fields: Fields) -> Iterator[Scored]:
    first = decode(next(line_blocks(file), b"")).lstrip().partition("\n")[0]
    row = None
    with suppress(EvidenceError):
        row = parse_json(first, file)
    if isinstance(row, dict):
        problems: list[EvidenceError] = []
        for lines, rows in read_rows(file, dict[str, Any], problems):
            if problems:
                break
            for line, row in zip(lines, rows, strict=True):
                yield from sequences_in(row, fields, line)
        if problems:
            raise problems[0]
    elif isinstance(row, list):
        for line, text in enumerate(read_text(file).split("\n"), 1):
            if text.strip():
                yield from sequences_in(parse_json(text, file, line), fields, line)
    else:
        yield from sequences_in(parse_json(read_text(file), file), fields)


def sequences_in(value: Any, fields: Fields, line: int | None = None) -> Iterator[Scored]:
    if isinstance(value, list):
        if not value or not isinstance(value[0], list | dict):
            yield fields.scored({fields.wanted or "logprobs": value}, line)
            return
        for item in value:
            yield from sequences_in(ungathered(item), fields, line)
    elif not isinstance(value, dict):
        raise fields.damaged("holds something that is no sequence", line)
    elif (rows := _response(value, fields, line)) is not None:
        yield from (Fields(fields.file).scored(row, line) for row in rows)
    elif (inner := _only_list_of_rows(value, fields)) is not None:
        yield from sequences_in(inner, fields, line)
    else:
        yield from _row_or_columns(value, fields, line)


def _response(
    value: dict[str, Any], fields: Fields, line: int | None
) -> list[dict[str, Any]] | None:
    if fields.key or fields.wanted in value or value_keys(value):
        return None
    try:
        rows = response_rows(value)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        problem, advice = "is a response without log-probabilities", "ask the server for `logprobs`"
        raise EvidenceError(fields.file, problem, advice, code="missing", line=line) from error
    return rows if fields.wanted in (None, "logprobs", "token_logprobs") else None


def _only_list_of_rows(value: dict[str, Any], fields: Fields) -> list[Any] | None:
    """As in {"model": …, "sequences": […]}."""
    if fields.key or fields.wanted in value or value_keys(value):
        return None
    lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _is_nested(column: Any) -> bool:
    return isinstance(column, list) and bool(column) and isinstance(column[0], list)


def _is_one_sequence(row: dict[str, Any]) -> bool:
    """Its values alone could as well be sequences of one token each."""
    flat = (key in row and not _is_nested(row[key]) for key in (*MASK_KEYS, *TOKEN_KEYS))
    return any(flat) or isinstance(row.get("id"), str | int)


def _row_or_columns(row: dict[str, Any], fields: Fields, line: int | None) -> Iterator[Scored]:
    values = row[fields.value_key(row, line)]
    if not _is_nested(values) or (is_gathered(values) and _is_one_sequence(row)):
        yield fields.scored(row, line)
        return
    columns = {key: column for key, column in row.items() if isinstance(column, list)}
    for key in columns.keys() - fields.unread.keys():
        if len(columns[key]) != len(values):
            raise fields.damaged(f"its {key} has not {len(values):,} rows", line)
    columns = {key: column for key, column in columns.items() if len(column) == len(values)}
    for index in range(len(values)):
        yield fields.scored({key: column[index] for key, column in columns.items()}, line)
