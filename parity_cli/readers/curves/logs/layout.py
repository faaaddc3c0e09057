"""One line as a record: which of its numbers count, and which are figures."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from parity_cli.readers.curves import names
from parity_cli.readers.curves.logs import vocabulary
from parity_cli.readers.curves.logs.tokens import Span, Token, masked, tokens
from parity_cli.readers.curves.logs.vocabulary import BAR, BARE, EPOCH, LEAD, RANK, loss_rank

_SCALES = {"": "", "K": "e3", "k": "e3", "M": "e6"}
_STATED_PHASE = re.compile(
    r"""\b(?:split|mode|phase|stage)["']? ?[:=] ?["']?(\w+)|[(\[](\w+)[)\]]\s*$"""
)
_NUMBERS = re.compile(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?|\s+")
_WORD_AT_END = re.compile(r"\s*(?:loss|lr|acc\w*|ppl)\W*", re.IGNORECASE)
_LOSS_AT = re.compile(r"(?i).*\b(?:loss|cost)\b.*?(?= (?:at|after|for|in|on|@)\b[^()]*$)")
_UP_TO_LOSS = re.compile(r"(?i).*?loss.")
_OF_LOSSES = re.compile(r"(?i)\bloss(?:es)?\W{0,4}[{(\[][^})\]]{0,200}$")
_REST_OF_WORD = re.compile(r"\S*")


@dataclass(frozen=True)
class Shape:
    """What the lines of one print statement have in common."""

    counters: tuple[str, ...]
    totals: tuple[str, ...]  # the counters that also give their total
    figures: tuple[str, ...]
    units: tuple[str, ...]
    label: str  # the text before the first field, without its numbers
    stem: str  # the same up to the word `loss`, by which a line that lost its value is known
    phase: str  # the evaluation that the line speaks of, if any
    titled: bool  # its phase is that of a line above it
    aside: bool
    keras: bool

    def __hash__(self) -> int:
        return hash((self.label, self.stem, self.figures))  # cheaper, as it is taken for every line

    @cached_property
    def loss_rank(self) -> int | None:
        return min((r for r in map(loss_rank, self.figures) if r is not None), default=None)

    @cached_property
    def losses(self) -> tuple[str, ...]:
        """The figures that name the training loss best."""
        best = self.loss_rank
        return tuple(key for key in self.figures if best is not None and loss_rank(key) == best)

    @cached_property
    def has_gradient_norm(self) -> bool:
        """An evaluation has none, whatever was printed above the line."""
        return any(names.role_rank("grad_norm", key) == 0 for key in self.figures)

    @cached_property
    def steps(self) -> list[str]:
        """The counters that may count steps, the best first."""
        return vocabulary.by_preference(list(self.counters))

    @cached_property
    def places(self) -> dict[str, int]:
        """Where each field is among a line's cells."""
        keys = (*self.counters, *map(total_of, self.totals), *self.figures)
        return {key: place for place, key in enumerate(keys)}


def total_of(counter: str) -> str:
    return f"{counter}\0total"


class Layout(NamedTuple):
    """Where the cells are in every line that differs from this one only in digits."""

    shape: Shape
    cells: tuple[tuple[int, int, str, str], ...]  # start, end, a separator to drop, an exponent
    literals: tuple[tuple[int, str], ...]  # names that hold digits, which must be the same too
    rest: int | None  # where another record starts on the same line

    def cut(self, line: str) -> tuple[str, ...]:
        return tuple([line[a:b].replace(drop, "") + power for a, b, drop, power in self.cells])


@dataclass
class _Parse:
    text: str
    counters: dict[str, tuple[Span, Span | None]]
    phase: str
    scales: dict[str, str] = field(default_factory=dict)
    figures: list[tuple[str, Token]] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    bare: list[Token] = field(default_factory=list)
    literals: list[tuple[int, str]] = field(default_factory=list)
    first: int | None = None  # where the first field starts
    loss_at: int | None = None
    spoken: str = ""  # the phase of the last key, for a key that comes a second time
    pending: str = ""  # as in `loss at step 5: 0.3`, the name of the next number
    in_list: bool = False

    def add(self, token: Token) -> None:
        cell = self.text[slice(*token.span)]
        whole = cell.replace(",", "").isdecimal() and token.unit != "%"
        counter = self._counter(token, cell)
        label = token.before + (f" {token.phrase}" if counter or (token.total and whole) else "")
        self.phase = vocabulary.phase_in(label, self.phase)
        self.spoken = vocabulary.phase_in(f"{token.before} {token.phrase}", self.spoken)
        pending, self.pending = self.pending, ""
        if counter:
            self.counters.setdefault(counter, (token.span, token.total))
            self.scales.setdefault(counter, token.scale)
            named = _LOSS_AT.match(token.phrase if not token.unit else f"{token.phrase} ")
            self.pending = named[0] if named else pending
        elif whole and not pending and self._may_count(token):
            self.bare.append(token)
        elif key := self._key(token, pending):
            if whole and self.first is None and not names.names_a_role(key):
                self.phase = vocabulary.phase_in(key, self.phase)
                return  # a line number or a process id in the prefix
            self._add_figure(key, token)
        else:
            return
        if self.first is None and counter != RANK:
            self.first = token.span[0]

    def _counter(self, token: Token, cell: str) -> str | None:
        if not cell[0].isdecimal():
            return None
        if token.unit in ("steps", "iters", "iterations", "batches", "updates"):
            return vocabulary.counter_in(token.phrase) or token.unit
        counter = None if token.unit else vocabulary.counter_in(token.phrase)
        measured = counter and vocabulary.is_unnamed(counter) and "." in cell
        return None if measured else counter

    def _may_count(self, token: Token) -> bool:
        if token.unit or loss_rank(token.phrase) is not None:
            return False
        if self.loss_at is not None:
            return bool(token.total and not token.phrase and "[" in token.opening)
        bracketed = "[" in token.opening or "#" in token.opening
        starts = self.first is None and not token.phrase and not token.before.strip(" ;|-[]")
        follows = bool(self.bare) and not token.phrase and token.before in ("", ",", "|")
        return bool(token.total) or bracketed or starts or follows or token.phrase == "Train"

    def _key(self, token: Token, pending: str) -> str:
        last = self.figures[-1] if self.figures else None
        if token.null and not token.opening.strip():
            return ""
        if key := vocabulary.short_key(token.phrase):
            return key
        if pending and not token.before.strip("])"):
            return pending
        if last and last[1].end == token.at - len(token.before) and self.in_list:
            return last[0] if token.before == "," else ""
        return token.unit if token.unit == "ms" or token.unit.endswith("/s") else ""

    def _add_figure(self, key: str, token: Token) -> None:
        self.in_list = "[" in token.opening or (self.in_list and not token.phrase)
        if any(map(str.isdigit, token.phrase)):
            self.literals.append((token.at, token.phrase))
        if key == "total" and _OF_LOSSES.search(self.text, 0, token.at):
            key = "total loss"
        repeated = bool(token.phrase) and key in self.keys
        phase = self.phase or (self.spoken if repeated else "")
        if phase and not vocabulary.names_its_phase(key):
            key = f"{phase}/{key}"
        if self.loss_at is None and loss_rank(key) is not None:
            self.loss_at = token.span[0]
        self.figures.append((key, token))
        self.keys.add(key)

    def starts_another(self, token: Token) -> bool:
        """Ranks that share a pipe may put several records on one line."""
        counter = vocabulary.counter_in(token.phrase)
        again = counter in self.counters and not token.unit and self.loss_at is not None
        return again and self.text[slice(*token.span)].isdecimal() and counter != EPOCH

    def name_bare_counters(self) -> None:
        bare = self.bare[-2:]
        if bare and self.text.startswith(": ", bare[0].end) and not bare[0].before.strip():
            lead = bare.pop(0) if not (bare[0].total or bare[0].phrase) else None
            if lead:  # Slurm's label, unless nothing else counts
                counted = bare or any(name != EPOCH for name in self.counters)
                self.counters.setdefault(RANK if counted else LEAD, (lead.span, None))
        named = any(map(vocabulary.is_step, self.counters))
        if len(bare) == 2 or (bare and named and bare[0].total):
            self.counters.setdefault(EPOCH, (bare[0].span, None))
        if bare:
            self.counters[BARE] = bare[-1].span, bare[-1].total
        # llm.c abbreviates the step, its training loss and its evaluations.
        if "s" in self.counters and self.figures and re.match("trl|tel|eval", self.figures[0][0]):
            self.counters["step"] = self.counters.pop("s")

    def named_figures(self) -> dict[str, Token]:
        """A key that comes twice is numbered, so that neither passes for the only one."""
        uses, seen = Counter(key for key, _ in self.figures), Counter[str]()
        named = {}
        for key, token in self.figures:
            seen[key] += 1
            if not names.step_keys([key]) and key not in (*self.counters, EPOCH, RANK):
                named[f"{key} ({seen[key]})" if uses[key] > 1 else key] = token
        return named


def layout_of(line: str, phase: str = "") -> Layout:
    """`phase` is that of a heading above the line."""
    blanked = masked(line)
    text, titled = blanked.text, bool(phase)
    if stated := _STATED_PHASE.search(text):
        phase = vocabulary.phase_in(stated[1] or stated[2], phase)
    parse = _Parse(text, blanked.counters, phase)
    end, rest = 0, None
    for token in tokens(text):
        if parse.starts_another(token):
            rest = end
            break
        parse.add(token)
        end = token.end
    tail = text[end:] if rest is None else ""
    if parse.figures and _WORD_AT_END.fullmatch(tail):
        parse.figures.clear()  # the names follow their numbers
    parse.name_bare_counters()
    figures = parse.named_figures()
    counters = parse.counters
    totals = {name: total for name, (_, total) in counters.items() if total}
    has_loss = parse.loss_at is not None
    stem = _UP_TO_LOSS.match(_squeezed(text[:400])) if counters else None
    shape = Shape(
        counters=tuple(counters),
        totals=tuple(totals),
        figures=tuple(figures),
        units=tuple(token.unit for token in figures.values()),
        label=_squeezed(text[: parse.first])
        if BAR not in counters and (counters or has_loss)
        else "",
        stem=stem[0] if stem and BAR not in counters else "",
        phase=parse.phase if figures else vocabulary.phase_in(tail, parse.phase),
        titled=titled,
        aside=has_loss and vocabulary.is_aside(text[: parse.loss_at]),
        keras=blanked.keras,
    )
    cells = [
        *((*span, ",", _SCALES[parse.scales.get(n, "")]) for n, (span, _) in counters.items()),
        *((*span, ",", "") for span in totals.values()),
        *(_cell(key, token, text) for key, token in figures.items()),
    ]
    return Layout(shape, tuple(cells), tuple(parse.literals), rest)


def _cell(key: str, token: Token, text: str) -> tuple[int, int, str, str]:
    """A loss in doubt is kept as it was printed, to be reported and not guessed at."""
    start, end = token.span
    if loss_rank(key) is not None:
        cell = text[start:end]
        in_list = "[" in token.opening or not token.phrase
        two = re.match(r" ?/ ?[-\d]", text[end : end + 4])
        if (token.garbled and not in_list) or two or ("," in cell and "." not in cell):
            rest = _REST_OF_WORD.match(text, end + (two.end() if two else 0))
            return start, rest.end() if rest else end, "\0", ""
    return start, end, ",", _SCALES[token.scale]


def _squeezed(text: str) -> str:
    return re.sub(";+", ";", _NUMBERS.sub(lambda part: "" if part[0].isspace() else "0", text))
