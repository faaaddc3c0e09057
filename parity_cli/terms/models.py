"""The `[module_replay]` table of a policy."""

from parity_cli.terms.section import Bound, Section


class ModelPolicy(Section, frozen=True):
    max_precision_ratio: Bound | None = None  # a module's 16-bit error, over the baseline's
