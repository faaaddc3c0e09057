"""What `parity inspect` found, for a terminal or a log."""

from collections.abc import Iterator
from typing import Any

from parity_cli.model.names import pattern_of
from parity_cli.model.verdict import Verdict
from parity_cli.reports.phrases import number
from parity_cli.reports.screen import BLANK, Line, Span, heading, labelled, show, table
from parity_cli.reports.tables import more

_MOST_ROWS = 40
_MOST_FIELDS = 6
_MOST_TRACE_LINES = 200
_NOT_SECTIONS = ("schema_version", "path", "notes", "problems")


def print_inspection(found: dict[str, Any], *, verbose: bool = False) -> None:
    show(_lines(found, None if verbose else _MOST_ROWS))


def _lines(found: dict[str, Any], most: int | None) -> Iterator[Line]:
    yield Line(body=[Span(str(found.get("path", "")), "bold")])
    for key, value in found.items():
        if key in _NOT_SECTIONS or not value:
            continue
        yield BLANK
        yield Line(body=[Span(key.replace("_", " "), "bold")])
        if key == "curves":
            lines = list(_curve_lines(value))
        elif key == "tensors":
            lines = list(_tensor_lines(value, fold=most is not None and len(value) > most))
        elif key == "ops":
            yield from _trace_lines(value, verbose=most is None)
            continue
        else:
            lines = list(_tree_lines(value, "  "))
        yield from lines[:most]
        yield from more(len(lines), most or len(lines), "line (--verbose)", "lines (--verbose)")
    if found.get("notes") or found.get("problems"):
        yield BLANK
    for note in found.get("notes", ()):
        yield heading("note", None, Span(note))
    for problem in found.get("problems", ()):
        yield heading(Verdict.BLOCKED, Verdict.BLOCKED, Span(problem["message"]))
        yield labelled("next", problem["next"])


def _curve_lines(curves: dict[str, dict[str, Any]]) -> Iterator[Line]:
    def cells(name: str, curve: dict[str, Any]) -> list[str]:
        key = curve.get("source_key") or name
        first, last = curve["first_step"], curve["last_step"]
        return [
            f"{curve['count']:,}",
            "not logged" if first is None else f"{first} to {last}",
            _scalar(curve["first"]),
            _scalar(curve["last"]),
            name if key == name else f"{name} (read from {key})",
        ]

    rows = [cells(name, curve) for name, curve in curves.items()]
    return table(["points", "steps", "first", "last", "curve"], rows)


def _tensor_lines(tensors: dict[str, dict[str, Any]], *, fold: bool) -> Iterator[Line]:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for name, tensor in tensors.items():
        kind = _scalar(tensor.get("dtype")), str(tensor.get("shape", "-"))
        alike.setdefault((*kind, pattern_of(name) if fold else name), []).append(name)
    rows = [
        [dtype, shape, names[0] if len(names) == 1 else f"{pattern} ({len(names):,} tensors)"]
        for (dtype, shape, pattern), names in alike.items()
    ]
    return table(["dtype", "shape", f"name ({len(tensors):,} in all)"], rows)


def _trace_lines(traces: list[dict[str, Any]], *, verbose: bool) -> Iterator[Line]:
    """The facts of each rank's op trace, and the call tree of the first."""
    for index, trace in enumerate(traces):
        facts = {key: fact for key, fact in trace.items() if key not in ("tree", "tree_total")}
        if index and not verbose:
            facts = {key: facts.get(key) for key in ("rank", "file", "operators", "complete")}
            yield from _tree_lines([facts], "  ")
            continue
        yield from _tree_lines(facts, "  ")
        nodes = trace["tree"][: None if verbose else _MOST_TRACE_LINES]
        for node in nodes:
            style = "bold" if node["kind"] in ("step", "phase", "module") else ""
            source = Span(f"  {node['source']}" if node.get("source") else "", "dim")
            yield Line([Span("  " * (node["depth"] + 1))], [Span(node["text"], style), source])
        yield from more(trace["tree_total"], len(nodes), "line")


def _tree_lines(value: Any, indent: str) -> Iterator[Line]:
    """Any JSON value, indented by depth."""
    if isinstance(value, dict):
        for key, item in value.items():
            flat = _record(item) or _flat(item)
            yield Line([Span(indent)], [Span(f"{key}: ", "dim"), Span(flat or "")])
            if flat is None:
                yield from _tree_lines(item, indent + "  ")
    elif isinstance(value, list):
        for item in value:
            yield from _tree_lines(_record(item) or item, indent + "  " * isinstance(item, list))
    else:
        yield Line([Span(indent)], [Span(_scalar(value))])


def _record(value: Any) -> str | None:
    """A small table of plain values, on one line."""
    if (
        not isinstance(value, dict)
        or len(value) > _MOST_FIELDS
        or None in map(_flat, value.values())
    ):
        return None
    return "  ".join(f"{key} {_flat(field)}" for key, field in value.items())


def _flat(value: Any) -> str | None:
    """A value that belongs on one line, or None."""
    if isinstance(value, dict):
        return None if value else "none"
    if not isinstance(value, list):
        return _scalar(value)
    if any(isinstance(item, dict | list) or " " in str(item) for item in value):
        return None
    shown = ", ".join(map(_scalar, value)) or "none"
    return shown if len(value) <= _MOST_ROWS else None


def _scalar(value: Any) -> str:
    return number(value, 6) if value is None or isinstance(value, float) else str(value)
