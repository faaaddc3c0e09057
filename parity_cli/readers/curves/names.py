"""What the usual names of columns and tags mean. Case and punctuation do not matter."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache

from parity_cli.model.lazy_regex import lazy_regex

_WORD = lazy_regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
# Words that only say where a value was logged.
_SETTING = frozenset(
    {"train", "training", "trainer", "tr", "metrics", "metric", "scalars", "stats", "logs"}
    | {"charts", "optim", "optimizer", "opt", "perf", "performance", "current"}
)
EVALUATION = frozenset(
    {"eval", "evaluation", "val", "valid", "validation", "validate", "test", "testing", "dev"}
    | {"tel", "holdout", "heldout"}
)
# Words that make a value a statistic or a setting, and not the step's own measurement.
_DERIVED = frozenset(
    {"avg", "average", "averaged", "running", "moving", "ema", "smooth", "smoothed", "cumulative"}
    | {"best", "final", "min", "max", "std", "var", "sum", "vs", "ppl", "scale", "scaler", "weight"}
    | {"coef", "coeff", "momentum", "decay", "time", "count", "threshold", "summary", "overall"}
    | {"config", "args", "hparams"}
)
# Terms beside the objective. Where it is missing or NaN, none of them may stand in for it.
_AUXILIARY = frozenset(
    {
        "aux",
        "auxiliary",
        "balancing",
        "balance",
        "lb",
        "router",
        "z",
        "mtp",
        "moe",
        "indexer",
        "sop",
    }
)
_PER_STEP = frozenset({"step", "batch", "iter", "iteration", "global", "reduced"})

# For each role, its names from the most to the least telling. The last entry is a catch-all.
_ROLE_NAMES = {
    "loss": (
        "loss|trl|loss loss",
        "(loss )?total loss|loss total|lm loss|lm loss lm loss",
        "epoch loss|loss epoch",
        r".*\bloss\b.*",
    ),
    "grad_norm": (
        "(total )?(grad|grads|gradient|gradients|g) ?(l 2 )?norm( total| pre clip)?( grad norm)?",
        "grad 2 0 norm total|total norm|norm",
        r".*\bgrad(ient)?s?\b.*\bnorm\b.*|(l 2 )?norm grad(ient)?s?|grad(ient)?s? l 2",
    ),
    "lr": (
        "l ?r|learning ?rate( learning rate)?",
        r".*\b(lr|learning rate)\b.*",
    ),
}
_STEP_NAMES = (
    "(optimizer|optim|opt|update) steps?",
    "(trainer |train |training )?global ?steps?",
    "(trainer |train |training |current )?steps?",
    "(train |training |current )?(iteration|iter|it|itr)s?( num)?",
    "(train )?(num )?updates?|step (num|number|id|idx)",
    "(time )?(total|num) ?timesteps|timesteps total|(completed|cur|curr) (steps?|iter)",
    r"\w+ (global )?step",
)
# These may as well be a size or a random draw, so they count steps only where they rise.
_LESSER_STEP_NAMES = lazy_regex(
    "(train |training |global )?(batch|batches|minibatch|mini batch)( idx| index| id| num| no)?"
    "|(total|num|env|n) (steps?|iters?|iterations|updates)|timesteps?|frames|episode|round"
)
_OUT_OF = lazy_regex(r"(?:(?<=step)|(?<=steps)|(?<=iter))/(max|total)\w*$")
SUMMARIES = frozenset(
    {"total", "mean", "average", "avg", "final", "summary", "best", "overall", "median"}
    | {"min", "max", "std", "end", "done", "all"}
)
LOG_CALLS = "_step"
SECOND_LOSS = (
    "summary/loss by step"  # of a log that prints two kinds of line with a step and a loss
)
RUN_SEPARATOR = " - "  # as in W&B's exports: `<run> - <metric>`


@lru_cache(maxsize=4096)
def words(key: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(key))


@lru_cache(maxsize=4096)
def plain(key: str) -> str:
    return " ".join(words(key))


@lru_cache(maxsize=4096)
def core(key: str) -> str:
    """The name without the words that only say where it was logged."""
    return " ".join(word for word in words(key) if word not in _SETTING)


@lru_cache(maxsize=1 << 14)
def role_rank(role: str, key: str) -> int | None:
    """How plainly `key` names the role: 0 is best, None is not at all."""
    # torchtitan's average is over the ranks of one step.
    name = core(key).replace("global avg loss", "loss").replace("losses", "loss").split()
    if EVALUATION.intersection(name) or _DERIVED.intersection(name):
        return None
    # A run or a model may be called `moe`, so only the last part of a key tells.
    if role == "loss" and _AUXILIARY.intersection(words(re.split("/| - ", key)[-1])):
        return None
    return _first_match(_ROLE_NAMES[role], " ".join(w for w in name if w not in _PER_STEP))


@lru_cache(maxsize=4096)
def names_a_role(key: str) -> bool:
    return any(role_rank(role, key) is not None for role in _ROLE_NAMES)


def step_keys(keys: Iterable[str]) -> list[str]:
    """The keys that count steps, optimizer steps first and W&B's count of log calls last."""
    ranks = {key: _step_rank(key) for key in keys}
    return sorted((key for key in ranks if ranks[key] is not None), key=lambda k: ranks[k] or 0)


def may_count_steps(key: str) -> bool:
    return bool(_LESSER_STEP_NAMES.fullmatch(plain(key)))


@lru_cache(maxsize=4096)
def _step_rank(key: str) -> int | None:
    if key.lower() == LOG_CALLS:
        return len(_STEP_NAMES)
    rank = _first_match(_STEP_NAMES, plain(_OUT_OF.sub("", key)))
    if rank == len(_STEP_NAMES) - 1:
        # `metrics.step` is a step in a nested record; `loss_step` and `time/step` are not.
        nested = re.search(r"[./]", key) and words(key)[0] in _SETTING | {"state", "progress"}
        return rank if nested else None
    return rank


def _first_match(patterns: tuple[str, ...], name: str) -> int | None:
    return next((rank for rank, p in enumerate(_compiled(patterns)) if p.fullmatch(name)), None)


@cache
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    return list(map(re.compile, patterns))
