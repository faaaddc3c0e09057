"""The `[performance]` table of a policy."""

from parity_cli.policy.section import Section


class PerformancePolicy(Section, frozen=True):
    pass
