"""Names with placeholders: `{n}`, `{n+1}` and `{2n}` are numbers, and `{word}` is any text."""

import re
from functools import lru_cache

Values = dict[str, int | str]

_PLACEHOLDER = re.compile(r"\{(?:([1-9]\d{0,8})?([a-z])([+-]\d{1,9})?|([a-z]{2,}))\}")
_DIGITS = re.compile(r"\d+")


def skeleton(name: str) -> str:
    return _DIGITS.sub("0", name)


def placeholder(variable: str, slope: int = 1, offset: int = 0) -> str:
    return f"{{{slope if slope != 1 else ''}{variable}{f'{offset:+}' if offset else ''}}}"


class Template:
    def __init__(self, text: str) -> None:
        pieces = _PLACEHOLDER.split(text)
        self.literals: list[str] = pieces[::5]
        # The variable, its slope and its offset. Text has a slope of 0.
        self._slots = [
            (word or letter, 0 if word else int(slope or 1), int(offset or 0))
            for slope, letter, offset, word in zip(
                *(pieces[i::5] for i in range(1, 5)), strict=True
            )
        ]
        self.variables = frozenset(slot[0] for slot in self._slots)
        self.words = sum(not slope for _, slope, _ in self._slots)
        # What every name that matches has in common, where that is known.
        self.skeleton = None if self.words else skeleton("0".join(self.literals))
        self._regex = None
        if self._slots:
            holes = [r"(0|[1-9]\d{0,17})" if slope else "(.+)" for _, slope, _ in self._slots]
            between = zip(map(re.escape, self.literals), [*holes, ""], strict=True)
            self._regex = re.compile("".join(map("".join, between)))

    def match(self, name: str) -> Values | None:
        if self._regex is None:
            return {} if name == self.literals[0] else None
        if (found := self._regex.fullmatch(name)) is None:
            return None
        values: Values = {}
        for (variable, slope, offset), text in zip(self._slots, found.groups(), strict=True):
            value, rest = divmod(int(text) - offset, slope) if slope else (text, 0)
            if rest or values.setdefault(variable, value) != value:
                return None
        return values

    def fill(self, values: Values) -> str:
        name = self.literals[0]
        for (variable, slope, offset), literal in zip(self._slots, self.literals[1:], strict=True):
            value = values[variable]
            name += f"{value if isinstance(value, str) else slope * value + offset}{literal}"
        return name


template = lru_cache(maxsize=4096)(Template)
