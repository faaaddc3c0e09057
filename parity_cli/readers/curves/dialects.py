"""The lines that training tools print at each step."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

from parity_cli.model.run_curves import RESERVED, SKIPPED, STEP_TIME
from parity_cli.readers.curves import names

Fields = dict[str, str]

_NUMBER = r"[-+]?(?:\d+(?:,\d{3})*(?:\.\d*)?(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"


@dataclass(frozen=True)
class Dialect:
    name: str
    # Where a record starts. It runs to the end of the line, or to the next record.
    start: re.Pattern[str]
    fields: Callable[[re.Match[str], str], Fields]
    units: dict[str, tuple[str, float]] = field(default_factory=dict)  # role -> (key, factor)
    # What a record leaves unsaid, given those before it, newest first.
    implied: Callable[[Fields, Iterator[Fields]], Fields] | None = None


def _pairs(pattern: str) -> Callable[[str], Fields]:
    find = re.compile(pattern).findall
    return lambda text: {key.strip(): value.replace(",", "") for key, value in find(text)}


_between_bars = _pairs(r"\| *([^|:]+): *([^|\s]+) *(?=\||$)")
# A unit may follow the number. Anything else is kept whole, to be reported.
_after_colons = _pairs(rf"(?<![\w/])([A-Za-z_][\w/]*): *({_NUMBER}(?=(?:GiB|%|ms)?(?![^\s(]))|\S+)")
_after_words = _pairs(
    rf"\b((?:train |val )?loss|norm|lr|time|mfu|dt|tok/sec):? +({_NUMBER}(?=ms|[%,|\s]|$)|[^\s,]+)"
)
_before_units = re.compile(rf"({_NUMBER}) (ms|tok/s)\b").findall
_VALIDATING = re.compile(r"\b(valid|eval)\w*\W*$", re.IGNORECASE)
_in_dict = re.compile(r"'([^']+)': *((?:tensor|np\.float\d+)\([^)]*\)|[^,}]+)").findall


def _megatron(start: re.Match[str], rest: str) -> Fields:
    return {"step": start["step"], **_between_bars(rest)}


@lru_cache(maxsize=256)
def _losses(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if names.role_rank("loss", key) is not None]


def _megatron_nans(fields: Fields, earlier: Iterator[Fields]) -> Fields:
    """Megatron-LM leaves a loss that is NaN out of the line, as when every step was skipped."""
    previous = next(earlier, fields)
    counts_nans = fields.get("number of nan iterations", "0") != "0"
    if not counts_nans and "lm loss" in fields and fields.keys() == previous.keys():
        return {}
    before = (_losses(tuple(record)) for record in chain([previous], earlier, [fields]))
    owed = next(filter(None, before), ["lm loss"])
    if counts_nans:
        return dict.fromkeys(owed, "nan")
    skipped = fields.get(SKIPPED, "")
    steps = max(float(fields["step"]) - float(previous["step"]), 1)
    advanced = skipped.isdecimal() and float(skipped) < steps
    return {key: "nan" for key in owed if advanced and key not in fields}


def _torchtitan(start: re.Match[str], rest: str) -> Fields:
    fields = _after_colons(rest)
    if _VALIDATING.search(start.string, max(start.start() - 20, 0), start.start()):
        fields = {f"validation/{key}": cell for key, cell in fields.items()}
    return {"step": start["step"], **fields}


def _trainer(start: re.Match[str], rest: str) -> Fields:
    body, closed, _ = rest.partition("}")
    fields = {key: cell.strip("' ") for key, cell in _in_dict(body)}
    return fields if closed else {}


def _nanogpt(start: re.Match[str], rest: str) -> Fields:
    fields = _after_words(rest)
    if start["evaluated"]:  # both losses are estimates over other batches
        return {"step": start["evaluated"], **{f"eval/{key}": fields[key] for key in fields}}
    return {"step": start["step"], **fields}


def _llmc_file(start: re.Match[str], rest: str) -> Fields:
    return {"step": start["step"], **_after_colons(rest)}


def _llmc_console(start: re.Match[str], rest: str) -> Fields:
    timings = {unit: cell for cell, unit in _before_units(rest)}
    return {"step": start["step"], **_after_words(rest), **timings}


MEGATRON = Dialect(
    "Megatron-LM log",
    re.compile(r"iteration +(?P<step>\d+) */ *\d+ *(?=\|)"),
    _megatron,
    implied=_megatron_nans,
)
TRAINER = Dialect(
    "Hugging Face Trainer log",
    re.compile(
        r"\{(?='(?:loss|train_runtime)': '?[-\dni]"
        r"|(?=[^{}\n]*'epoch': )[^{}\n]*'(?:loss|eval_\w*loss|eval_runtime)': '?[-\dni])"
    ),
    _trainer,
)
DIALECTS = (
    MEGATRON,
    Dialect(
        "torchtitan log",
        re.compile(r"step: +(?P<step>\d+) +(?=loss: )"),
        _torchtitan,
        {RESERVED: ("memory", 2.0**30)},
    ),
    TRAINER,
    Dialect(
        "nanoGPT log",
        re.compile(
            r"iter (?P<step>\d+): (?=loss )|step (?P<evaluated>\d+): (?=train loss +\S+, val loss)"
        ),
        _nanogpt,
        {STEP_TIME: ("time", 1e-3)},
    ),
    Dialect("llm.c log", re.compile(r"s:(?P<step>\d+) (?=(?:trl|tel|eval\w*):)"), _llmc_file),
    Dialect(
        "llm.c log",
        re.compile(
            r"step +(?P<step>\d+)(?: */ *\d+)?(?: \||:) "
            r"(?=(?:train )?loss:? +\S+ +(?:\(|\| (?:norm|lr)))"
        ),
        _llmc_console,
        {STEP_TIME: ("ms", 1e-3)},
    ),
)


def dialect_of(text: str) -> Dialect | None:
    """The dialect that most of the text's records are in."""
    counts = [len(dialect.start.findall(text)) for dialect in DIALECTS]
    return DIALECTS[counts.index(max(counts))] if any(counts) else None
