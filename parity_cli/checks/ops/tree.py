"""An op trace as an indented tree, for `parity inspect`."""

from collections.abc import Iterator
from typing import Any

from parity_cli.checks.ops.findings import signature
from parity_cli.model.errors import EvidenceError
from parity_cli.model.ops import Entry, Footer, OpTrace

MOST_TREE_LINES = 5000

Heading = tuple[str, str]  # kind, text


def describe_trace(trace: OpTrace, problems: list[EvidenceError]) -> dict[str, Any]:
    known_problems = len(problems)
    tree = _Tree()
    steps: dict[int, None] = {}
    operators = 0
    hidden: tuple[str, ...] = ()
    for line in trace.lines(problems):
        if isinstance(line, Footer):
            hidden = line.hidden
            continue
        steps[line.step] = None
        operators += line.kind not in ("annotation", "function", "state")
        if line.kind != "state":
            tree.add(line)
    return {
        "rank": trace.header.rank,
        "file": trace.label,
        "torch": trace.header.torch,
        "settings": trace.header.settings,
        "steps": list(steps),
        "operators": operators,
        "complete": len(problems) == known_problems,
        "hidden": hidden,
        "tree_total": tree.total,
        "tree": tree.lines,
    }


class _Tree:
    """Calls under headings for their step, their phase and each module around them."""

    def __init__(self) -> None:
        self.lines: list[dict[str, Any]] = []
        self.total = 0
        self._open: list[Heading] = []

    def add(self, entry: Entry) -> None:
        headings = list(_headings(entry))
        for depth, (kind, text) in enumerate(headings):
            if self._open[: depth + 1] != headings[: depth + 1]:
                self._line(depth, kind, text, None)
        self._open = headings
        shown = _text(entry) if len(self.lines) < MOST_TREE_LINES else ""
        self._line(len(headings) + entry.depth, entry.kind, shown, entry.source)

    def _line(self, depth: int, kind: str, text: str, source: str | None) -> None:
        self.total += 1
        if len(self.lines) < MOST_TREE_LINES:
            self.lines.append({"depth": depth, "kind": kind, "text": text, "source": source})


def _headings(entry: Entry) -> Iterator[Heading]:
    yield "step", f"step {entry.step}"
    yield "phase", str(entry.phase)
    parts = entry.module.split(".")[:100] if entry.module else []
    for end in range(1, len(parts) + 1):
        yield "module", ".".join(parts[:end])


def _text(entry: Entry) -> str:
    text = f"[{entry.name}]" if entry.kind == "annotation" else signature(entry)
    if any(tensor.non_finite for tensor in entry.outputs):
        text += "  (not finite)"
    return f"{text}  {entry.log}" if entry.log else text
