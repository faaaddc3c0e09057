"""gin configs. References stay text, so nothing is imported or called."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterator
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.damage import MEND
from parity_cli.readers.text import read_text

UNREAD_INCLUDES = "include"
_MOST_INCLUDES = 200
# Values that TOML does not have.
_OWN_LINE = lazy_regex(r"^[\w./]+ *= *([@%(\\]|(True|False|None) *$)", re.MULTILINE)
_SILENT = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)
_SELECTOR = lazy_regex(r"[\w./]+")


def is_gin(text: str, file: Location) -> bool:
    name = file.name.lower().removesuffix(".gz")
    if name.endswith((".toml", ".json", ".yaml", ".yml")):
        return False
    return name.endswith(".gin") or _OWN_LINE.search(text) is not None


def read_gin(text: str, file: Location) -> dict[str, Any]:
    """Each binding under its selector. As in gin, the last one counts."""
    reading = _Bindings()
    reading.add(text, file)
    values = reading.values
    # A macro is also shown where it is used, since its own name may look harmless.
    return {
        key: values.get(value[1:], value) if isinstance(value, str) and value[:1] == "%" else value
        for key, value in values.items()
    }


class _Bindings:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._included = 0

    def add(self, text: str, file: Location) -> None:
        block = ""
        for (line, column), words in _statements(text, file):
            block = block if column else ""
            name = "".join(words[: words.index("=")]) if "=" in words else ""
            if _SELECTOR.fullmatch(name) and words[-1] != "=":
                self.values[block + name] = _value(words[words.index("=") + 1 :])
            elif words[0] in ("import", "from") and len(words) > 1:
                self.values["import"] = sorted({*self._listed("import"), " ".join(words)})
            elif words[0] == "include" and len(words) == 2:
                self._include(str(_value(words[1:])), file)
            elif words[-1] == ":" and _SELECTOR.fullmatch("".join(words[:-1])):
                block = "".join(words[:-1]) + "."
            else:
                raise EvidenceError(file, "not valid gin: no binding here", MEND, line=line)

    def _listed(self, key: str) -> list[str]:
        found = self.values.get(key)
        return list(map(str, found)) if isinstance(found, list) else []

    def _include(self, path: str, file: Location) -> None:
        """gin searches paths that the program sets. Only the file's own folder is known here."""
        self._included += 1
        if self._included > _MOST_INCLUDES:
            problem = f"includes over {_MOST_INCLUDES} files, or itself"
            raise EvidenceError(file, problem, "compare the config that the run saved")
        other = None if path.startswith("/") or ".." in path else file.parent / path
        if other is not None and other.is_file():
            self.add(read_text(other, limits.CONFIG_BYTES), other)
        else:
            self.values[UNREAD_INCLUDES] = [*self._listed(UNREAD_INCLUDES), path]


def _statements(text: str, file: Location) -> Iterator[tuple[tuple[int, int], list[str]]]:
    """gin splits its text as Python does."""
    words: list[str] = []
    start = (1, 0)
    try:
        for token in tokenize.generate_tokens(io.StringIO(text + "\n", newline=None).readline):
            if token.type == tokenize.NEWLINE and words:
                yield start, words
                words = []
            elif token.type not in _SILENT and token.string.strip():
                start = start if words else token.start
                words.append(token.string)
    except (tokenize.TokenError, SyntaxError, ValueError) as error:
        problem = f"not valid gin: {error.args[0]}"
        raise EvidenceError(file, problem, MEND, line=start[0]) from error


def _value(words: list[str]) -> Any:
    """References such as `@scope/Adam()` and `%RATE` become strings within the literal."""
    parts: list[str] = []
    reference = ""
    for word in (*words, ""):
        if word in ("@", "%") or (reference and _continues(reference, word)):
            reference += word
            continue
        parts += [repr(reference), word] if reference else [word]
        reference = ""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(" ".join(parts))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return "".join(words)


def _continues(reference: str, word: str) -> bool:
    return (
        word == ")" if reference.endswith("(") else word == "(" or bool(_SELECTOR.fullmatch(word))
    )
