"""Comparing log-probabilities that are in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

from parity_cli.checks.job import Outcome
from parity_cli.checks.logprobs.judging import compare_sequences
from parity_cli.model.logprobs import Scored
from parity_cli.model.report import Report
from parity_cli.readers.logprobs.fields import Fields
from parity_cli.readers.logprobs.rows import sequences_in
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms
from parity_cli.testing.judging import Judge


def compare_logprobs(
    baseline: Any,
    candidate: Any,
    mask: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_kl: float | None = None,
    metric: str | None = None,
    policy: Any = None,
) -> Report:
    """Each side is an array or tensor of sequences by positions, ragged lists, or rows.

    `mask` tells which tokens count, on each side that is an array and has no mask of its own.
    """
    options = Options(rtol=rtol, atol=atol, max_kl=max_kl, policy=policy or {})
    judge = Judge(options, load_terms(options))
    keys = metric.split("=", 1) if metric else [None]
    ours, theirs = Fields("the baseline", keys[0]), Fields("the candidate", keys[-1])
    streams = _sequences(baseline, mask, ours), _sequences(candidate, mask, theirs)
    return judge.report(
        Outcome(*compare_sequences([("", streams, (ours, theirs))], judge.terms, max_kl))
    )


def _sequences(side: Any, mask: Any, fields: Fields) -> Iterator[Scored]:
    if mask is not None and _is_as_wide(side, mask):
        side = (
            {"mask": mask, **side}
            if isinstance(side, Mapping)
            else {"logprobs": side, "mask": mask}
        )
    return sequences_in(_plain(side), fields)


def _is_as_wide(side: Any, mask: Any) -> bool:
    """Ragged lists have no padding."""
    if isinstance(side, Mapping) or hasattr(side, "shape"):
        return True
    return all(
        not hasattr(row, "__len__") or len(row) == len(own)
        for row, own in zip(side, mask, strict=False)
    )


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
