"""The terms of one comparison: the policy, with the flags that override it."""

from dataclasses import dataclass, field

from parity_cli.terms.acceptance import Topology
from parity_cli.terms.noise import Noise
from parity_cli.terms.policy import Policy
from parity_cli.terms.rules import Rule, matches
from parity_cli.terms.tolerance import Tolerance


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a check needs besides the evidence.

    Of the limits on one name, the first that exists decides: `quick`, a rule, measured
    noise, the acceptance table, exact equality.
    """

    policy: Policy = field(default_factory=Policy)
    source: str = "policy"  # the policy's file, for messages
    quick: Tolerance | None = None  # --rtol and --atol
    ignore: tuple[str, ...] = ()  # --ignore
    topology: Topology = "same"
    resume: bool = False
    restored_step: int | None = None  # of the checkpoint that a resumed candidate says it loaded
    restore_topology: Topology | None = None  # for checkpoint layouts, where it is not `topology`
    noise: Noise | None = None  # --control and --noise
    # The first step whose inputs differ. From there on, drift is BLOCKED and not FAIL.
    inputs_part_at: int | None = None

    @property
    def ignored_globs(self) -> tuple[str, ...]:
        return self.ignore + self.policy.ignore

    def ignores(self, name: str) -> bool:
        return any(matches(name, glob) for glob in self.ignored_globs)

    def rule_for(self, check: str, name: str) -> Rule | None:
        if self.quick is not None:
            return None
        return next((rule for rule in self.policy.rules if rule.applies(check, name)), None)

    def rule_source(self, rule: Rule) -> str:
        return f"{self.source}, rule {rule.match!r}"

    def resumes_at(self, first_logged: int) -> int:
        """The step from which a resumed candidate owes evidence."""
        restored = self.restored_step
        return first_logged if restored is None else min(first_logged, restored + 1)

    def after_inputs_part(self, step: int | None) -> bool:
        """Weights with no step come last, so they are after any such step."""
        return self.inputs_part_at is not None and (step is None or step >= self.inputs_part_at)
