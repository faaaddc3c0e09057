"""The terms of one comparison: the policy, with the flags that override it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from parity_cli.model.source import Location
from parity_cli.readers.stores.locate import locate
from parity_cli.terms.acceptance import Topology
from parity_cli.terms.loading import default_policy, parse_policy, read_policy
from parity_cli.terms.names import parse_rename
from parity_cli.terms.naming import Naming
from parity_cli.terms.noise import Noise
from parity_cli.terms.options import Options
from parity_cli.terms.policy import Policy
from parity_cli.terms.rule_use import RuleUse
from parity_cli.terms.rules import Rule
from parity_cli.terms.tensors import TensorPolicy
from parity_cli.terms.timeline import Timeline
from parity_cli.terms.tolerance import Tolerance


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a check needs besides the evidence. `Limits(terms, check)` tells a name's limit."""

    policy: Policy = field(default_factory=Policy)
    source: str = "policy"  # the policy's file, for messages
    named: bool = False  # the user chose the policy
    quick: Tolerance | None = None  # --rtol and --atol
    timeline: Timeline = field(default_factory=Timeline)
    naming: Naming = field(default_factory=Naming)
    tensors: TensorPolicy = field(default_factory=TensorPolicy)  # with the flags folded in
    allow_cast: bool = False  # the flag, which holds in every check
    topology: Topology = "same"
    topology_source: str | None = None
    restore_topology: Topology | None = None  # for checkpoint layouts, where it is not `topology`
    base: Location | None = None  # the model that both sides were trained from
    noise: Noise | None = None  # --control and --noise
    # The first step whose inputs differ. From there on, drift is BLOCKED and not FAIL.
    inputs_part_at: int | None = None
    rule_use: RuleUse = field(default_factory=RuleUse)

    @property
    def resume(self) -> bool:
        return self.timeline.resume

    @property
    def ignored_globs(self) -> tuple[str, ...]:
        return self.naming.ignored

    def ignores(self, name: str) -> bool:
        return self.naming.ignores(name)

    def rule_source(self, rule: Rule) -> str:
        return f"{self.source}, rule {rule.match!r}"

    def after_inputs_part(self, step: int | None) -> bool:
        """Weights with no step come last, so they are after any such step."""
        return self.inputs_part_at is not None and (step is None or step >= self.inputs_part_at)

    def with_inputs_parting(self, step: int | None) -> "Terms":
        known = [found for found in (step, self.inputs_part_at) if found is not None]
        return replace(self, inputs_part_at=min(known, default=None))

    def for_control(self) -> "Terms":
        """A control is laid out like the baseline, and no declared limit may hide its gaps."""
        policy = self.policy
        metrics = tuple(metric.partition("=")[0] for metric in policy.curves.metrics)
        curves = structs.replace(policy.curves, metrics=metrics)
        return replace(
            self,
            policy=structs.replace(policy, rules=(), renames=(), transforms=(), curves=curves),
            quick=None,
            timeline=replace(self.timeline, offset=0),
            naming=replace(self.naming, renames=(), map=None),
            tensors=structs.replace(self.tensors, preset=policy.tensors.preset, allow_cast=True),
            allow_cast=True,
            inputs_part_at=None,
        )


def load_terms(options: Options) -> Terms:
    given = options.policy
    if given is None:
        policy, source = default_policy()
    elif isinstance(given, Policy):
        policy, source = given, "policy"
    elif isinstance(given, Mapping):
        policy, source = parse_policy(dict(given), "policy"), "policy"
    else:
        policy, source = read_policy(given)
    quick = None
    if options.atol is not None or options.rtol is not None:
        quick = Tolerance(atol=options.atol, rtol=options.rtol, source="command line")
    renames = (*map(parse_rename, options.rename), *policy.renames)
    return Terms(
        policy=policy,
        source=source,
        named=bool(given),
        quick=quick,
        timeline=Timeline(
            span=options.step_range, offset=options.step_offset, resume=options.resume
        ),
        naming=Naming(renames, (*options.ignore, *policy.ignore), _map_of(options)),
        tensors=TensorPolicy(
            preset=options.preset or policy.tensors.preset,
            allow_cast=options.allow_cast or policy.tensors.allow_cast,
            equal_nan=options.equal_nan or policy.tensors.equal_nan,
        ),
        allow_cast=options.allow_cast,
        base=None if options.base is None else locate(options.base, "base"),
        topology=options.topology or "same",
    )


def _map_of(options: Options) -> str | None:
    """A bad map is a usage error, whether or not anything would have needed it."""
    if options.map is None:
        return None
    from parity_cli.terms.maps.files import AUTO, CONTENT, maps_named

    if (choice := os.fspath(options.map)) not in (AUTO, CONTENT):
        maps_named(choice)
    return choice
