"""The scores as Markdown."""

from collections import defaultdict

from benchmarks.faults.peers import PEER_RULES
from benchmarks.faults.scoring import RULES

_DIAGNOSIS = ("right_step", "right_module", "right_cause", "wrong_cause")


def _share(answers):
    given = [answer for answer in answers if answer is not None]
    return f"{sum(given)}/{len(given)} ({sum(given) / len(given):.0%})" if given else "-"


def _row(*cells):
    return f"| {' | '.join(cells)} |"


def table(scores):
    """The diagnosis columns count the faults that were caught."""
    titles = [column.replace("_", " ").capitalize() for column in _DIAGNOSIS]
    lines = [_row("Precision", "Rule", "Faults caught", "False alarms", *titles), "|---" * 8 + "|"]
    for precision in dict.fromkeys(score.setting.precision for score in scores):
        for rule in (*RULES.values(), *PEER_RULES):
            if own := [s for s in scores if (s.setting.precision, s.rule) == (precision, rule)]:
                caught = _share(score.alarm for score in own if not score.variant.benign)
                alarms = _share(score.alarm for score in own if score.variant.benign)
                rest = (_share(getattr(score, column) for score in own) for column in _DIAGNOSIS)
                lines.append(_row(precision, rule, caught, alarms, *rest))
    return "\n".join(lines)


def mistakes(scores):
    """parity's own mistakes, by kind."""
    kinds = defaultdict(lambda: defaultdict(list))
    for score in (score for score in scores if score.rule in RULES.values()):
        for mistake in score.mistakes:
            kind = f"{score.setting.precision}, {score.rule}, {mistake}"
            kinds[kind][score.variant.name].append(score.setting.architecture)
    return "\n".join(
        f"- {kind}: " + ", ".join(_variant(*item) for item in variants.items())
        for kind, variants in sorted(kinds.items())
    )


def _variant(name, architectures):
    return f"`{name}` ({len(architectures)}: {', '.join(dict.fromkeys(architectures))})"
