"""What a step trace was asked to hold."""

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.finding import Finding, blocked
from parity_cli.terms.terms import Terms

TRACE_POINTS = "trace_points"


def absent_trace_points(sets: SetPair, terms: Terms) -> list[Finding]:
    """A point that is misspelt in both traces would otherwise be skipped in silence."""
    sides = sets.baseline, sets.candidate
    listed = (side.metadata.get(TRACE_POINTS) for side in sides)
    points = {str(point): None for found in listed if isinstance(found, list) for point in found}
    if not points:
        return []
    held = [name for side in sides for name in side.names]
    return [
        blocked(
            "missing",
            f"the trace point {point!r} is in neither trace",
            "check its spelling against the keys of latest_step_trace",
            step=sets.step,
            name=point,
            file=sets.file or None,
        )
        for point in points
        if not terms.ignores(point) and not any(f"{n}.".startswith(f"{point}.") for n in held)
    ]
