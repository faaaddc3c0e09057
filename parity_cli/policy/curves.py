"""The `[curves]` table of a policy."""

from parity_cli.policy.section import Section


class CurvePolicy(Section, frozen=True):
    pass
