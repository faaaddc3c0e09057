"""The `[ops]` table of a policy."""

from parity_cli.policy.section import Section


class OpPolicy(Section, frozen=True):
    pass
