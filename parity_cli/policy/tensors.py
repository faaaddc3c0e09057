"""The `[tensors]` table of a policy."""

from parity_cli.policy.section import Section


class TensorPolicy(Section, frozen=True):
    pass
