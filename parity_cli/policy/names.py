"""How names and layouts of the two sides correspond: `[[renames]]` and `[[transforms]]`."""

from parity_cli.policy.section import Section


class Rename(Section, frozen=True):
    pattern: str
    to: str


class Transform(Section, frozen=True):
    match: str
