"""Guessing the rename that would pair names which only one side has."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

_SAMPLED_NAMES = 20
_SAMPLED_RIVALS = 200


def _tokens(name: str) -> list[str]:
    return re.findall(r"[^./]+[./]?|[./]", name)


def _edit(old: str, new: str) -> tuple[str, str]:
    """The rename that swaps the differing middle of two names, in every layer."""
    first, second = _tokens(old), _tokens(new)
    lead = 0
    while first[lead:] and second[lead:] and first[lead] == second[lead]:
        lead += 1
    while first[lead:] and second[lead:] and first[-1] == second[-1]:
        del first[-1], second[-1]
    if lead and not first[lead:]:  # an insertion needs something to hold on to
        lead -= 1
    start = r"\b" if lead else "^"
    end = "$" if len(first) == len(_tokens(old)) else ""
    numbers = [token for token in first[lead:] if token[:-1].isdigit() and token in second[lead:]]
    pattern = (
        rf"(\d+){re.escape(token[-1])}" if token in numbers else re.escape(token)
        for token in first[lead:]
    )
    to = (
        f"\\{numbers.index(token) + 1}{token[-1]}"
        if token in numbers
        else token.replace("\\", r"\\")
        for token in second[lead:]
    )
    return start + "".join(pattern) + end, "".join(to)


def likely_renames(
    missing: Mapping[str, object], extra: Mapping[str, object]
) -> dict[str, tuple[str, str]]:
    """For unpaired names, the likely partner and the flag that pairs them.

    The mappings give each unpaired name's shape: `missing` the baseline's, `extra` the candidate's.
    """
    rivals = defaultdict(list)
    for name, shape in missing.items():
        rivals[shape].append(name)
    missing, extra = dict(missing), dict(extra)
    found: dict[str, tuple[str, str]] = {}
    for name in islice((name for name in extra if name not in found), _SAMPLED_NAMES):
        options = [rival for rival in rivals[extra[name]] if rival not in found]
        if not options:
            continue
        pattern, to = _edit(name, _closest(name, options))
        flag = "--rename " + shlex.quote(f"{pattern}={to}")
        for old in extra:
            new = re.sub(pattern, to, old)
            if new in missing and old not in found and new not in found:
                found[old], found[new] = (new, flag), (old, flag)
    return found


def _closest(name: str, options: list[str]) -> str:
    from difflib import SequenceMatcher

    numbers = re.findall(r"\d+", name)
    same_layer = [option for option in options if re.findall(r"\d+", option) == numbers]
    return max(
        (same_layer or options)[:_SAMPLED_RIVALS],
        key=lambda option: SequenceMatcher(None, name, option).ratio(),
    )
