"""The `[noise]` table of a policy."""

from parity_cli.policy.section import Section


class NoisePolicy(Section, frozen=True):
    pass
