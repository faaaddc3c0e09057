"""Saved answers of inference servers, as plain rows."""

import re
from collections.abc import Iterator
from typing import Any

_TOKEN_ID = re.compile(r"token_id:(\d{1,18})")


def response_rows(response: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None for anything else. A response's own `id` is random, so it pairs nothing."""
    name = response.get("custom_id")
    if isinstance(inner := response.get("response"), dict):  # the Batch API
        name = response.get("id") if name is None else name
        response = inner.get("body", inner)
    rows = list(_rows(response))
    return [row | {"id": name} for row in rows] if rows else None


def spelled_out(row: dict[str, Any], key: str) -> dict[str, Any] | None:
    """The row with plain numbers, where it holds a part of a response in their place."""
    given = row[key]
    try:
        if isinstance(given, dict):
            own = _of_choice({"logprobs": given})
        elif not (isinstance(given, list) and given and isinstance(given[-1], dict)):
            return None
        elif "logprob" in given[-1]:
            own = _of_entries(given)
        else:  # vLLM in Python gives the likeliest tokens of each position, by id
            pairs = zip(given, row["token_ids"], strict=True)
            chosen = [top and top[str(token)] for top, token in pairs]
            own = {"logprobs": [c["logprob"] if isinstance(c, dict) else c for c in chosen]}
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return own | row | {key: own["logprobs"]}


def _rows(response: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "completion_probabilities" in response:  # llama.cpp's own endpoint
        yield _of_entries(response["completion_probabilities"])
    elif "output_token_logprobs" in (meta := response.get("meta_info") or {}):  # SGLang's own
        entries = meta["output_token_logprobs"]
        yield {"logprobs": [e[0] for e in entries], "token_ids": [e[1] for e in entries]}
    elif "choices" in response:
        for choice in sorted(response["choices"], key=lambda choice: choice.get("index", 0)):
            yield _of_choice(choice)


def _of_choice(choice: dict[str, Any]) -> dict[str, Any]:
    found = choice["logprobs"]
    if found.get("token_logprobs") is None:
        row = _of_entries(found["content"])
    else:
        row = {"logprobs": found["token_logprobs"], "tokens": _ids_if_given(found.get("tokens"))}
    if len(choice.get("token_ids") or ()) == len(row["logprobs"]):
        row["token_ids"] = choice.get("token_ids")
    return row


def _of_entries(entries: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = [entry.get("id", entry.get("token")) for entry in entries]
    return {"logprobs": [entry["logprob"] for entry in entries], "tokens": _ids_if_given(tokens)}


def _ids_if_given(tokens: list[Any] | None) -> list[Any] | None:
    """vLLM can spell each token by its id."""
    ids = [found for token in tokens or () if (found := _TOKEN_ID.fullmatch(str(token)))]
    return [int(found[1]) for found in ids] if ids and len(ids) == len(tokens or ()) else tokens
