"""The final weights of an interrupted run and of its continuation are those of different steps."""

from dataclasses import replace

from parity_cli.checks.job import Outcome
from parity_cli.checks.wording import GET_OVERLAP
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.report import conclude


def unless_steps_differ(outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
    if "curves" not in outcomes or "checkpoints" not in outcomes:
        return outcomes
    weights = outcomes["checkpoints"].result
    kept = [found for found in weights.findings if not _is_final_gap(found)]
    if kept == weights.findings or not any(map(_is_of_seam, outcomes["curves"].result.findings)):
        return outcomes
    message = "the final weights differ, as they must where one run begins after the other's end"
    kept.append(blocked("no_shared_step", message, GET_OVERLAP))
    fields = {name: getattr(weights, name) for name in ("compared", "unit", "notes", "not_checked")}
    result = conclude(weights.name, kept, **fields)
    return outcomes | {"checkpoints": replace(outcomes["checkpoints"], result=result)}


def _is_final_gap(found: Finding) -> bool:
    return found.code == "out_of_tolerance" and found.step is None


def _is_of_seam(found: Finding) -> bool:
    return found.details.get("next", "").endswith(GET_OVERLAP)
