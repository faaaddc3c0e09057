"""What the report shows of the gaps: the worst sequences and tokens, and two plots."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity_cli.checks.logprobs.tally import Tally, Token
from parity_cli.model.exhibits import CurvePlot
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart, count

_MOST_POINTS = 256
_SHOWN = 3


def spell_token(token: Token) -> str:
    ours, theirs = apart(token.baseline, token.candidate)
    where = f"sequence {token.sequence}, position {token.position}{token.text}"
    return f"{where}  baseline {ours}  candidate {theirs}  gap {token.gap:.3g}"


def summary(tally: Tally, figures: dict[str, Any]) -> Iterator[str]:
    if not tally.max_abs:
        return
    ratios = figures["ratio_quantiles"]
    shown = ", ".join(f"{key} {figures[key]:.3g}" for key in ("kl", "bias", "mean_abs", "max_abs"))
    yield f"{shown}; 98% of importance ratios are from {ratios['p1']:.4g} to {ratios['p99']:.4g}"
    means = tally.sequence_means
    worst = [at for at in np.argsort(-means, kind="stable")[:_SHOWN] if means[at]]
    yield "worst sequences, by mean gap: " + ", ".join(
        f"{tally.names[at]} ({means[at]:.3g} over {count(tally.lengths[at], 'token')})"
        for at in worst
    )
    yield "worst tokens: " + "; ".join(map(spell_token, tally.worst[:_SHOWN]))


def plots(tally: Tally, verdict: Verdict) -> Iterator[CurvePlot]:
    """Means over the tokens of each position, and of each percent of the baseline's probability."""
    for axis, bins in (("position", tally.by_position), ("probability in %", tally.by_percent)):
        starts = np.arange(0, bins.sums.shape[1], math.ceil(bins.sums.shape[1] / _MOST_POINTS))
        sums = np.add.reduceat(bins.sums, starts, axis=1)
        held = sums[0] > 0
        ours, gap, size = sums[1:, held] / sums[0, held]
        yield CurvePlot(
            name=f"by {axis}",
            axis=axis,
            verdict=verdict,
            points=len(ours),
            first_failure=None,
            steps=starts[held].tolist(),
            baseline=ours.tolist(),
            candidate=(ours + gap).tolist(),
            gap=size.tolist(),
            allowed=[math.nan] * len(ours),
        )
