"""The `[configs]` table of a policy."""

from parity_cli.terms.section import Section


class ConfigPolicy(Section, frozen=True):
    invariants: tuple[str, ...] = ()  # keys that must be present and equal, harmless or not
    ignore: tuple[str, ...] = ()  # further keys that may differ
    default_ignores: bool = True  # False: paths, names, logging and versions must match too
