"""Op traces as the options present them: with steps moved and chosen, and modules renamed."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity_cli.model.errors import EvidenceError
from parity_cli.model.ops import Entry, Footer, Header, OpTrace
from parity_cli.model.steps import StepRange
from parity_cli.terms.terms import Terms


@dataclass(frozen=True)
class _View:
    trace: OpTrace
    offset: int
    steps: StepRange  # after the offset
    modules: dict[str, str]

    @property
    def label(self) -> str:
        return self.trace.label

    @property
    def header(self) -> Header:
        return self.trace.header

    def lines(self, problems: list[EvidenceError]) -> Iterator[Entry | Footer]:
        for line in self.trace.lines(problems):
            if isinstance(line, Entry):
                line.step += self.offset
                line.module = self.modules.get(line.module, line.module)
            if isinstance(line, Footer) or line.step in self.steps:
                yield line


def viewed(baseline: OpTrace, candidate: OpTrace, terms: Terms) -> tuple[OpTrace, OpTrace]:
    ours: dict[str, str] = {}
    theirs: dict[str, str] = {}
    if terms.naming.renames:
        *sides, _ = terms.naming.pair(_prefixes(baseline), _prefixes(candidate))
        ours, theirs = (
            {old.removesuffix("."): new.removesuffix(".") for new, old in names.items()}
            for names in sides
        )
    span, offset = terms.timeline.span, terms.timeline.offset
    return _View(baseline, 0, span, ours), _View(candidate, offset, span, theirs)


def _prefixes(trace: OpTrace) -> set[str]:
    """Modules as their tensors' names start, so that one rename serves both."""
    entries = (line for line in trace.lines([]) if isinstance(line, Entry))
    return {f"{entry.module}." for entry in entries if entry.module}
