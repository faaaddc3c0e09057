"""Per-name rules: `[[rules]]` in a policy."""

from fnmatch import fnmatchcase
from typing import Literal

from parity_cli.policy.section import Bound, Section


def matches(name: str, glob: str) -> bool:
    """Case-sensitive, and `*` crosses dots. A name with brackets also matches itself."""
    return name == glob or fnmatchcase(name, glob)


class Rule(Section, frozen=True):
    """Bounds for the names that `match`. The first rule that matches a name decides."""

    match: str
    check: Literal["curves", "probes", "checkpoints", "tensors", "ops"] | None = None
    atol: Bound | None = None
    rtol: Bound | None = None
    max_abs: Bound | None = None
    rel_l2: Bound | None = None

    def applies(self, check: str, name: str) -> bool:
        return self.check in (None, check) and matches(name, self.match)
