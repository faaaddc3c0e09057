"""Which keys hold the log-probabilities, the mask and the tokens, and checking what they hold."""

import re
import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity_cli.model.errors import EvidenceError, suggest
from parity_cli.model.logprobs import Scored
from parity_cli.model.run_curves import Values
from parity_cli.model.wording import some
from parity_cli.readers.logprobs.responses import spelled_out

VALUE_KEYS = ("logprobs", "log_probs", "token_logprobs")
MASK_KEYS = ("response_mask", "loss_mask", "completion_mask", "action_mask", "mask")
TOKEN_KEYS = (
    *("token_ids", "responses", "response_ids", "completion_ids", "output_ids"),
    *("response_token_ids", "completion_token_ids", "output_token_ids", "tokens"),
)
OF_WHOLE_TEXT = ("attention_mask", "input_ids")  # these may cover the prompt too
ID_KEYS = ("id", "custom_id")
_LIKE_VALUES = re.compile(r"log_?(probs?|ps)\Z", re.IGNORECASE)
_BESIDE_VALUES = re.compile(r"(prompt|top|cumulative|sum|mean|avg)_")
_WRITE = "write one log-probability, and one mask value if any, for each token"


@dataclass
class Fields:
    """Reads the sequences of one file, and keeps what the report says of its keys."""

    file: object
    wanted: str | None = None  # from --metric
    key: str | None = None
    unread: dict[str, None] = field(default_factory=dict)

    def value_key(self, keys: Collection[str], line: int | None = None) -> str:
        """The first row settles it for the whole file."""
        if self.key is None:
            self.key = self.wanted or self._usual_key(keys, line)
            known = (self.key, *MASK_KEYS, *TOKEN_KEYS, *ID_KEYS)
            self.unread = dict.fromkeys(key for key in keys if key not in known)
        if self.key not in keys:
            problem = f"has no {self.key!r}. {suggest(self.key, keys).rstrip('.')}"
            advice = "name each side's key with --metric BASE=CAND"
            raise EvidenceError(self.file, problem, advice, code="missing", line=line)
        return self.key

    def _usual_key(self, keys: Collection[str], line: int | None) -> str:
        found = [key for key in VALUE_KEYS if key in keys] or value_keys(keys)
        if len(found) == 1:
            return found[0]
        advice = "name each side's key with --metric BASE=CAND"
        if found:
            problem = f"several keys could be the log-probabilities: {some(found)}"
            raise EvidenceError(self.file, problem, advice, code="ambiguous", line=line)
        problem = f"has no key of log-probabilities, only {some(list(keys), 20) or 'none'}"
        raise EvidenceError(self.file, problem, advice, code="missing", line=line)

    def scored(
        self, row: dict[str, Any], line: int | None = None, *, padded: bool = False
    ) -> Scored:
        key = self.value_key(row, line)
        if spelled := spelled_out(row, key):
            row = spelled
        row = {name: ungathered(column) for name, column in row.items()}
        given = row[key]
        values = self._numbers(given, "log-probabilities", line)
        named = next((name for name in MASK_KEYS if row.get(name) is not None), None)
        mask = self._mask(row[named], named, len(values), line) if named else None
        if mask is None and (attended := _own_part(row, "attention_mask", len(values))) is not None:
            mask = self._mask(attended, "attention_mask", len(values), line)
        if isinstance(given, list) and given[:1] == [None]:  # nothing precedes an echoed prompt
            mask = (
                np.arange(len(values)) > 0 if mask is None else mask & (np.arange(len(values)) > 0)
            )
        tokens = next((row[key] for key in TOKEN_KEYS if isinstance(row.get(key), list)), None)
        if tokens is None and padded:  # in a ragged row, `input_ids` is as often the prompt
            tokens = _own_part(row, "input_ids", len(values))
        if tokens is not None and len(tokens) != len(values):
            if len(tokens) < len(values):
                raise self.damaged(f"has {len(tokens):,} tokens for {len(values):,} values", line)
            tokens = tokens[len(tokens) - len(values) :]  # those before are the prompt
        name = next((row[key] for key in ID_KEYS if row.get(key) is not None), None)
        float32 = isinstance(given, np.ndarray) and given.dtype == np.float32
        return Scored(values, tokens, mask, None if name is None else str(name), padded, float32)

    def damaged(self, problem: str, line: int | None = None) -> EvidenceError:
        return EvidenceError(self.file, problem, _WRITE, line=line)

    def _mask(self, given: Any, key: str, length: int, line: int | None) -> Any:
        mask = self._numbers(given, key, line)
        if len(mask) != length or not ((mask == 0) | (mask == 1)).all():
            raise self.damaged(f"its {key} is not {length:,} zeros and ones", line)
        return mask == 1

    def _numbers(self, given: Any, what: str, line: int | None) -> Values:
        if isinstance(given, np.ndarray):
            return given.astype(np.float64)
        if isinstance(given, list):
            try:
                return np.frombuffer(struct.pack(f"{len(given)}d", *given))
            except (
                struct.error,
                OverflowError,
            ):  # null and "-inf" are how JSON spells some numbers
                pass
            try:
                if (numbers := np.array(given, np.float64)).ndim == 1:
                    return numbers
            except (TypeError, ValueError, OverflowError):
                pass
        raise self.damaged(f"its {what} are not a list of numbers", line)


def is_gathered(column: Any) -> bool:
    """Whether each item is a list of one value, as `gather` leaves them."""
    return (
        isinstance(column, list)
        and bool(column)
        and isinstance(column[0], list)
        and all(isinstance(v, list) and len(v) == 1 and not isinstance(v[0], list) for v in column)
    )


def ungathered(column: Any) -> Any:
    return [value for (value,) in column] if is_gathered(column) else column


def _own_part(row: dict[str, Any], key: str, length: int) -> Any:
    """The end of a whole text's column: all but its first token, or its padded `responses`."""
    whole = row.get(key)
    if not isinstance(whole, list | np.ndarray) or len(whole) < length:
        return None
    responses = row.get("responses")
    fits = len(whole) <= length + 1 or (isinstance(responses, list) and len(responses) == length)
    return whole[len(whole) - length :] if fits else None


def value_keys(keys: Collection[str]) -> list[str]:
    return [key for key in keys if _LIKE_VALUES.search(key) and not _BESIDE_VALUES.match(key)]
