"""What a glob means in each check, where one thing goes by several names.

A probe is `name` and `stage/name`, an optimizer state also takes its parameter's rule, and a
curve has a role beside its key. A view fixes the stage, state or role, and leaves plain globs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parity_cli.model.probes import OPTIMIZER_STATE, PROBE_STAGES
from parity_cli.model.run_curves import GRAD_NORM, LOSS, LR, TRAINING_ROLES
from parity_cli.readers.curves.names import role_rank
from parity_cli.terms.rules import Rule, matches

# Those of torch's usual optimizers.
_STATES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "step")


class Match(NamedTuple):
    glob: str
    rule: Rule | None  # None stands for the names that no rule matches


View = list[Match]


def at_stage(glob: str, stage: str) -> str | None:
    """What `glob` asks of a probe's name at `stage`. None if it keeps to another stage."""
    prefix, slash, rest = glob.partition("/")
    if not slash or prefix not in PROBE_STAGES:
        return glob
    return rest if prefix == stage else None


def views(rules: Sequence[Rule], scope: str) -> Iterator[View]:
    """The rules in the order in which they are tried. Each scope has a fixed number of views."""
    if scope == "probes":
        yield from (_stage_view(rules, stage) for stage in PROBE_STAGES)
        own = _stage_view(rules, OPTIMIZER_STATE)
        for state in _STATES:
            yield own + [Match(f"{glob}.{state}", rule) for glob, rule in own]
        return
    yield [Match(rule.match, rule) for rule in rules]
    for role in (LOSS, GRAD_NORM, LR) if scope == "curves" else ():
        yield [
            Match("*" if matches(role, rule.match) else rule.match, rule)
            for rule in rules
            if _may_name(role, rule.match)
        ]


def _stage_view(rules: Sequence[Rule], stage: str) -> View:
    globs = (at_stage(rule.match, stage) for rule in rules)
    return [Match(glob, rule) for glob, rule in zip(globs, rules, strict=True) if glob is not None]


def _may_name(role: str, glob: str) -> bool:
    """By the role's own name, or by a key such as `lm loss` or `train/loss`."""
    if named := [known for known in TRAINING_ROLES if matches(known, glob)]:
        return role in named
    return role_rank(role, glob) is not None or role_rank(role, glob.replace("*", role, 1)) == 0
