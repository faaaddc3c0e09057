"""No verdict rests on a file that changed while it was read."""

from parity_cli.checks.job import Outcome
from parity_cli.model.errors import EvidenceError
from parity_cli.model.report import could_not_read
from parity_cli.model.verdict import Verdict
from parity_cli.readers.stores.watch import CHANGED


def unless_changed(
    outcomes: dict[str, Outcome], failures: list[EvidenceError]
) -> dict[str, Outcome]:
    """A FAIL goes too: an old header over new bytes shows differences that neither file has."""
    change = next((error for error in failures if error.code == CHANGED), None)
    return {
        name: outcome
        if change is None or outcome.result.verdict is Verdict.BLOCKED
        else Outcome(could_not_read(outcome.result.name, change))
        for name, outcome in outcomes.items()
    }
