"""The numbers of one line, each with the words that name it.

Nothing here depends on which digits a line holds, so lines that differ only in them share a parse.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from parity_cli.readers.curves.logs.vocabulary import BAR, RANK

Span = tuple[int, int]

_BLANK = ";"
_FULL_WIDTH = {0xFF00 + ord(mark) - 0x20: mark for mark in ":,;=()[]|"}
_RANK = re.compile(
    r"\[(?:rank|default|gpu|worker|proc|r)[ _:=]*(\d+)(?:/\d+)?\]:?|\[\d+,(\d+)\]<std\w+>:",
    re.IGNORECASE,
)
_NO_FIGURES = re.compile(
    r"""(?<![\w.])(?:
        \d{4}[-/]\d\d[-/]\d\d(?:[T_](?=\d))?(?:\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?)?
      | \d\d?/\d\d?/\d{2,4} | (?:^|(?<=\[))\d\d[-/]\d\d(?=\ \d\d:\d\d)
      | (?:\d+\ days?,\ )?\d+:\d\d:\d\d(?:[.,]\d+)? | (?<!:)\d\d:\d\d(?![\d.])
      | (?i:eta|elapsed|remaining|time):\d\d:\d\d(?![\d.:])
      | (?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\ +\d\d?\b
      | (?<![/-])[\w./-]+\.(?:py|cc|cpp)\b(?::\ ?\d+)? | [\w.]+:[\w<>]+:\d+(?=\ -)
      | (?<![^\s'"=])/[A-Za-z][\w./=-]+ | \d+(?:\.\d+){3}
    )
    | \([\w.]+\ pid=\d+[^()]*\) | \[repeated\ \d+x\ across\ cluster\] | \.\.\.(?=[A-Za-z])
    | (?<![\w/])[\w/]+['"]?\ ?[:=]\ ?(?:[Tt]rue|[Ff]alse)\b
    | (?:device|grad_fn|dtype|shape)=[^,)]*""",
    re.VERBOSE,
)
_TQDM = re.compile(
    r"(?:\d{1,3}%\|[^|]*\| *(\d+)/(\d+)|(?<!\d)(\d+)(?:it|step|batch))"
    r" \[[\d:]+[^,\]]*(?:,[^,\]=]*(?=[,\]]))?"
)
_LOGGED_BAR = re.compile(r"(?<![\d.])(\d+)(?:\.0+)?it/([\d.]+)k?it rate:.*? postfix:")
_KERAS = re.compile(r"(?<![\d/])(\d+)/(\d+) (?:\[[=>.]+\]|━+|(?=- \d+m?s - ))(?: (?:- )?\d+m?s)?")
_BOXED = re.compile(r"((?:[^|]*[:;)Z] ?)?)\|( *[^|]*[^|\s] *)\|( *[^|\s]+ *)\| *")
_PAIR = re.compile(r"(?<=\[)(\d+),(?=\d+\])")  # an epoch and a count, not a thousand
_WHOLE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = re.compile(
    rf"""(?:(?<![\w.@/])(?<![A-Za-z]-)|(?<=[sS]tep)|(?<=[eE]poch)|(?<=[iI]ter)|(?<=[rR]ank))
    (?P<cell>
        [-+]?(?:{_WHOLE}(?:\.\d+|\.(?=[eE][-+]?\d))?|\.\d+)(?:[eE][-+]?\d+)?
      | (?<![A-Za-z])[-+]?(?i:nan|inf(?:inity)?)(?![\w-])(?!\ \w+ations)
      | (?<![A-Za-z])(?P<null>None|null|N/A|n/a)\b
    )
    (?P<scale>[KkM](?![\w/]))?
    (?:(?:\ ?/\ *|\ +of\ +)(?P<total>{_WHOLE})(?![\d.]*\.\d)[KkM]?(?!\w))?""",
    re.VERBOSE,
)
_UNIT = re.compile(
    r" ?%|(?P<glued>(?!(?i:step|iter|epoch)\w*[ :=]+\d)[A-Za-zµ][\w/]*)"
    r"| (?:[mµu]?s|secs?|seconds|min|[KMG]i?B|[A-Za-z]+/(?:s|sec|step|it|iter|batch)(?:/\w+)?"
    r"|steps|iters|iterations|batches|updates)(?![\w/])(?! *[:=] *[-+]?\d+(?:[^\d.]|$)| +[-+]?\d)"
)
_GARBLED = re.compile(r"[.,]\d\S*")
_IN_KEY = re.compile(r"\) ?[:=]|[._][A-Za-z]\w*[:=]")  # as in `lr(1e-3):` and `0.weight=`
_OPENING = re.compile(
    r"(?:(?<=[lL]oss|[sS]tep|poch) - |"
    r"""[\s:=\[("'#]|->|\b(?:is|was|to|of)\b|(?:\w+\.)?(?:[tT]ensor|\w*[aA]rray|float\d+)\()*+$"""
)
_PHRASE = re.compile(r"(?:[\w/@.-]|\([^()]{0,20}\)|(?<=[\w)]) (?=[\w(]))++$")
_TAG = re.compile(r"""\b(?:key|name|tag|metric)["']?[:=] ?["']?([\w/. -]+)["']?,? ["']?value\W*$""")
_REACH = 120  # characters before a number in which its name is sought


@dataclass(slots=True)
class Token:
    span: Span
    before: str  # the text since the last token, up to the name
    phrase: str  # the name; empty if it has none
    at: int  # where the name starts
    opening: str  # between the name and the number
    end: int  # of all that belongs to it
    scale: str = ""
    total: Span | None = None
    unit: str = ""
    garbled: bool = False  # other text is stuck to it
    null: bool = False


@dataclass(slots=True)
class Masked:
    """A line with its clocks, paths and bars blanked out, and the counters that those held."""

    text: str
    counters: dict[str, tuple[Span, Span | None]]
    keras: bool = False


def masked(line: str) -> Masked:
    line = line.translate(_FULL_WIDTH)
    found = Masked(line, {})

    def blank(match: re.Match[str]) -> str:
        return _BLANK * len(match[0])

    if rank := _RANK.search(line):
        found.counters[RANK] = rank.span(rank.lastindex or 0), None
        line = _RANK.sub(blank, line)
    if bar := _TQDM.search(line) or _LOGGED_BAR.search(line) or _KERAS.search(line):
        found.keras = bar.re is _KERAS
        found.counters[BAR] = (bar.span(1), bar.span(2)) if bar[1] else (bar.span(3), None)
        line = line[: bar.start()] + blank(bar) + line[bar.end() :]
    elif len(line) < _REACH and (boxed := _BOXED.fullmatch(line)):
        line = f"{boxed[1]}{_BLANK if boxed[1] else ' '}{boxed[2]}:{boxed[3]}"
    found.text = _NO_FIGURES.sub(blank, _PAIR.sub(r"\1 ", line))
    return found


def tokens(text: str) -> Iterator[Token]:
    done = position = 0
    while number := _NUMBER.search(text, position):
        start, end = number.span("cell")
        position = number.end()
        gap = text[done:start]
        if _IN_KEY.match(text, end) and not gap.rstrip().endswith((":", "=")):
            continue
        reach = gap[-_REACH:]
        opening = _OPENING.search(reach)
        stem = reach[: opening.start()] if opening else reach
        named = _TAG.search(reach) or _PHRASE.search(stem)
        phrase = named[named.lastindex or 0] if named else ""
        at = start - len(reach) + (named.start(named.lastindex or 0) if named else len(stem))
        token = Token(
            (start, end),
            text[done:at],
            phrase if any(map(str.isalpha, phrase)) else "",
            at,
            reach[len(stem) :],
            position,
            scale=number["scale"] or "",
            total=number.span("total") if number["total"] else None,
            null=bool(number["null"]),
        )
        if rest := _GARBLED.match(text, position):
            token.garbled = True
            position = rest.end() if rest[0][0] == "." else position
        elif unit := _UNIT.match(text, position):
            token.unit, token.garbled = unit[0].strip(), bool(unit["glued"])
            position = unit.end()
        token.end = done = position
        yield token
