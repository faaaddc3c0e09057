"""The `[logprobs]` table of a policy."""

from parity_cli.terms.section import Bound, Section


class LogprobPolicy(Section, frozen=True):
    """Bounds on figures of d = candidate - baseline. Any of them replaces exact equality."""

    max_kl: Bound | None = None  # on the mean of exp(d) - 1 - d
    max_bias: Bound | None = None  # on the mean of d, of either sign
    max_mean_abs: Bound | None = None
    max_abs: Bound | None = None
    max_ratio_error: Bound | None = None  # on how far the 1% and 99% quantiles of exp(d) are from 1
    # The same for whole sequences, whose d is the sum over their tokens.
    max_sequence_kl: Bound | None = None
    max_sequence_bias: Bound | None = None
    max_sequence_mean_abs: Bound | None = None
    max_sequence_abs: Bound | None = None
    max_sequence_ratio_error: Bound | None = None
