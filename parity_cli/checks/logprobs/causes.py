"""What the pattern of the gaps says about their origin. Rounding has no pattern."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity_cli.checks.logprobs.tally import Tally
from parity_cli.model.examined import Examined
from parity_cli.model.finding import Finding
from parity_cli.model.report import Cause
from parity_cli.model.wording import count, some

_VISIBLE = 1e-3  # a mean gap below this needs no explanation
_LEAST_TOKENS = 24
_STANDS_OUT = 5  # times the gap of the other positions or sequences


@dataclass(frozen=True)
class LogprobEvidence(Examined):
    tally: Tally

    def causes_of(self, finding: Finding) -> Iterator[Cause]:
        tally = self.tally
        if tally.tokens >= _LEAST_TOKENS and tally.max_abs > _VISIBLE:
            tests = (_shifted, _few_sequences, _grows_with_position, _renormalised, _temperature)
            if cause := next(filter(None, (test(tally) for test in tests)), None):
                yield cause


def _shifted(tally: Tally) -> Cause | None:
    for way, by in (("late", 1), ("early", -1)):
        neighbours = tally.sums["neighbours"]
        if neighbours and tally.sums[way] / neighbours < tally.mean("abs") / _STANDS_OUT:
            message = (
                f"the candidate's values come one token {way}: "
                "are the logits and the labels shifted against each other exactly once?"
            )
            return Cause(code="shifted", name=None, message=message, data={"tokens": by})
    return None


def _few_sequences(tally: Tally) -> Cause | None:
    means = tally.sequence_means
    usual = float(np.median(means))
    # Where most agree exactly, another batch shape may have rounded the rest in 16 bits.
    odd = means > (max(_STANDS_OUT * usual, _VISIBLE) if usual else 0.05)
    share = np.array(tally.sequence_abs)[odd].sum() / tally.sums["abs"]
    odd_tokens = np.array(tally.lengths)[odd].sum()
    if not 0 < odd.sum() <= len(means) / 4 or not (share > 0.5 or odd_tokens >= _LEAST_TOKENS):
        return None
    names = [tally.names[at] for at in np.flatnonzero(odd)]
    message = (
        f"only {len(names):,} of {count(len(means), 'sequence')} stand out ({some(names)}): "
        "were they sampled with older weights, cut, or padded differently?"
    )
    return Cause(
        code="few_sequences", name=names[0], message=message, data={"sequences": names[:100]}
    )


def _grows_with_position(tally: Tally) -> Cause | None:
    counts, _, _, sizes = tally.by_position.sums
    passed = counts.cumsum() / tally.tokens
    early, late = passed <= 0.2, passed > 0.75
    if counts[early].sum() < _LEAST_TOKENS / 2:
        return None
    first, last = (sizes[part].sum() / counts[part].sum() for part in (early, late))
    if last < max(_STANDS_OUT * first, _VISIBLE):
        return None
    message = (
        f"the mean gap grows with the position, from {first:.2g} to {last:.2g}: "
        "compare the position encoding, the attention window and the cache's precision"
    )
    data = {"early": float(first), "late": float(last)}
    return Cause(code="grows_with_position", name=None, message=message, data=data)


def _correlation(tally: Tally) -> float:
    return tally.covariance("d", "b") / (tally.spread("d") * tally.spread("b") or math.inf)


def _same_model(tally: Tally) -> bool:
    """Whether the candidate still follows the baseline closely."""
    ours, joint = tally.covariance("b", "b"), tally.covariance("d", "b")
    theirs = ours + 2 * joint + tally.covariance("d", "d")
    return ours + joint > 0.8 * math.sqrt(max(ours * theirs, 0.0))


def _renormalised(tally: Tally) -> Cause | None:
    """Cutting off a tail raises every token that is left."""
    bias = tally.mean("d")
    one_sided = abs(bias) > max(0.7 * tally.mean("abs"), _VISIBLE)
    if (
        not (one_sided and _same_model(tally))
        or not -0.95 < _correlation(tally) * np.sign(bias) < 0.4
    ):
        return None
    side, kept = "candidate" if bias > 0 else "baseline", math.exp(-abs(bias))
    message = (
        f"the {side}'s values are higher throughout, as if it had kept {kept:.0%} of the "
        "probability: does it report them after top-p or top-k? "
        "With greedy tokens, a lower temperature looks the same"
    )
    return Cause(code="renormalised", name=None, message=message, data={"side": side, "kept": kept})


def _temperature(tally: Tally) -> Cause | None:
    """Dividing logits by T gives d = (1/T - 1)(b + entropy), and b + entropy averages to zero.

    So var(d) / cov(d, b) is 1/T - 1, whereas the slope falls short where the entropy varies.
    """
    if abs(_correlation(tally)) < 0.3 + 3 / math.sqrt(tally.tokens) or not _same_model(tally):
        return None
    sharper = tally.covariance("d", "d") / tally.covariance("d", "b")
    if not (abs(sharper) > 0.005 and -0.8 < sharper < 4) or abs(
        tally.mean("d")
    ) > 0.95 * tally.mean("abs"):
        return None
    temperature = 1 / (1 + sharper)
    message = (
        f"the candidate's values are those of about {temperature:.2f} times the baseline's "
        "temperature: is it applied on one side only?"
    )
    return Cause(code="temperature", name=None, message=message, data={"temperature": temperature})
