"""The logs whose lines mean more than they say: their losses are means over an interval."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain

from msgspec import Struct

from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.run_curves import SKIPPED
from parity_cli.readers.curves import names

Fields = dict[str, str]


class Dialect(Struct, frozen=True):
    name: str
    # Where a record starts. It runs to the end of the line, or to the next record.
    start: re.Pattern[str]
    sign: re.Pattern[str]  # follows the start in this tool's training records alone
    fields: Callable[[re.Match[str], str], Fields]
    # What a record leaves unsaid, given those before it, newest first.
    implied: Callable[[Fields, Iterator[Fields]], Fields] | None = None


_BETWEEN_BARS = lazy_regex(r"\| *([^|:]+): *([^|\s]+) *(?=\||$)")
_STEP = lazy_regex(r"\b(?:step|iter\w*)[ :=]*\d+(?!.*%\|)", re.IGNORECASE)
_in_dict = re.compile(r"'([^']+)': *((?:tensor|np\.float\d+)\([^)]*\)|[^,}]+)").findall


def _megatron(start: re.Match[str], rest: str) -> Fields:
    fields = {key.strip(): cell.replace(",", "") for key, cell in _BETWEEN_BARS.findall(rest)}
    return {"step": start["step"], **fields}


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


def _trainer(start: re.Match[str], rest: str) -> Fields:
    body, closed, _ = rest.partition("}")
    fields = {key: cell.strip("' ") for key, cell in _in_dict(body)}
    return fields if closed else {}


MEGATRON = Dialect(
    "Megatron-LM log",
    re.compile(r"iteration +(?P<step>\d+) */ *\d+ *(?=\|)"),
    re.compile(r"consumed samples:|elapsed time per iteration|lm.loss:"),
    _megatron,
    implied=_megatron_nans,
)
TRAINER = Dialect(
    "Hugging Face Trainer log",
    re.compile(
        r"\{(?='(?:loss|train_runtime)': '?[-\dni]"
        r"|(?=[^{}\n]*'epoch': )[^{}\n]*'(?:loss|eval_\w*loss|eval_runtime)': '?[-\dni])"
    ),
    re.compile(r"'loss': .*'(?:epoch|learning_rate)': "),
    _trainer,
)
DIALECTS = (MEGATRON, TRAINER)


def dialect_of(text: str) -> Dialect | None:
    """The dialect that most of the text's training records are in."""
    counts = [sum(1 for _ in _training_records(dialect, text)) for dialect in DIALECTS]
    return DIALECTS[counts.index(max(counts))] if any(counts) else None


def _training_records(dialect: Dialect, text: str) -> Iterator[re.Match[str]]:
    """A script of its own may print a like line, after its step or with other fields."""
    for start in dialect.start.finditer(text):
        before = re.split("[\r\n]", text[max(start.start() - 80, 0) : start.start()])[-1]
        after = text[start.end() : start.end() + 2000].partition("\n")[0]
        if dialect.sign.search(after) and not (dialect is TRAINER and _STEP.search(before)):
            yield start
