"""Why a differing key may leave the mathematics as it was."""

import re
from typing import Any

from parity_cli.terms.config_keys import belongs

_ALWAYS = ("output path", "run name", "logging", "saving", "process", "credential", "revision")
_RELEASE = re.compile(r"v?\d+\.\d+[\w.+-]*")
_CONTENT_VERSION = re.compile(
    r"(data|model|tokenizer|vocab|loss|prompt|reward)[^.]*\.?version", re.IGNORECASE
)


def harmless_group(key: str, ours: Any, theirs: Any, *, resume: bool) -> str | None:
    """The group of well-known keys that excuses this difference."""
    if key.lower().rpartition(".")[2] == "rank" and _is_size(ours) and _is_size(theirs):
        return None  # process 0 writes the config, so this is the rank of a matrix
    for group in (*_ALWAYS, *(["resume"] if resume else [])):
        if belongs(key, group):
            return group
    if belongs(key, "version") and not _CONTENT_VERSION.search(key):
        texts = [value for value in (ours, theirs) if isinstance(value, str | int | float)]
        if all(isinstance(text, str) and _RELEASE.fullmatch(text) for text in texts):
            return "version"
    if belongs(key, "input path") and (names := _base_names(ours)) and names == _base_names(theirs):
        return "moved input"
    return None


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and value > 0


def _base_names(paths: Any) -> list[Any]:
    """A data set in another folder is the same one. One with another name may not be."""
    return [
        re.split(r"[/\\]", path.rstrip("/\\"))[-1] if isinstance(path, str) else path
        for path in (paths if isinstance(paths, list) else [paths])
    ]
