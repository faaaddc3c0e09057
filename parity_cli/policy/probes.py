"""The `[probes]` table of a policy."""

from parity_cli.policy.section import Section


class ProbePolicy(Section, frozen=True):
    pass
