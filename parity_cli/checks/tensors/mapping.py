"""Putting two files' tensors under the names and views that `--map` pairs them by."""

from collections.abc import Iterator

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.transforms import Leaves
from parity_cli.model.finding import Finding, fail
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import StoredTensor
from parity_cli.model.wording import some
from parity_cli.terms.maps.choosing import Mapped, map_tensors
from parity_cli.terms.maps.facts import COUNTS, facts_of, joined
from parity_cli.terms.maps.rules import Facts

_COUNTED = {"heads": "attention heads", "kv_heads": "key and value heads"}


def tensors_among(leaves: Leaves) -> dict[str, StoredTensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, StoredTensor)}


def facts_in(sets: SetPair) -> Facts:
    return joined(facts_of(sets.baseline), facts_of(sets.candidate))


def mapped(sets: SetPair, baseline: Leaves, candidate: Leaves, choice: str) -> Mapped:
    return map_tensors(
        tensors_among(baseline),
        tensors_among(candidate),
        choice,
        facts_in(sets),
        outputs=not sets.saved_state,
        label=f"{sets.baseline.label} and {sets.candidate.label}",
    )


def padding(found: Mapped) -> list[NotChecked]:
    padded = [
        link.candidate_name
        for link in found.links
        if link.binding.form.padded and link.whole.elements > link.candidate.elements
    ]
    return [NotChecked(f"the last rows of {some(padded)}", "padding")] if padded else []


def contradictions(sets: SetPair) -> Iterator[Finding]:
    """Rows in the right order are still read wrongly under a wrong head count."""
    ours, theirs = facts_of(sets.baseline), facts_of(sets.candidate)
    for fact in COUNTS:
        if fact in ours and fact in theirs and ours[fact] != theirs[fact]:
            message = (
                f"the baseline states {ours[fact]} {_COUNTED[fact]}, "
                f"and the candidate {theirs[fact]}"
            )
            advice = {"next": "mend the converted model's config or metadata"}
            yield fail("value_differs", message, name=fact, details=advice, file=sets.file or None)
