"""From options to the terms of a comparison."""

from collections.abc import Mapping

from parity_cli.model.strict_json import to_strict
from parity_cli.terms.loading import default_policy, parse_policy, read_policy
from parity_cli.terms.options import Options
from parity_cli.terms.policy import Policy
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import Tolerance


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
    return Terms(
        policy=policy,
        source=source,
        quick=quick,
        ignore=tuple(options.ignore),
        topology=options.topology or "same",
        resume=options.resume,
    )


def policy_source(terms: Terms, options: Options) -> str | None:
    """For a report: None where no policy was named, and none with any key was found."""
    return terms.source if options.policy or to_strict(terms.policy) else None
