"""What the words around a number say of it."""

import re
from functools import lru_cache

from parity_cli.readers.curves import names

EPOCH, RANK = "epoch", "rank"
# Counters that have no name: as in `[12/500]`, a progress bar's, and a number that starts the line.
BARE, BAR, LEAD = "count", "progress bar", "line's number"
AVERAGED = 4  # the rank of a running mean, below every name that `names.role_rank` knows

_EVALUATING = names.EVALUATION - {"tel"} | {"evaluating", "evaluate", "validating"}
_TRAINING = frozenset({"train", "training"})
_MEANS = frozenset({"avg", "average", "averaged", "running", "moving", "ema", "smooth", "smoothed"})
_ASIDES = frozenset(
    {"best", "saved", "saving", "checkpoint", "ckpt", "final", "finished", "summary", "resumed"}
    | {"resuming", "loaded", "restored", "improved", "initial", "spike", "expected"}
    | {"config", "args", "namespace", "settings", "hparams"}
)
# Before a counter's name, these make it a setting or a rate.
_NOT_COUNTING = frozenset(
    {"max", "total", "per", "every", "warmup", "num", "best", "last", "remaining", "skipped"}
    | {"accumulation", "accum", "save", "logging", "log", "decay", "of", "time", "next"}
)
_IN_SOURCE = re.compile(r"""\s*(?:#(?!\d)|["'](?![^"']*["']: ))""")
# Runs and hosts are called so, too.
_PROPER_NAME = re.compile(
    r"[A-Za-z][-_.@](?:test|dev)\b|\b(?:test|dev)[-_.@](?!step|epoch|iter|batch|set|data|load|loss)"
)
_OTHER_LOSSES = re.compile(r"xent|nll|ce|cross ?entropy|mse|m?logloss|cost|objective")
_LETTERS = frozenset("istn")
_NOT_IN_KEY = re.compile(
    r".*\b(?:INFO|DEBUG|WARN|WARNING|ERROR|with|the|and|is|at|for|from|done|completed?)\b ?"
)


def short_key(phrase: str) -> str:
    """Without the log level or the sentence that leads up to it."""
    if re.search(r"(?i)\bloss (?:\(.*\)|for .*)$", phrase):
        return re.sub(r"^(?:INFO|DEBUG) ", "", phrase)
    lead = _NOT_IN_KEY.match(phrase)
    return " ".join(phrase[lead.end() if lead else 0 :].split()[-5:])


@lru_cache(maxsize=4096)
def counter_in(phrase: str) -> str | None:
    """The counter that a phrase ends in, such as `global step` in `Saving at global_step`."""
    if phrase.endswith("Up."):  # Marian's
        return "update"
    parts = [
        " ".join(word for word in names.words(part) if word not in _EVALUATING | _TRAINING)
        for part in phrase.split()[-3:]
    ]
    if not parts or not parts[-1]:
        return None
    parts = list(filter(None, parts))
    for start in range(len(parts)):
        name = " ".join(parts[start:])
        if start and parts[start - 1] in _NOT_COUNTING:
            return None
        if re.fullmatch(r"(cur |current |global )?(epoch|ep|epo)( num| idx)?", name):
            return EPOCH
        if name == "upd":
            return "update"
        if re.fullmatch(r"(global |local )?rank", name):
            return RANK
        lesser = re.fullmatch(r"micro ?(step|batch|iter)\w*", name) or name in _LETTERS
        if lesser or names.may_count_steps(name) or names.step_keys([name]):
            return name
    return names.plain(last) if names.step_keys([last := phrase.split()[-1]]) else None


@lru_cache(maxsize=256)
def is_step(counter: str) -> bool:
    """Whether the name alone says that it counts steps."""
    return bool(names.step_keys([counter]))


def is_unnamed(counter: str) -> bool:
    return counter in (BARE, BAR, LEAD) or counter in _LETTERS


def by_preference(counters: list[str]) -> list[str]:
    """The optimizer's count first: beside `update`, a `step` counts micro-batches."""
    if "episode" in counters:  # its `steps` are its length
        counters = [name for name in counters if name != "steps"]
    steps = sorted(names.step_keys(counters), key=lambda name: not re.search("opt|update", name))
    others = (name for name in counters if name not in (*steps, EPOCH, RANK))
    return [*steps, *sorted(others, key=lambda name: (is_unnamed(name), "micro" in name))]


@lru_cache(maxsize=4096)
def loss_rank(key: str) -> int | None:
    """How plainly a key names the training loss. A running mean is the last resort."""
    if (rank := names.role_rank("loss", key)) is not None:
        return rank
    unsmoothed = " ".join(word for word in names.words(key) if word not in _MEANS)
    if unsmoothed != names.plain(key) and names.role_rank("loss", unsmoothed) is not None:
        return AVERAGED
    return None


def may_be_loss(key: str) -> bool:
    """Names that serve where no figure is called a loss."""
    return bool(_OTHER_LOSSES.fullmatch(names.core(key)))


def is_loss_function(key: str) -> bool:
    """As `nll` is. A `cost` may be a time."""
    return may_be_loss(key) and names.core(key) != "cost"


def phase_in(text: str, before: str) -> str:
    """After this text: the word for an evaluation, or nothing for training."""
    for word in reversed(names.words(_PROPER_NAME.sub(" ", text[-300:]))):
        if word in _TRAINING:
            return ""
        if word in _EVALUATING:
            return "validation" if word[:5] == "valid" else "eval" if word[0] == "e" else word
    return before


def evaluates(key: str) -> bool:
    return not names.EVALUATION.isdisjoint(names.words(key))


def names_its_phase(key: str) -> bool:
    return evaluates(key) or not _TRAINING.isdisjoint(names.words(key))


def is_aside(text: str) -> bool:
    """Whether the words before a loss make its line a remark, or a comment in source code."""
    return bool(_IN_SOURCE.match(text)) or not _ASIDES.isdisjoint(names.words(text[-300:]))
