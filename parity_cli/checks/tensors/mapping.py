"""Putting two files' tensors under the names and views that `--map` pairs them by."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.transforms import Leaves
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, fail
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import StoredTensor
from parity_cli.model.wording import some
from parity_cli.terms.maps.arrangement import distance
from parity_cli.terms.maps.choosing import Mapped, map_tensors
from parity_cli.terms.maps.facts import COUNTS, facts_of, joined
from parity_cli.terms.maps.families import parsed
from parity_cli.terms.maps.links import Link
from parity_cli.terms.maps.rules import Facts

_MOST_MODULES = 3
_HEAD = re.compile(r"(^|\.)lm_head\.weight$|^(model\.)?output(_layer)?\.weight$")
_COUNTED = {"heads": "attention heads", "kv_heads": "key and value heads"}


def tensors_among(leaves: Leaves) -> dict[str, StoredTensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, StoredTensor)}


def facts_in(sets: SetPair) -> Facts:
    ours, theirs = facts_of(sets.baseline), facts_of(sets.candidate)
    if sets.baseline.format == "gguf" != sets.candidate.format:  # its rows follow its architecture
        return joined(theirs, ours)
    return joined(ours, theirs)


def mapped(sets: SetPair, baseline: Leaves, candidate: Leaves, choice: str) -> Mapped:
    return map_tensors(
        tensors_among(baseline),
        tensors_among(candidate),
        choice,
        facts_in(sets),
        outputs=not sets.saved_state,
        label=f"{sets.baseline.label} and {sets.candidate.label}",
    )


def advice_on_lone(baseline: Leaves, candidate: Leaves) -> str:
    """Whole modules may be left out on purpose, as an export leaves out a pooler."""
    ours, theirs = baseline.keys() - candidate.keys(), candidate.keys() - baseline.keys()
    if ours and theirs:
        return "mend the conversion, or the map. --ignore GLOB leaves out what is meant to differ"
    paired = {module for name in baseline.keys() & candidate.keys() for module in _modules(name)}
    lone = {next((m for m in _modules(name) if m not in paired), "") for name in ours | theirs}
    if len(lone) > _MOST_MODULES or not all(lone) or any(re.search(r"\.\d", m) for m in lone):
        return "if the conversion is meant to drop or add it, leave it out with --ignore GLOB"
    flags = " ".join(f"--ignore {shlex.quote(f'{module}.*')}" for module in sorted(lone))
    lacking = f"the {'candidate' if ours else 'baseline'} has no {' or '.join(sorted(lone))}"
    return f"all other names pair, but {lacking}: if that is meant, add {flags}"


def _modules(name: str) -> Iterator[str]:
    """From the outermost."""
    return accumulate(name.split(".")[:-1], "{}.{}".format)


def copied_heads(side: Leaves, other: Leaves) -> Iterator[tuple[str, str]]:
    """An output layer that only `side` stores, and the paired tensor that it seems to repeat."""
    tensors = tensors_among(side)
    for head in (name for name in tensors if name not in other and _HEAD.search(name)):
        for name, tensor in tensors.items():
            with suppress(EvidenceError):  # the comparison reports that
                if name in other and tensor.elements and not distance(tensor, tensors[head]):
                    yield head, name
                    break


def padding(found: Mapped) -> list[NotChecked]:
    padded = [
        link.candidate_name
        for link in found.links
        if link.binding.form.padded and link.whole.elements > link.candidate.elements
    ]
    return [NotChecked(f"the last rows of {some(padded)}", "padding")] if padded else []


def exchangeable(found: Mapped) -> list[NotChecked]:
    """Tensors of one shape that only their values pair would pair as well the other way round."""
    if not any(each.by_content for each in found.maps.values()):
        return []
    from parity_cli.terms.maps.roles import names_agree

    kinds: dict[tuple[object, ...], Link] = {}
    for link in found.links:
        kinds.setdefault((parsed(link.baseline_name)[0], parsed(link.candidate_name)[0]), link)
    alike: dict[tuple[int, ...], list[Link]] = {}
    for link in kinds.values():
        if not names_agree(link.baseline_name, link.candidate_name):
            alike.setdefault(link.baseline.shape, []).append(link)
    rivals = [links for links in alike.values() if len(links) > 1]
    rivals.sort(key=lambda links: -links[0].baseline.elements)
    return [
        NotChecked(
            f"that {some([link.baseline_name for link in links], 3)} are not exchanged",
            f"only their values pair them, with {some([link.candidate_name for link in links], 3)}"
            ", so the same exchange in every layer would pass",
        )
        for links in rivals[:_MOST_MODULES]
    ]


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
